# Scrapes one cluster. Create these two files in this directory, and regenerate them when the keys are rotated:
#   drystone secrets show ca >drystone-ca.pem
#   drystone secrets show viewer-token >drystone-token
# For `drystone dev`, which has no keys: use 127.0.0.1:7380 and http, and remove `authorization` and `tls_config`.

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Scrape each controller directly, because a scrape through the load balancer may not reach the leader.
  - job_name: drystone-controllers
    scheme: https
    authorization: {credentials_file: drystone-token}
    tls_config: {ca_file: drystone-ca.pem}
    static_configs:
      - targets: ["10.0.1.5:7380", "10.0.2.5:7380", "10.0.3.5:7380"]
        labels: {cluster: prod}

  - job_name: drystone-agents
    scheme: https
    authorization: {credentials_file: drystone-token}
    tls_config: {ca_file: drystone-ca.pem}
    http_sd_configs:
      # Use the load balancer's address, so that service discovery survives the failure of any one controller.
      - url: https://drystone.example.com:7380/v1/prometheus-targets
        refresh_interval: 30s
        authorization: {credentials_file: drystone-token}
        tls_config: {ca_file: drystone-ca.pem}
    relabel_configs:
      - {target_label: cluster, replacement: prod}
