apiVersion: v1
kind: Service
metadata: {{- include "saltgate.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "saltgate.gatewayLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "saltgate.name" . }}-pods
  labels: {{- include "saltgate.labels" . | nindent 4 }}
spec:
  clusterIP: None
  {{- /* Metrics matter most while a gateway is not ready. */}}
  publishNotReadyAddresses: true
  selector: {{- include "saltgate.gatewayLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: metrics, port: 9464, targetPort: metrics}
