{{- define "reach.webhook" -}}
admissionReviewVersions: [v1]
# `reach control` adds the caBundle.
clientConfig:
  service: {name: agent-reach-control, namespace: {{ quote .Release.Namespace }}, path: /inject}
rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
# A pod that asked for a sidecar must not run without one. The selectors spare all other pods.
failurePolicy: Fail
reinvocationPolicy: IfNeeded
sideEffects: NoneOnDryRun
timeoutSeconds: 10
{{- end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: agent-reach
  labels: {{- include "reach.labels" (list $ "control") | nindent 4 }}
  annotations:
    # Otherwise AKS rewrites the selectors, and Helm's next server-side apply fails on the conflict.
    admissions.enforcer/disabled: "true"
webhooks:
  - name: pod.inject.agent-reach.io
    {{- include "reach.webhook" . | nindent 4 }}
    # Any value but `disabled`, so that a misspelt one is refused and not ignored.
    objectSelector:
      matchExpressions:
        - {key: agent-reach.io/inject, operator: Exists}
        - {key: agent-reach.io/inject, operator: NotIn, values: [disabled]}
  - name: namespace.inject.agent-reach.io
    {{- include "reach.webhook" . | nindent 4 }}
    namespaceSelector:
      matchExpressions:
        - {key: agent-reach.io/inject, operator: In, values: [enabled]}
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [kube-system]}
    objectSelector:
      matchExpressions:
        - {key: agent-reach.io/inject, operator: DoesNotExist}
