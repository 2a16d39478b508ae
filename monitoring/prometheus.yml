# Scrapes an installed fleet. Put your coordinator's host in both places, and make the two files beside this one:
#
#   nodeagent token ca > nodeagent-ca.pem
#   nodeagent token create --monitor > nodeagent-token
#
# The alerts and the dashboard go by the two job names.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: nodeagent-coordinator
    scheme: https
    tls_config:
      ca_file: nodeagent-ca.pem
    static_configs:
      - targets: ["coordinator.example.com:7702"]

  - job_name: nodeagent-agents
    scheme: https
    tls_config:
      ca_file: nodeagent-ca.pem
      server_name: agent.nodeagent.internal # Every agent's certificate has this name, whatever its address.
    http_sd_configs:
      - url: https://coordinator.example.com:7702/discovery
        refresh_interval: 30s
        tls_config:
          ca_file: nodeagent-ca.pem
        authorization:
          type: Bearer
          credentials_file: nodeagent-token
