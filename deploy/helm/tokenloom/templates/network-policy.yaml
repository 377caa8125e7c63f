{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $gateway := dict "root" . "role" "gateway" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-mesh
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "tokenloom.release" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenloom.release" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* Stores and workers call workers too. An engine's port is in no rule: only its own pod needs it. */}}
    - ports: [{ port: 21001 }, { port: 21002 }]
      from:
        - podSelector:
            matchLabels: {{- include "tokenloom.release" . | nindent 14 }}
        {{- range $policy.meshFrom }}
        - {{ toJson . }}
        {{- end }}
    {{- /* A rule with an empty `from` would admit everyone. */}}
    {{- with $policy.metricsFrom }}
    - ports: [{ port: 9400 }]
      from: {{ toJson . }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tokenloom.metadata" $gateway | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenloom.labels" $gateway | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 8000 }, { port: 50051 }]
      {{- with $policy.gatewayFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- if include "tokenloom.stores" . }}
{{- $store := dict "root" . "role" "store" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tokenloom.metadata" $store | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "tokenloom.labels" $store | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 21003 }]
      from:
        - podSelector:
            matchLabels: {{- include "tokenloom.labels" $gateway | nindent 14 }}
{{- end }}
{{- end }}
