apiVersion: 1
providers:
  - name: Saltgate
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
