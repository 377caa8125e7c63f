{{- if include "tokenloom.stores" . }}
{{- /* `--reuse-values` from an older release brings none of this section's defaults. */}}
{{- $store := merge (deepCopy .Values.store) (dict "replicas" 2 "retention" "7d" "existingSecretKey" "database-url" "env" dict) }}
{{- $database := dict "name" $store.existingSecret "key" $store.existingSecretKey }}
{{- with $store.databaseUrl }}
  {{- /* Not left to the schema, whose error would quote the password. */}}
  {{- if not (regexMatch "^postgres(ql)?(\\+\\w+)?://" (trim .)) }}
    {{- fail "store.databaseUrl must start with postgresql://, since replicas cannot share SQLite. To store nothing, leave it empty" }}
  {{- end }}
  {{- if or $store.existingSecret $.Values.secrets.existingSecret }}
    {{- fail "store.databaseUrl cannot go with an existing Secret: put the URL in a Secret as database-url, and name it in store.existingSecret" }}
  {{- end }}
  {{- $database = dict "name" (include "tokenloom.secretName" $) "key" "database-url" }}
{{- end }}
{{- $it := dict "root" . "role" "store" "values" $store "variables" (dict "TOKENLOOM_RETENTION" $store.retention) "secret" $store.databaseUrl -}}
apiVersion: v1
kind: Service
metadata: {{- include "tokenloom.metadata" $it | nindent 2 }}
spec:
  clusterIP: None # the name resolves to every store, and a gateway calls them in turn
  # While the database is down, callers must hear that, and not that the name does not resolve.
  publishNotReadyAddresses: true
  selector: {{- include "tokenloom.labels" $it | nindent 4 }}
  ports:
    - { name: grpc, port: 21003 }
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tokenloom.metadata" $it | nindent 2 }}
spec:
  replicas: {{ $store.replicas }}
  # Cluster DNS caches for 30 s. A new store must be in it before an old one goes.
  minReadySeconds: 40
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: {{- include "tokenloom.labels" $it | nindent 6 }}
  template:
    metadata: {{- include "tokenloom.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "tokenloom.pod" $it | nindent 6 }}
      containers:
        - image: {{ quote .Values.images.slim }}
          {{- include "tokenloom.container" $it | nindent 10 }}
            {{- include "tokenloom.storeToken" . | nindent 12 }}
            - name: TOKENLOOM_DATABASE
              valueFrom:
                secretKeyRef: {{ toJson $database }}
          ports:
            - { name: grpc, containerPort: 21003 }
            - { name: metrics, containerPort: 9400 }
          readinessProbe: { grpc: { port: 21003 }, periodSeconds: 2, timeoutSeconds: 2 }
          # Not its gRPC health, which fails while the database is down. A restart would not help.
          livenessProbe: { tcpSocket: { port: 21003 }, timeoutSeconds: 5, failureThreshold: 6 }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
---
{{ include "tokenloom.disruptionBudget" $it }}
{{- end }}
