{{- $names := list }}
{{- range .Values.models }}
{{- $worker := mergeOverwrite (deepCopy $.Values.worker) . }}
{{- $variables := dict "TOKENLOOM_MODEL" .model "TOKENLOOM_NAME" (printf "%s,%s" .name .model) }}
{{- if .modelClaim }}
  {{- $variables = dict "TOKENLOOM_MODEL" (printf "/models/%s" .model | clean) "TOKENLOOM_NAME" .name }}
{{- end }}
{{- if $worker.gpus }}
  {{- $_ := mergeOverwrite $worker (dict "resources" (dict "limits" (dict "nvidia.com/gpu" $worker.gpus))) }}
  {{- $_ = set $worker "tolerations" (append $worker.tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists")) }}
{{- end }}
{{- $it := dict "root" $ "role" "worker" "model" .name "values" $worker "variables" $variables "secret" $.Values.secrets.hfToken }}
{{- $image := $.Values.images.worker }}
{{- if .engine }}
  {{- $image = $.Values.images.slim }}
  {{- $_ := set $variables "TOKENLOOM_UPSTREAM" "http://127.0.0.1:8080/v1" }}
  {{- $_ = set $variables "TOKENLOOM_TOKENIZER" (.engine.tokenizer | default "") }}
  {{- $_ = set $it "resources" (.engine.workerResources | default (dict "requests" (dict "cpu" "500m" "memory" "512Mi"))) }}
{{- else if or (dig "env" "TOKENLOOM_UPSTREAM" "" $worker) (get ($.Values.env | default dict) "TOKENLOOM_UPSTREAM") }}
  {{- $image = $.Values.images.slim }}
{{- else if $worker.gpus }}
  {{- $image = $.Values.images.workerGpu }}
  {{- $_ := set $variables "TOKENLOOM_DEVICE" "cuda" }}
  {{- $_ = set $variables "TOKENLOOM_TENSOR_PARALLEL" $worker.gpus }}
{{- else if not (dig "limits" "cpu" "" $worker.resources) }}
  {{- /* Without a limit, it would start a spinning thread for each of the node's cores. */}}
  {{- $_ := set $variables "TOKENLOOM_THREADS" (include "tokenloom.cores" (dig "requests" "cpu" 1 $worker.resources)) }}
{{- end }}
{{- if not $worker.cacheClaim }}
  {{- /* No other pod could use it, and a node that runs short of disk evicts pods. */}}
  {{- $_ := set $variables "TOKENLOOM_WEIGHT_CACHE_GB" "0" }}
{{- end }}
{{- $isSplit := and (not .engine) (gt (int $worker.gpus) 1) }}
{{- $name := include "tokenloom.name" $it }}
{{- if has $name $names }}
  {{- fail (printf "models: two entries would both be deployed as %s" $name) }}
{{- end }}
{{- $names = append $names $name }}
{{- $autoscaled := and $worker.replicas (gt (int $worker.autoscaling.maxReplicas) (int $worker.replicas)) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tokenloom.metadata" $it | nindent 2 }}
spec:
  {{- if not $autoscaled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  # Gateways learn of a new replica before an old one hands over to it.
  minReadySeconds: 5
  progressDeadlineSeconds: {{ add $worker.startupSeconds 600 }}
  strategy:
    rollingUpdate:
      maxSurge: {{ ternary 1 0 $worker.surge }}
      maxUnavailable: {{ ternary 0 1 $worker.surge }}
  selector:
    matchLabels: {{- include "tokenloom.labels" $it | nindent 6 }}
  template:
    metadata: {{- include "tokenloom.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "tokenloom.pod" $it | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $.Values.gracePeriodSeconds 5 }}
      {{- if .engine }}
      initContainers:
        - {{- include "tokenloom.engine" $it | nindent 10 }}
      {{- end }}
      containers:
        - image: {{ quote $image }}
          {{- include "tokenloom.container" $it | nindent 10 }}
            {{- include "tokenloom.hubToken" $ | nindent 12 }}
          ports:
            - { name: grpc, containerPort: 21002 }
            - { name: metrics, containerPort: 9400 }
          startupProbe:
            grpc: { port: 21002 }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: {{ div $worker.startupSeconds 5 }}
          readinessProbe: { grpc: { port: 21002 }, periodSeconds: 5, timeoutSeconds: 5 }
          # Patient, because a worker with a wedged engine recovers or exits by itself.
          livenessProbe: { grpc: { port: 21002 }, timeoutSeconds: 5, failureThreshold: 18 }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: cache, mountPath: /cache }
            {{- if $isSplit }}
            - { name: shm, mountPath: /dev/shm } # NCCL needs more than the default 64 MB
            {{- end }}
            {{- if .modelClaim }}
            - { name: models, mountPath: /models, readOnly: true }
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: {} }
        {{- if or $isSplit .engine }}
        - { name: shm, emptyDir: { medium: Memory } }
        {{- end }}
        - name: cache
          {{- with $worker.cacheClaim }}
          persistentVolumeClaim: { claimName: {{ quote . }} }
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with .modelClaim }}
        - name: models
          persistentVolumeClaim: { claimName: {{ quote . }}, readOnly: true }
        {{- end }}
---
{{ include "tokenloom.disruptionBudget" $it }}
{{- if $autoscaled }}
---
{{ include "tokenloom.autoscaler" $it }}
{{- end }}
{{- end }}
