{{- if and .Values.ray.enabled .Values.ray.networkPolicy }}
{{- /* On any port, because engines pick theirs. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "saltgate.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {ray.io/cluster: {{ include "saltgate.name" . }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {ray.io/cluster: {{ include "saltgate.name" . }}}
        - podSelector:
            matchLabels: {{- include "saltgate.gatewayLabels" . | nindent 14 }}
{{- end }}
