{{- if or (include "reach.isExternal" .Values.etcd) (include "reach.isExternal" .Values.redis) }}
# Fails the install or upgrade if a store cannot be used. The control plane's readiness must not say
# so, since certificates are still needed while a store is away.
apiVersion: batch/v1
kind: Job
metadata:
  name: agent-reach-check-stores
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list . "check-stores") | nindent 4 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 86400
  template:
    metadata: {{- include "reach.podMetadata" (list . "check-stores" .Values.control) | nindent 6 }}
    spec:
      {{- include "reach.podSpec" (list . "check-stores" .Values.control) | nindent 6 }}
      serviceAccountName: agent-reach-control
      restartPolicy: Never
      containers:
        - name: check
          image: {{ include "reach.image" . | quote }}
          {{- include "reach.container" . | nindent 10 }}
          args:
            - stores
            - check
            - --timeout=30s
            {{- /* A bundled store may still be waiting for its volume. */}}
            {{- range $store := list "etcd" "redis" }}
            {{- if include "reach.isExternal" (get $.Values $store) }}
            - {{ $store }}
            {{- end }}
            {{- end }}
          env: {{- include "reach.controlEnv" . | nindent 12 }}
          resources: {{ toJson .Values.control.resources }}
{{- end }}
