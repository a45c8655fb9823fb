{{- $ingress := .Values.ingress }}
{{- if $ingress.host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "saltgate.metadata" . | nindent 2 }}
  annotations: {{- toYaml $ingress.annotations | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecretName }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $ingress.host }}
      http:
        paths:
          {{- range $ingress.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "saltgate.name" $ }}, port: {name: http}}
          {{- end }}
{{- else if or $ingress.className $ingress.tlsSecretName $ingress.annotations }}
{{- fail "set ingress.host, or no Ingress is made" }}
{{- end }}
