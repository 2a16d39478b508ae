# promtool test rules alerts_test.yml
#
# Each case has series that must raise its alerts and some that must not, and reads ALERTS, so that it also fails
# for any other alert that fires. Values are a minute apart.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a coordinator that restarts raises nothing, and one that stays down does
    interval: 1m
    input_series:
      - {series: 'up{job="nodeagent-coordinator", instance="head:7702"}', values: 1 0 1 0x5}
      - {series: 'up{job="another", instance="elsewhere"}', values: 0x8}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, node) (ALERTS{alertstate="firing"})', eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="NodeagentCoordinatorDown"}', value: 1}]

  - name: full disks
    interval: 1m
    input_series:
      - {series: nodeagent_coordinator_database_writable, values: 1 1 0x8}
      - {series: 'nodeagent_agent_disk_low{node="full"}', values: 0 0 1x8}
      - {series: 'nodeagent_agent_disk_low{node="swept"}', values: 0x5 1x4}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 8m
        exp_samples:
          - {labels: '{alertname="NodeagentDatabaseNotWritable"}', value: 1}
          - {labels: '{alertname="NodeagentDiskLow", node="full"}', value: 1}

  - name: a dead host raises one alert, and one behind a firewall another
    interval: 1m
    input_series:
      - {series: 'up{job="nodeagent-agents", instance="dead"}', values: 0x10}
      - {series: 'up{job="nodeagent-agents", instance="walled"}', values: 0x10}
      - {series: 'up{job="nodeagent-agents", instance="well"}', values: 1x10}
      - {series: 'nodeagent_node_state{instance="head:7702", node="dead", state="unreachable"}', values: 1x10}
      - {series: 'nodeagent_node_state{instance="head:7702", node="walled", state="unreachable"}', values: 0x10}
      - {series: 'nodeagent_node_state{instance="head:7702", node="walled", state="ready"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname, node, instance) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="NodeagentNodeUnreachable", instance="head:7702", node="dead"}', value: 1}
          - {labels: '{alertname="NodeagentAgentNotScraped", instance="walled"}', value: 1}

  - name: a hung driver is told at once, and a node that stays degraded later
    interval: 1m
    input_series:
      - {series: 'nodeagent_gpu_sample_age_seconds{node="hung"}', values: 3+60x20}
      - {series: 'nodeagent_gpu_sample_age_seconds{node="well"}', values: 3x20}
      - {series: 'nodeagent_node_state{node="hung", state="degraded"}', values: 1x20}
      - {series: 'nodeagent_node_state{node="well", state="degraded"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: [{labels: '{alertname="NodeagentGpusNotRead", node="hung"}', value: 1}]
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="NodeagentGpusNotRead", node="hung"}', value: 1}
          - {labels: '{alertname="NodeagentNodeDegraded", node="hung"}', value: 1}

  - name: a lost GPU is missing, and not also in quarantine
    interval: 1m
    input_series:
      - {series: 'nodeagent_gpu_missing{node="a", uuid="GPU-lost", gpu="2"}', values: 1x10}
      - {series: 'nodeagent_gpu_quarantined{node="a", uuid="GPU-lost", gpu="2"}', values: 1x10}
      - {series: 'nodeagent_gpu_missing{node="a", uuid="GPU-faulty", gpu="2"}', values: 0x10}
      - {series: 'nodeagent_gpu_quarantined{node="a", uuid="GPU-faulty", gpu="2"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname, uuid) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="NodeagentGpuMissing", uuid="GPU-lost"}', value: 1}
          - {labels: '{alertname="NodeagentGpuQuarantined", uuid="GPU-faulty"}', value: 1}

  - name: the first serious Xid fires for ten minutes; benign ones and an agent's restart do not
    interval: 1m
    input_series:
      - {series: 'nodeagent_gpu_xids_total{node="a", uuid="GPU-a", severity="serious"}', values: 0 0 0 1x20}
      - {series: 'nodeagent_gpu_xids_total{node="b", uuid="GPU-b", severity="benign"}', values: 0+1x20}
      - {series: 'nodeagent_gpu_xids_total{node="c", uuid="GPU-c", severity="serious"}', values: 2 2 2 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: [{labels: '{alertname="NodeagentSeriousXid", node="a"}', value: 1}]
      - {expr: *firing, eval_time: 15m, exp_samples: []}

  - name: a port that goes down fires, and one with no cable does not
    interval: 1m
    input_series:
      - {series: 'nodeagent_infiniband_port_active{node="a", device="mlx5_0", port="1"}', values: 1 1 0x10}
      - {series: 'nodeagent_infiniband_port_active{node="a", device="mlx5_1", port="1"}', values: 0x12}
      - {series: 'nodeagent_infiniband_port_active{node="a", device="mlx5_2", port="1"}', values: 1x12}
    alert_rule_test:
      - alertname: NodeagentInfinibandPortDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, device: mlx5_0, port: "1"}
            exp_annotations:
              summary: Port 1 of mlx5_0 on a has gone down.
              action: Run `ibstat` there, and check the cable and the subnet manager.

  - name: a job is idle only if all of its GPUs are, all the time
    interval: 1m
    input_series:
      - {series: 'nodeagent_gpu_allocated_idle{node="a", gpu="0", job_id="hung", user="ada"}', values: 1x40}
      - {series: 'nodeagent_gpu_allocated_idle{node="b", gpu="0", job_id="hung", user="ada"}', values: 1x40}
      - {series: 'nodeagent_gpu_allocated_idle{node="a", gpu="1", job_id="uneven", user="ada"}', values: 1x40}
      - {series: 'nodeagent_gpu_allocated_idle{node="b", gpu="1", job_id="uneven", user="ada"}', values: 0x40}
      - {series: 'nodeagent_gpu_allocated_idle{node="a", gpu="2", job_id="bursts", user="ada"}', values: 1x19 0 1x19}
      - {series: 'nodeagent_gpu_allocated_idle{node="a", gpu="3"}', values: 0x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 29m, exp_samples: []}
      - expr: count by (alertname, job_id, user) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples: [{labels: '{alertname="NodeagentJobIdle", job_id="hung", user="ada"}', value: 1}]

  - name: a long wait fires until the job is placed
    interval: 1m
    input_series:
      - {series: nodeagent_queue_oldest_wait_seconds, values: 43140 43200 43260 0}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 2m
        exp_samples: [{labels: '{alertname="NodeagentLongQueueWait"}', value: 1}]
      - {expr: *firing, eval_time: 3m, exp_samples: []}
