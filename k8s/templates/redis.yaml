{{/* Takes the name of a socket in /tmp. An error is an answer too. */}}
{{- define "reach.redisProbes" -}}
startupProbe:
  exec: {command: [redis-cli, -s, /tmp/{{ . }}.sock, ping]}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 300
livenessProbe:
  exec: {command: [redis-cli, -s, /tmp/{{ . }}.sock, ping]}
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{- define "reach.redisEnv" -}}
env:
  - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: NAMESPACE, value: {{ quote .Release.Namespace }}}
  - name: REDISCLI_AUTH
    valueFrom: {secretKeyRef: {name: agent-reach-services, key: redis-password}}
{{- end }}

{{- $redis := .Values.redis }}
{{- /* The kubelet reads $$ as one $. */}}
{{- $script := .Files.Get "files/redis-member.sh" | replace "$" "$$" }}
{{- range $component := include "reach.storeComponents" (list . "redis") | splitList " " | compact }}
{{- include "reach.storeSet" (list $ $component $redis (dict "client" 6379 "sentinel" 26379)) }}
      containers:
        - name: redis
          image: {{ quote $redis.image }}
          {{- include "reach.container" $ | nindent 10 }}
          {{- include "reach.redisEnv" $ | nindent 10 }}
          {{- if eq $component "redis" }}
          command: [redis-server, /secret/password.conf]
          {{- else }}
          command: [sh, -c, {{ toJson $script }}, redis-member, server]
          lifecycle:
            preStop: {exec: {command: [sh, /tmp/hand-over.sh]}}
          {{- end }}
          args: [
            --port, "0",
            --unixsocket, /tmp/redis.sock,
            --tls-port, "6379",
            --tls-cert-file, /secret/tls.crt,
            --tls-key-file, /secret/tls.key,
            --tls-auth-clients, "no",
            # A call runs at most once only if no record is ever lost.
            --dir, /data,
            --appendonly, "yes",
            --appendfsync, always,
            --maxmemory, {{ include "reach.maxmemory" $redis.maxmemory | quote }},
            --maxmemory-policy, noeviction,
          ]
          {{- include "reach.redisProbes" "redis" | nindent 10 }}
          # Fails while it loads its data, and for a replica that does not follow the primary.
          readinessProbe:
            exec: {command: [redis-cli, -e, -s, /tmp/redis.sock, ping]}
            periodSeconds: 5
            timeoutSeconds: 3
          ports:
            - {name: client, containerPort: 6379}
          resources: {{ toJson $redis.resources }}
          {{- include "reach.storeMounts" $ | nindent 10 }}
        {{- if eq $component "redis-ha" }}
        - name: sentinel
          image: {{ quote $redis.image }}
          {{- include "reach.container" $ | nindent 10 }}
          {{- include "reach.redisEnv" $ | nindent 10 }}
          command: [sh, -c, {{ toJson $script }}, redis-member, sentinel]
          {{- include "reach.redisProbes" "sentinel" | nindent 10 }}
          ports:
            - {name: sentinel, containerPort: 26379}
          resources: {{ toJson $redis.sentinelResources }}
          {{- include "reach.storeMounts" $ | nindent 10 }}
        {{- end }}
{{- end }}
