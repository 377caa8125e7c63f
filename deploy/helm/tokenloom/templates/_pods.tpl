{{/*
What registries, workers, stores and gateways have in common. Most of these take a dict of `root`
(the chart's context), `role`, `values` (that role's) and, for a worker, `model` (its name).
*/}}

{{- define "tokenloom.secretName" -}}
{{ .Values.secrets.existingSecret | default (printf "%s-secrets" .Release.Name) }}
{{- end }}

{{/* The Secret that holds keys.yaml, or nothing if there is no keys file. */}}
{{- define "tokenloom.keysSecretName" -}}
{{ if .Values.secrets.keys }}{{ include "tokenloom.secretName" . }}{{ else }}{{ .Values.secrets.existingKeysSecret | default "" }}{{ end }}
{{- end }}

{{/* Not empty if there is a store. `--reuse-values` from an older release has no `store` at all. */}}
{{- define "tokenloom.stores" -}}
{{ if or (.Values.store).databaseUrl (.Values.store).existingSecret }}true{{ end }}
{{- end }}

{{- define "tokenloom.release" -}}
app.kubernetes.io/name: tokenloom
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tokenloom.labels" -}}
{{ include "tokenloom.release" .root }}
app.kubernetes.io/component: {{ .role }}
{{- with .model }}
tokenloom/model: {{ quote . }}
{{- end }}
{{- end }}

{{- define "tokenloom.name" -}}
{{ .root.Release.Name }}-{{ .role }}{{ with .model }}-{{ replace "." "-" . }}{{ end }}
{{- end }}

{{- define "tokenloom.metadata" -}}
name: {{ include "tokenloom.name" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- include "tokenloom.labels" . | nindent 2 }}
{{- end }}

{{- define "tokenloom.podMetadata" -}}
labels: {{- include "tokenloom.labels" . | nindent 2 }}
annotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "9400"
  {{- with .secret }}
  checksum/secret: {{ toJson . | sha256sum | quote }} {{- /* a change replaces the pods */}}
  {{- end }}
{{- end }}

{{- define "tokenloom.pod" -}}
enableServiceLinks: false
automountServiceAccountToken: false
{{- /* As process 1, a worker that is still loading would ignore SIGTERM. */}}
shareProcessNamespace: true
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
{{- with .root.Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
nodeSelector: {{ toJson .values.nodeSelector }}
tolerations: {{ toJson .values.tolerations }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "tokenloom.labels" . | nindent 8 }}
{{- end }}

{{/* A value as quoted text. Without toJson, a large number would get an exponent. */}}
{{- define "tokenloom.text" -}}
{{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}

{{/* The whole cores that a CPU quantity rounds up to. */}}
{{- define "tokenloom.cores" -}}
{{- $cpu := toString . -}}
{{ hasSuffix "m" $cpu | ternary (divf (trimSuffix "m" $cpu) 1000) (trimSuffix "m" $cpu) | ceil | int | max 1 }}
{{- end }}

{{- define "tokenloom.confined" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "tokenloom.hubToken" -}}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: { name: {{ include "tokenloom.secretName" . }}, key: hf-token, optional: true }
{{- end }}

{{/* If an existing Secret lacks it, the store demands the mesh token. */}}
{{- define "tokenloom.storeToken" -}}
- name: TOKENLOOM_STORE_TOKEN
  valueFrom:
    secretKeyRef: { name: {{ include "tokenloom.secretName" . }}, key: store-token, optional: true }
{{- end }}

{{/* It ends inside `env`, so that a role can add to the list. `variables`, `flags` and `resources` are the role's own. */}}
{{- define "tokenloom.container" -}}
name: {{ .role }}
args: [{{ .role }}{{ range .flags }}, {{ quote . }}{{ end }}]
resources: {{ toJson (.resources | default .values.resources) }}
{{ include "tokenloom.confined" . }}
{{- $common := dict
  "TOKENLOOM_HOST" "0.0.0.0"
  "TOKENLOOM_REGISTRY" (printf "%s-registry:21001" .root.Release.Name)
  "TOKENLOOM_METRICS_LISTEN_PORT" 9400
  "TOKENLOOM_GRACE_PERIOD" .root.Values.gracePeriodSeconds
}}
env:
  {{- range $name, $value := mergeOverwrite $common (.variables | default dict) .root.Values.env .values.env }}
  - name: {{ quote $name }}
    value: {{ include "tokenloom.text" $value }}
  {{- end }}
  - name: TOKENLOOM_MESH_TOKEN
    valueFrom:
      secretKeyRef: { name: {{ include "tokenloom.secretName" .root }}, key: mesh-token }
{{- end }}

{{- define "tokenloom.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tokenloom.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tokenloom.labels" . | nindent 6 }}
{{- end }}
