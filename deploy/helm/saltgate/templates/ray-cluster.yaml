{{- if .Values.ray.enabled }}
{{- $head := .Values.ray.head }}
{{- $workers := .Values.ray.workers }}
apiVersion: ray.io/v1
kind: RayCluster
metadata: {{- include "saltgate.metadata" . | nindent 2 }}
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams:
      {{- include "saltgate.rayStartParams" . | nindent 6 }}
      {{- /* So that no engine is placed here. */}}
      num-cpus: "0"
      num-gpus: "0"
      include-dashboard: "false"
      disable-usage-stats: "true"
      ray-client-server-port: "10001"
    template:
      spec:
        {{- include "saltgate.pod" (list . $head) | nindent 8 }}
        {{- /* KubeRay replaces the image's entry point, so the pod's first process reaps orphans. */}}
        shareProcessNamespace: true
        containers:
          - name: ray-head
            {{- include "saltgate.container" . | nindent 12 }}
            {{- /* KubeRay runs this first. Without the file, Ray calls the clouds' metadata services. */}}
            command: ["echo {} > ~/ray_bootstrap_config.yaml"]
            env:
              {{- include "saltgate.rayToken" . | nindent 14 }}
              {{- /* With it on, the server that Ray forks for each gateway often crashes as it starts. */}}
              - {name: GRPC_ENABLE_FORK_SUPPORT, value: "0"}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: raylet, containerPort: 6380}
              - {name: client, containerPort: 10001}
            {{- include "saltgate.rayProbes" "client" | nindent 12 }}
            resources: {{- toYaml $head.resources | nindent 14 }}
            volumeMounts: {{- include "saltgate.mounts" . | nindent 14 }}
        volumes:
          {{- include "saltgate.scratchVolumes" . | nindent 10 }}
          - {name: data, emptyDir: {}}
  workerGroupSpecs:
    - groupName: engines
      replicas: {{ $workers.replicas }}
      minReplicas: {{ $workers.replicas }}
      maxReplicas: {{ $workers.replicas }}
      rayStartParams: {{- include "saltgate.rayStartParams" . | nindent 8 }}
      template:
        spec:
          {{- include "saltgate.pod" (list . $workers) | nindent 10 }}
          shareProcessNamespace: true
          containers:
            - name: ray-worker
              {{- include "saltgate.container" . | nindent 14 }}
              env:
                {{- include "saltgate.rayToken" . | nindent 16 }}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: {{ include "saltgate.secretName" . }}, key: HF_TOKEN, optional: true}
                {{- with .Values.extraEnv }}{{ toYaml . | nindent 16 }}{{ end }}
              ports:
                - {name: raylet, containerPort: 6380}
              {{- include "saltgate.rayProbes" "raylet" | nindent 14 }}
              resources: {{- toYaml $workers.resources | nindent 16 }}
              {{- /* At the gateway's paths, which are the ones that engines are given. */}}
              volumeMounts:
                {{- include "saltgate.mounts" . | nindent 16 }}
                {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 16 }}{{ end }}
          volumes:
            {{- include "saltgate.scratchVolumes" . | nindent 12 }}
            - name: data
              {{- $workers.volume | default (dict "emptyDir" dict) | toYaml | nindent 14 }}
            {{- with .Values.extraVolumes }}{{ toYaml . | nindent 12 }}{{ end }}
{{- end }}
