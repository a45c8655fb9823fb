{{- /* A Secret, because an upstream's table may have its key. */ -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "saltgate.name" . }}-settings
  labels: {{- include "saltgate.labels" . | nindent 4 }}
stringData:
  saltgate.toml: | {{- include "saltgate.settings" . | trim | nindent 4 }}
