{{- if not (or .Values.redis.external.url .Values.redis.external.sentinel.urls) }}
apiVersion: v1
kind: Service
metadata:
  name: agent-reach-redis
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" "redis" | nindent 4 }}
spec:
  selector: {{- include "reach.selector" "redis" | nindent 4 }}
  ports:
    - {name: client, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: agent-reach-redis
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" "redis" | nindent 4 }}
spec:
  replicas: 1
  serviceName: agent-reach-redis
  selector:
    matchLabels: {{- include "reach.selector" "redis" | nindent 6 }}
  {{- if .Values.redis.persistence.enabled }}
  {{- include "reach.dataClaim" .Values.redis.persistence | nindent 2 }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "reach.labels" "redis" | nindent 8 }}
        agent-reach.io/inject: disabled
    spec:
      {{- include "reach.podSpec" . | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          {{- include "reach.container" . | nindent 10 }}
          command: [redis-server, /secret/password.conf]
          args: [
            --port, "0",
            --tls-port, "6379",
            --tls-cert-file, /secret/tls.crt,
            --tls-key-file, /secret/tls.key,
            --tls-auth-clients, "no",
            # A call runs at most once only if no record is ever lost.
            --dir, /data,
            --appendonly, "yes",
            --appendfsync, always,
            --maxmemory, {{ quote .Values.redis.maxmemory }},
            --maxmemory-policy, noeviction,
          ]
          # No later probe: Redis logs an error for each connection that skips the handshake.
          startupProbe:
            tcpSocket: {port: client}
            periodSeconds: 1
            failureThreshold: 300
          ports:
            - {name: client, containerPort: 6379}
          resources: {{ toJson .Values.redis.resources }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secret, mountPath: /secret, readOnly: true}
      volumes:
        # `reach control` makes this Secret when it first starts, and the pod waits for it.
        - name: secret
          secret: {secretName: agent-reach-redis, defaultMode: 0440}
        {{- if not .Values.redis.persistence.enabled }}
        - {name: data, emptyDir: {}}
        {{- end }}
{{- end }}
