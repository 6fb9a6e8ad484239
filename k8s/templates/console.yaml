{{- if .Values.console.enabled }}
# The issuer knows this account by its name, and gives it logins that can only read the stores.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: agent-reach-console
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "console") | nindent 4 }}
automountServiceAccountToken: false
---
# It listens on the pod's loopback, so there is no Service and no probe: only those who may forward
# a port to this pod can see it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent-reach-console
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "console") | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "reach.selector" "console" | nindent 6 }}
  template:
    metadata: {{- include "reach.podMetadata" (list . "console" .Values.console) | nindent 6 }}
    spec:
      {{- include "reach.podSpec" (list . "console" .Values.console) | nindent 6 }}
      serviceAccountName: agent-reach-console
      containers:
        - name: console
          image: {{ include "reach.image" . | quote }}
          {{- include "reach.container" . | nindent 10 }}
          args: [console]
          env:
            - {name: REACH_IDENTITY_ISSUER_URL, value: "https://agent-reach-control.{{ .Release.Namespace }}.svc"}
            - {name: REACH_IDENTITY_ISSUER_TOKEN_FILE, value: /var/run/agent-reach/token}
            - {name: REACH_IDENTITY_ISSUER_ROOTS, value: /var/run/agent-reach/ca.crt}
            - {name: REACH_REGISTRY_ETCD, value: {{ include "reach.etcdUrls" . | quote }}}
            {{- $store := include "reach.store" . | fromYaml }}
            {{- with $store.sentinel }}
            - {name: REACH_STORE_SENTINEL_URLS, value: {{ join "," .urls | quote }}}
            - {name: REACH_STORE_SENTINEL_NAME, value: {{ quote .name }}}
            {{- else }}
            - {name: REACH_STORE_REDIS, value: {{ quote $store.redis }}}
            {{- end }}
          volumeMounts:
            - {name: issuer, mountPath: /var/run/agent-reach, readOnly: true}
          resources: {{ toJson .Values.console.resources }}
      volumes:
        - name: issuer
          projected:
            sources:
              - serviceAccountToken: {audience: agent-reach, path: token}
              # `reach control` makes this Secret. Only the public root is taken from it.
              - secret:
                  name: agent-reach-services
                  items: [{key: ca.crt, path: ca.crt}]
{{- end }}
