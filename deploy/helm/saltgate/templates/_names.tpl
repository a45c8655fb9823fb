{{/* Short enough for what StatefulSets and KubeRay append. */}}
{{- define "saltgate.name" -}}
{{- $name := ternary .Release.Name (printf "%s-saltgate" .Release.Name) (contains "saltgate" .Release.Name) }}
{{- if gt (len $name) 40 }}
{{- $name = printf "%s-%s" (trunc 31 $name) (sha256sum $name | trunc 8) }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "saltgate.labels" -}}
app.kubernetes.io/name: saltgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "saltgate.gatewayLabels" -}}
{{ include "saltgate.labels" . }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "saltgate.metadata" -}}
name: {{ include "saltgate.name" . }}
labels: {{- include "saltgate.labels" . | nindent 2 }}
{{- end }}
