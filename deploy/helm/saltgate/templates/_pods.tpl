{{/* What every pod has. It takes the root, and the values that place the pod. */}}
{{- define "saltgate.pod" -}}
{{- $root := index . 0 }}
{{- $values := index . 1 -}}
{{/* A Service called saltgate would set SALTGATE_PORT=tcp://..., which is also a setting's name. */ -}}
enableServiceLinks: false
automountServiceAccountToken: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  {{- /* Otherwise each start walks the whole cache, and opens its files to the group. */}}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $values.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "saltgate.container" -}}
{{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "saltgate.secretName" -}}
{{ required "set secretName to a Secret with the stores' URLs and the admin key" .Values.secretName | quote }}
{{- end }}

{{/* It takes the root and a key. Without that key the pod waits, and starts no embedded database. */}}
{{- define "saltgate.requiredSecret" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "saltgate.secretName" (index . 0) }}, key: {{ index . 1 }}}
{{- end }}

{{/* Metrics, sockets and NCCL's buffers are in /dev/shm, which has only 64 MiB unless it is mounted. */}}
{{- define "saltgate.mounts" -}}
- {name: data, mountPath: /var/lib/saltgate}
- {name: tmp, mountPath: /tmp}
- {name: shm, mountPath: /dev/shm}
{{- end }}

{{- define "saltgate.scratchVolumes" -}}
- {name: tmp, emptyDir: {}}
- {name: shm, emptyDir: {medium: Memory}}
{{- end }}
