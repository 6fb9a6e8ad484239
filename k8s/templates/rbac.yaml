apiVersion: v1
kind: ServiceAccount
metadata:
  name: agent-reach-control
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "control") | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: agent-reach-control
  labels: {{- include "reach.labels" (list $ "control") | nindent 4 }}
rules:
  # To learn which pod asks for a certificate.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # To wait for every sidecar in a rotation, and to notice a shared ServiceAccount, an outdated
  # sidecar, and a namespace that lacks the NetworkPolicy.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # To publish the roots of its own webhook.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [agent-reach]
    verbs: [get, patch]
  # To copy this one policy to each namespace with agents.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    resourceNames: [agent-reach-agents]
    verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: agent-reach-control
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "control") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, update]
  # To replace a store's pod that is stuck on a revision which has been rolled back.
  - apiGroups: [apps]
    resources: [statefulsets]
    resourceNames: [agent-reach-etcd, agent-reach-redis]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    resourceNames: [agent-reach-etcd-0, agent-reach-redis-0]
    verbs: [get, delete]
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: agent-reach-control
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels: {{- include "reach.labels" (list $ "control") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: agent-reach-control}
subjects:
  - {kind: ServiceAccount, name: agent-reach-control, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
