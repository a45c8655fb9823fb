global:
  scrape_interval: 15s

scrape_configs:
  # That port needs no key and is not published. The tenants' series take the admin key, which can move money.
  - job_name: saltgate
    metrics_path: /metrics
    static_configs:
      - targets: ["saltgate:9464"]
