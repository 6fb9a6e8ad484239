{{- define "reach.gatewaySettings" -}}
agent: {id: agent-reach-gateway, namespace: {{ quote .Release.Namespace }}}
identity:
  trust_domain: {{ quote .Values.trustDomain }}
  issuer:
    url: https://agent-reach-control.{{ .Release.Namespace }}.svc
    token_file: identity/token
    roots: identity/roots.crt
registry:
  etcd: {{ include "reach.etcdUrls" . | splitList "," | toJson }}
store: {{- include "reach.store" . | nindent 2 }}
{{- with regexFind "^[0-9]+[MG]i$" (dig "limits" "memory" "" .Values.gateway.resources | toString) }}
# Seven eighths of the container's limit, as for an injected sidecar.
limits: {memory: {{ max 32 (div (mul 7 (regexFind "[0-9]+" .) (ternary 1024 1 (hasSuffix "Gi" .))) 8) }}MiB}
{{- end }}
# Until the Service has stopped sending connections here.
drain: {grace: 5s}
gateway:
  tls: {cert: tls/tls.crt, key: tls/tls.key}
  jwt: {{ toJson .Values.gateway.jwt }}
{{- end }}

{{- if .Values.gateway.enabled }}
{{- $gateway := .Values.gateway }}
{{- $_ := required "set gateway.tlsSecret to a kubernetes.io/tls Secret for the name that callers dial" $gateway.tlsSecret }}
{{- $_ = required "set gateway.jwt.issuer to the iss of the tokens" $gateway.jwt.issuer }}
{{- $_ = required "set gateway.jwt.audience to the aud of the tokens" $gateway.jwt.audience }}
{{- $settings := mergeOverwrite (include "reach.gatewaySettings" . | fromYaml) $gateway.settings | toYaml }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: agent-reach-gateway
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "gateway") | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: agent-reach-gateway
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "gateway") | nindent 4 }}
data:
  gateway.yaml: | {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent-reach-gateway
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "gateway") | nindent 4 }}
spec:
  {{- if not $gateway.autoscaling.enabled }}
  replicas: {{ $gateway.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "reach.selector" "gateway" | nindent 6 }}
  template:
    metadata: {{- include "reach.podMetadata" (list . "gateway" (merge (dict "podAnnotations" (dict "checksum/settings" (sha256sum $settings))) $gateway)) | nindent 6 }}
    spec:
      {{- include "reach.podSpec" (list . "gateway" .Values.gateway) | nindent 6 }}
      serviceAccountName: agent-reach-gateway
      terminationGracePeriodSeconds: {{ $gateway.terminationGracePeriodSeconds }}
      containers:
        - name: gateway
          image: {{ include "reach.image" . | quote }}
          {{- include "reach.container" . | nindent 10 }}
          args: [gateway, --config=/etc/agent-reach/gateway.yaml]
          {{- with $gateway.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: https, containerPort: 8443}
            - {name: reach-admin, containerPort: 8913}
          # Patient, because a restart would not bring back an issuer that is away.
          startupProbe:
            httpGet: {path: /livez, port: reach-admin}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /readyz, port: reach-admin}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: reach-admin}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $gateway.resources }}
          volumeMounts:
            - {name: files, mountPath: /etc/agent-reach, readOnly: true}
      volumes:
        - name: files
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: agent-reach-gateway}
              {{- with $gateway.configMap }}
              - configMap: {name: {{ quote . }}}
              {{- end }}
              - secret:
                  name: {{ quote $gateway.tlsSecret }}
                  items: [{key: tls.crt, path: tls/tls.crt}, {key: tls.key, path: tls/tls.key}]
              - serviceAccountToken: {audience: agent-reach, expirationSeconds: 3600, path: identity/token}
              # `reach control` makes this Secret, and has its own certificate from the same root.
              - secret:
                  name: agent-reach-etcd
                  items: [{key: ca.crt, path: identity/roots.crt}]
---
apiVersion: v1
kind: Service
metadata:
  name: agent-reach-gateway
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "gateway") | nindent 4 }}
  {{- with $gateway.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  selector: {{- include "reach.selector" "gateway" | nindent 4 }}
  ports:
    - {name: https, port: {{ $gateway.service.port }}, targetPort: https}
---
{{ include "reach.disruptionBudget" (list . "gateway") }}
{{- if $gateway.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: agent-reach-gateway
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "gateway") | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: agent-reach-gateway}
  minReplicas: {{ $gateway.replicas }}
  maxReplicas: {{ $gateway.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $gateway.autoscaling.cpuPercent }}}
{{- end }}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: agent-reach-gateway
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "gateway" .Values.podMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "reach.selector" "gateway" | nindent 6 }}
  podMetricsEndpoints:
    - {port: reach-admin, path: /metrics, interval: {{ quote .Values.podMonitor.interval }}}
{{- end }}
{{- end }}
