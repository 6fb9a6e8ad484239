{{- if .Values.networkPolicy.enabled }}
# Closes every port of an agent's pod but the sidecar's. `reach control` copies this policy to each
# namespace that has such a pod.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agent-reach-agents
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "sidecar") | nindent 4 }}
spec:
  podSelector:
    matchExpressions:
      - {key: agent-reach.io/injected, operator: Exists}
      - {key: agent-reach.io/exposed, operator: NotIn, values: ["true"]}
  policyTypes: [Ingress]
  ingress:
    # By name for a pod that moves them; by number for plugins that miss an init container's names.
    - ports: [{port: reach-mesh}, {port: reach-admin}, {port: 8912}, {port: 8913}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agent-reach-control
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "control") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "reach.selector" "control" | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # From anywhere, since no selector can name the API server.
    - ports: [{port: https}, {port: reach-admin}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: agent-reach-stores
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "stores") | nindent 4 }}
spec:
  podSelector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [agent-reach]}
      - {key: app.kubernetes.io/component, operator: In, values: [etcd, redis, etcd-ha, redis-ha]}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: client}, {port: sentinel}]
      from:
        - podSelector: {matchLabels: {app.kubernetes.io/part-of: agent-reach}}
        - namespaceSelector: {}
          podSelector: {matchExpressions: [{key: agent-reach.io/injected, operator: Exists}]}
    - ports: [{port: peer}]
      from:
        - podSelector: {matchLabels: {app.kubernetes.io/component: etcd-ha}}
{{- end }}
