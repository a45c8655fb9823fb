global:
  scrape_interval: 15s

scrape_configs:
  # With no key: the only one that adds the tenants' series is the admin key, which can also move money.
  - job_name: saltgate
    metrics_path: /metrics
    static_configs:
      - targets: ["saltgate:8000"]
