{{/* Helm's toToml writes 30 as 30.0, which a setting refuses. JSON's scalars are TOML's. */}}
{{- define "saltgate.tomlValue" -}}
{{- if kindIs "map" . }}
{{- $pairs := list }}
{{- range $key, $value := . }}
{{- $pairs = append $pairs (printf "%s = %s" (toJson $key) (include "saltgate.tomlValue" $value)) }}
{{- end }}
{{- printf "{%s}" (join ", " $pairs) }}
{{- else }}
{{- toJson . }}
{{- end }}
{{- end }}

{{- define "saltgate.settings" -}}
{{- $reasons := dict
  "host" "the image sets it"
  "data_dir" "it is the pod's volume"
  "port" "use service.port"
  "metrics_port" "the chart sets it"
  "tls_cert" "use ingress.tlsSecretName"
  "tls_key" "use ingress.tlsSecretName"
  "database_url" "it is SALTGATE_DATABASE_URL in the Secret"
  "redis_url" "it is SALTGATE_REDIS_URL in the Secret"
  "smtp_url" "it is SALTGATE_SMTP_URL in the Secret"
  "admin_key" "it is SALTGATE_ADMIN_KEY in the Secret"
}}
{{- if .Values.ray.enabled }}
{{- $_ := set $reasons "ray_address" "ray.enabled sets it" }}
{{- end }}
{{- range $key, $value := .Values.settings }}
{{- with get $reasons $key }}
{{- fail (printf "leave out settings.%s: %s" $key .) }}
{{- end }}
{{- printf "%s = %s\n" $key (include "saltgate.tomlValue" $value) }}
{{- end }}
{{- end }}

{{/* After the drain, workers have 30 s to settle, and then each engine 20 s to write out leased blocks. */}}
{{- define "saltgate.graceSeconds" -}}
{{- $settings := .Values.settings }}
{{- $listed := ternary $settings.model (compact (list $settings.model)) (kindIs "slice" $settings.model) }}
{{- $engines := max 1 (add (len $listed) (len ($settings.models | default dict))) }}
{{- add .Values.gateway.preStopSeconds $settings.drain_seconds 30 (mul 20 $engines) 10 }}
{{- end }}
