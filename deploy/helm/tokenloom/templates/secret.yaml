{{- if and .Values.secrets.keys (or .Values.secrets.existingSecret .Values.secrets.existingKeysSecret) }}
{{- fail "secrets.keys cannot go with an existing Secret: put the keys in a Secret as keys.yaml, and name it in secrets.existingKeysSecret" }}
{{- end }}
{{- if not .Values.secrets.existingSecret }}
{{- $name := include "tokenloom.secretName" . }}
{{- /* Generated values must survive an upgrade, or old and new pods would refuse each other. */}}
{{- $old := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "tokenloom.release" . | nindent 4 }}
data:
  mesh-token: {{ get $old "mesh-token" | default (randAlphaNum 43 | b64enc) | quote }}
  {{- /* A keys file replaces the generated key. Keeping the old keys here could revive them later. */}}
  {{- if or .Values.secrets.apiKeys (not (include "tokenloom.keysSecretName" .)) }}
  api-keys: {{ coalesce (join "," .Values.secrets.apiKeys | b64enc) (get $old "api-keys") (randAlphaNum 43 | b64enc) | quote }}
  {{- end }}
  {{- with .Values.secrets.keys }}
  keys.yaml: {{ dict "keys" . | toYaml | b64enc | quote }}
  {{- end }}
  {{- with .Values.secrets.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
  {{- if include "tokenloom.stores" . }}
  store-token: {{ get $old "store-token" | default (randAlphaNum 43 | b64enc) | quote }}
  {{- end }}
  {{- with (.Values.store).databaseUrl }}
  database-url: {{ trim . | b64enc | quote }}
  {{- end }}
{{- else if or .Values.secrets.apiKeys .Values.secrets.hfToken }}
{{- fail "secrets.existingSecret replaces secrets.apiKeys and secrets.hfToken: put them in that Secret" }}
{{- end }}
