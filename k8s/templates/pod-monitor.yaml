{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: agent-reach
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "sidecar" .Values.podMonitor.labels) | nindent 4 }}
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels: {agent-reach.io/injected: "true"}
  podMetricsEndpoints:
    - {port: reach-admin, path: /metrics, interval: {{ quote .Values.podMonitor.interval }}}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: agent-reach-control
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "control" .Values.podMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "reach.selector" "control" | nindent 6 }}
  podMetricsEndpoints:
    - {port: reach-admin, path: /metrics, interval: {{ quote .Values.podMonitor.interval }}}
{{- end }}
