{{- /* Before any gateway is replaced, so that a migration that fails leaves the old ones serving. */ -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "saltgate.name" . }}-migration
  labels: {{- include "saltgate.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  activeDeadlineSeconds: {{ int .Values.migration.deadlineSeconds }}
  template:
    metadata:
      labels:
        {{- include "saltgate.labels" . | nindent 8 }}
        app.kubernetes.io/component: migration
    spec:
      {{- include "saltgate.pod" (list . .Values.gateway) | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migration
          {{- include "saltgate.container" . | nindent 10 }}
          args: [migrate]
          env: {{- include "saltgate.requiredSecret" (list . "SALTGATE_DATABASE_URL") | nindent 12 }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          resources: {{- toYaml .Values.migration.resources | nindent 12 }}
          {{- /* The extra ones may have the database's certificates. */}}
          volumeMounts:
            {{- include "saltgate.mounts" . | nindent 12 }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- include "saltgate.scratchVolumes" . | nindent 8 }}
        - {name: data, emptyDir: {}}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
