receivers:
  otlp:
    protocols:
      http:
        endpoint: 0.0.0.0:4318  # on Compose's network; the port is not published

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 400
  batch:

exporters:
  # A line for each span, in `docker compose logs collector`. Add your store for traces here and below.
  debug:
    verbosity: normal

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [debug]
