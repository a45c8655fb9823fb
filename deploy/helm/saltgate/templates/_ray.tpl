{{/* Engines send nothing through Ray's object store, which would take three tenths of the memory. */}}
{{- define "saltgate.rayStartParams" -}}
object-store-memory: "268435456"
node-manager-port: "6380"
{{- end }}

{{/* Ray's nodes and clients know each other by one token. */}}
{{- define "saltgate.rayToken" -}}
- {name: RAY_AUTH_MODE, value: token}
{{ include "saltgate.requiredSecret" (list . "RAY_AUTH_TOKEN") }}
{{- end }}

{{/* KubeRay's own probes ask the dashboard's agent, which the image lacks. It takes readiness's port. */}}
{{- define "saltgate.rayProbes" -}}
startupProbe:
  tcpSocket: {port: raylet}
  periodSeconds: 5
  failureThreshold: 60
livenessProbe:
  tcpSocket: {port: raylet}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  tcpSocket: {port: {{ . }}}
  periodSeconds: 10
  timeoutSeconds: 5
{{- end }}
