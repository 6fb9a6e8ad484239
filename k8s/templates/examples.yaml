{{- if .Values.examples.enabled }}
{{- $namespace := .Values.examples.namespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
  labels: {agent-reach.io/inject: enabled}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: agents, namespace: {{ $namespace }}}
data:
  profile.yaml: |
    capabilities:
      - name: greet
        description: Says hello.
        effect: read
  greeter: |
    mkdir -p /tmp/www
    echo "Hello from $HOSTNAME" > /tmp/www/greet
    httpd -f -p 8080 -h /tmp/www
  visitor: |
    while true; do
      wget -q -O - "$AGENT_REACH_URL/agents/greeter/greet"
      sleep 5
    done
{{- range $agent := list "greeter" "visitor" }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $agent }}, namespace: {{ $namespace }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $agent }}
  namespace: {{ $namespace }}
  annotations:
    # Helm creates Deployments before webhooks, so these pods would get no sidecar otherwise.
    helm.sh/hook: post-install,post-upgrade
spec:
  selector:
    matchLabels: {app: {{ $agent }}}
  template:
    metadata:
      labels: {app: {{ $agent }}}
      annotations:
        {{- if eq $agent "greeter" }}
        agent-reach.io/port: "8080"
        agent-reach.io/profile: agents
        {{- else }}
        agent-reach.io/port: none
        {{- end }}
    spec:
      {{- include "reach.podSpec" (list $ "example" dict) | nindent 6 }}
      serviceAccountName: {{ $agent }}
      containers:
        - name: agent
          image: {{ quote $.Values.examples.image }}
          {{- include "reach.container" $ | nindent 10 }}
          command: [sh, -c, "trap exit TERM; sh /agents/{{ $agent }} & wait"]
          resources:
            requests: {cpu: 5m, memory: 8Mi}
            limits: {cpu: 100m, memory: 32Mi}
          volumeMounts:
            - {name: agents, mountPath: /agents}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: agents, configMap: {name: agents}}
        - {name: tmp, emptyDir: {}}
{{- end }}
{{- end }}
