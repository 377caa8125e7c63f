{{- $it := dict "root" . "role" "gateway" "values" .Values.gateway "secret" .Values.secrets.apiKeys -}}
{{- $keysSecret := include "tokenloom.keysSecretName" . -}}
{{- if $keysSecret -}}
  {{- /* An image that predates the option refuses the flag. It would ignore a variable, and start open. */ -}}
  {{- $_ := set $it "flags" (list "--keys-file=/keys/keys.yaml") -}}
{{- end -}}
{{- if include "tokenloom.stores" . -}}
  {{- $_ := set $it "variables" (dict "TOKENLOOM_STORE" (printf "%s-store:21003" .Release.Name)) -}}
{{- end -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "tokenloom.metadata" $it | nindent 2 }}
  annotations: {{ toJson .Values.gateway.service.annotations }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector: {{- include "tokenloom.labels" $it | nindent 4 }}
  ports:
    - { name: http, port: 8000, appProtocol: http }
    - { name: grpc, port: 50051, appProtocol: kubernetes.io/h2c }
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tokenloom.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  # A gateway is ready only once a model is.
  {{- $startup := .Values.worker.startupSeconds }}
  {{- range .Values.models }}{{ $startup = max $startup (.startupSeconds | default 0) }}{{ end }}
  progressDeadlineSeconds: {{ add $startup 600 }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "tokenloom.labels" $it | nindent 6 }}
  template:
    metadata: {{- include "tokenloom.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "tokenloom.pod" $it | nindent 6 }}
      # The sleep below, the grace period, and time to exit.
      terminationGracePeriodSeconds: {{ add 5 .Values.gracePeriodSeconds 5 }}
      containers:
        - image: {{ quote .Values.images.slim }}
          {{- include "tokenloom.container" $it | nindent 10 }}
            {{- if or (not $keysSecret) .Values.secrets.apiKeys .Values.secrets.existingSecret }}
            - name: TOKENLOOM_API_KEYS
              valueFrom:
                secretKeyRef: { name: {{ include "tokenloom.secretName" . }}, key: api-keys{{ if $keysSecret }}, optional: true{{ end }} }
            {{- end }}
            {{- if include "tokenloom.stores" . }}
            {{- include "tokenloom.storeToken" . | nindent 12 }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9400 }
          readinessProbe: { httpGet: { path: /health, port: http }, periodSeconds: 2, timeoutSeconds: 5 }
          livenessProbe: { httpGet: { path: /livez, port: http }, timeoutSeconds: 5, failureThreshold: 6 }
          lifecycle:
            # Requests keep coming until every node has dropped this pod from the Service.
            preStop: { sleep: { seconds: 5 } }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            {{- if $keysSecret }}
            - { name: keys, mountPath: /keys, readOnly: true } # with a subPath it would get no updates
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: {} }
        {{- with $keysSecret }}
        - name: keys
          secret:
            secretName: {{ quote . }}
            items: [{ key: keys.yaml, path: keys.yaml }]
        {{- end }}
---
{{ include "tokenloom.disruptionBudget" $it }}
