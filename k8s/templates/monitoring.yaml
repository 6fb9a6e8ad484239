{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: agent-reach
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "monitoring" .Values.prometheusRule.labels) | nindent 4 }}
spec: {{- .Files.Get "monitoring/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: agent-reach-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "monitoring" .Values.grafanaDashboard.labels) | nindent 4 }}
data:
  agent-reach.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
