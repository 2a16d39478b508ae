# `critical` needs a person soon, and `warning` can wait for the morning. Test with: promtool test rules alerts_test.yml
groups:
  - name: nodeagent-daemons
    rules:
      - alert: NodeagentCoordinatorDown
        expr: up{job="nodeagent-coordinator"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The coordinator at {{ $labels.instance }} does not answer. Jobs run on, and no new one starts.
          action: Run `systemctl status nodeagent-coordinator` on its host.

      - alert: NodeagentDatabaseNotWritable
        expr: nodeagent_coordinator_database_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The coordinator cannot write its database, so no new job starts.
          action: Free some space under its state folder.

      - alert: NodeagentNodeUnreachable
        expr: nodeagent_node_state{state="unreachable"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The coordinator does not hear from {{ $labels.node }}.
          action: Check the host and its agent. If it is gone for good, run `nodeagent forget {{ $labels.node }}`.

      # Only where the node is not known to be unreachable, so that a dead host raises one alert.
      - alert: NodeagentAgentNotScraped
        expr: |
          up{job="nodeagent-agents"} == 0
          unless on (instance) label_replace(nodeagent_node_state{state="unreachable"} == 1, "instance", "$1", "node", "(.*)")
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}, so no alert about its GPUs can fire.
          action: See the error on Prometheus's targets page, and check the firewall.

      - alert: NodeagentNodeDegraded
        expr: nodeagent_node_state{state="degraded"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is degraded."
          action: Run `nodeagent nodes` for the reason.

      - alert: NodeagentDiskLow
        expr: nodeagent_agent_disk_low == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is too short of disk to take work."
          action: Run `nodeagent venv prune`, or free some space there.

  - name: nodeagent-hardware
    rules:
      - alert: NodeagentGpuMissing
        expr: nodeagent_gpu_missing == 1
        labels: {severity: critical}
        annotations:
          summary: The driver on {{ $labels.node }} no longer lists {{ $labels.uuid }}.
          action: Drain the node and reboot it. NCCL can fail on the other GPUs meanwhile.

      - alert: NodeagentGpuQuarantined
        expr: nodeagent_gpu_quarantined == 1 unless on (node, uuid) nodeagent_gpu_missing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.node }} is in quarantine.
          action: Run `nodeagent gpus` for the reason, and `nodeagent resume {{ $labels.node }}:{{ $labels.gpu }}` once it has been seen to.

      - alert: NodeagentSeriousXid
        expr: sum by (node, uuid) (increase(nodeagent_gpu_xids_total{severity="serious"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.uuid }} on {{ $labels.node }} has had a serious Xid."
          action: Run `nodeagent gpus` for its code.

      - alert: NodeagentGpusNotRead
        expr: nodeagent_gpu_sample_age_seconds > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The GPUs of {{ $labels.node }} cannot be read, so it takes no new work.
          action: Run `nodeagent doctor` there.

      # Many hosts have ports with no cable, so only one that has been active counts.
      - alert: NodeagentInfinibandPortDown
        expr: nodeagent_infiniband_port_active == 0 and max_over_time(nodeagent_infiniband_port_active[7d]) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Port {{ $labels.port }} of {{ $labels.device }} on {{ $labels.node }} has gone down.
          action: Run `ibstat` there, and check the cable and the subnet manager.

  - name: nodeagent-use
    rules:
      # By job, as one rank may idle for good reason. A sample with any GPU at work starts the half hour again.
      - alert: NodeagentJobIdle
        expr: min by (job_id, user) (nodeagent_gpu_allocated_idle{job_id!=""}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job_id }} of {{ $labels.user }} has used none of its GPUs for 30 minutes.
          action: Run `nodeagent logs {{ $labels.job_id }}`. A job that has hung ends by itself with `--stall`.

      - alert: NodeagentLongQueueWait
        expr: nodeagent_queue_oldest_wait_seconds > 12 * 3600
        labels: {severity: warning}
        annotations:
          summary: A job has been queued for over 12 hours.
          action: Run `nodeagent jobs` for the reason.
