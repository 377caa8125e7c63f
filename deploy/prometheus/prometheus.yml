global:
  scrape_interval: 5s

scrape_configs:
  - job_name: tokenloom
    # A compose service's name resolves to all of its replicas.
    dns_sd_configs:
      - names: [registry, worker, store, gateway]
        type: A
        port: 9400
        refresh_interval: 5s
    relabel_configs:
      - source_labels: [__meta_dns_name]
        target_label: service
