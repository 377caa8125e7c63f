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
  api-keys: {{ coalesce (join "," .Values.secrets.apiKeys | b64enc) (get $old "api-keys") (randAlphaNum 43 | b64enc) | quote }}
  {{- with .Values.secrets.hfToken }}
  hf-token: {{ b64enc . | quote }}
  {{- end }}
{{- else if or .Values.secrets.apiKeys .Values.secrets.hfToken }}
{{- fail "secrets.existingSecret replaces secrets.apiKeys and secrets.hfToken: put them in that Secret" }}
{{- end }}
