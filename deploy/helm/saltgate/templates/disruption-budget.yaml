apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "saltgate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  {{- /* During an outage of a store no gateway is ready, which must not block a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "saltgate.gatewayLabels" . | nindent 6 }}
