image:
  repository: ""  # required: where you pushed the image of deploy/Dockerfile
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

# Required: a Secret that exists already, with SALTGATE_DATABASE_URL, SALTGATE_REDIS_URL and
# SALTGATE_ADMIN_KEY, and for Ray a random RAY_AUTH_TOKEN. Each of its keys is a variable of the gateways.
# Redis's URL may name one server, sentinels or a cluster, of Redis or Valkey: see docs/stores.md.
# Ray's pods get only that token, and its workers HF_TOKEN.
secretName: ""

# saltgate.toml, as YAML: the keys and tables of docs/operating.md.
settings:
  drain_seconds: 30
  # Mail needs this, and SALTGATE_SMTP_URL in the Secret.
  # public_url: https://llm.example.com

gateway:
  replicas: 1
  # Without Ray the engines run here, and size their threads and caches by these limits.
  resources:
    requests: {cpu: 2, memory: 8Gi}
    limits: {cpu: 2, memory: 8Gi}
  # For each pod: the spool, downloads, and without Ray the cache and quantized weights.
  # Kubernetes refuses a change to these after the install; resize the claims themselves.
  storage:
    size: 50Gi
    className: ""  # the cluster's default
  # How long models may take to download and load before the pod is restarted.
  startupSeconds: 1800
  # How long a pod that is stopping still takes requests, while proxies learn that it goes.
  preStopSeconds: 10
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

service:
  type: ClusterIP
  port: 8000

ingress:
  host: ""  # none is made without one
  className: ""
  tlsSecretName: ""
  annotations: {}
  # Name the controller's network in settings.trusted_proxy, or all its clients share one address's limits.
  # /admin/v1 stays inside.
  paths: [/v1, /v2/rerank, /rerank, /model, /console, /webhooks/stripe]

migration:
  deadlineSeconds: 1800
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 512Mi}

# Runs the engines on a RayCluster, for which the KubeRay operator must be installed.
ray:
  enabled: false
  # Ray's token and the engines' traffic are not encrypted, so only this release's pods may reach them.
  networkPolicy: true
  head:
    resources:
      requests: {cpu: 1, memory: 4Gi}
      limits: {memory: 4Gi}
    nodeSelector: {}
    tolerations: []
  workers:
    replicas: 1
    # The limits are what Ray gives out, nvidia.com/gpu among them.
    resources:
      requests: {cpu: 4, memory: 16Gi}
      limits: {cpu: 4, memory: 16Gi}
    # The source of the volume for downloads, quantized weights and the cache. An emptyDir if there is none.
    volume: {}
    nodeSelector: {}
    tolerations: []

# For every pod but Ray's head: OTEL_* variables, say, a folder of models, or the database's certificates.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
