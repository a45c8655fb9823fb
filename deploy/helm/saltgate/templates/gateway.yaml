{{- /* Not a Deployment: the spool may hold records that the database lacks, so it outlives its pod. */ -}}
{{- $gateway := .Values.gateway -}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "saltgate.metadata" . | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  serviceName: {{ include "saltgate.name" . }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "saltgate.gatewayLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "saltgate.gatewayLabels" . | nindent 8 }}
      {{- $annotations := dict
        "saltgate/settings" (include "saltgate.settings" . | sha256sum)
        "prometheus.io/scrape" "true"
        "prometheus.io/port" "9464"
        "prometheus.io/path" "/metrics"
      }}
      annotations: {{- mergeOverwrite $annotations $gateway.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "saltgate.pod" (list . $gateway) | nindent 6 }}
      terminationGracePeriodSeconds: {{ include "saltgate.graceSeconds" . }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "saltgate.gatewayLabels" . | nindent 14 }}
      containers:
        - name: gateway
          {{- include "saltgate.container" . | nindent 10 }}
          args: [serve, --metrics-port=9464]
          envFrom:
            - secretRef: {name: {{ include "saltgate.secretName" . }}}
          env:
            {{- range list "SALTGATE_DATABASE_URL" "SALTGATE_REDIS_URL" "SALTGATE_ADMIN_KEY" }}
            {{- include "saltgate.requiredSecret" (list $ .) | nindent 12 }}
            {{- end }}
            {{- if .Values.ray.enabled }}
            - name: SALTGATE_RAY_ADDRESS
              value: ray://{{ include "saltgate.name" . }}-head-svc:10001
            {{- include "saltgate.rayToken" . | nindent 12 }}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9464}
          {{- /* The port opens only once the models are downloaded and loaded. */}}
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div (add $gateway.startupSeconds 4) 5 }}
          {{- /* Not readiness: a restart mends no outage of a store or an engine. */}}
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          {{- /* SIGTERM closes the port at once. */}}
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote $gateway.preStopSeconds }}]}
          resources: {{- toYaml $gateway.resources | nindent 12 }}
          volumeMounts:
            {{- include "saltgate.mounts" . | nindent 12 }}
            - {name: settings, mountPath: /etc/saltgate, readOnly: true}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- include "saltgate.scratchVolumes" . | nindent 8 }}
        - name: settings
          secret: {secretName: {{ include "saltgate.name" . }}-settings}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $gateway.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $gateway.storage.size }}}
