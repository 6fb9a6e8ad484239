apiVersion: apps/v1
kind: Deployment
metadata:
  name: agent-reach-control
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "control") | nindent 4 }}
spec:
  replicas: {{ .Values.control.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "reach.selector" "control" | nindent 6 }}
  template:
    metadata: {{- include "reach.podMetadata" (list . "control" .Values.control) | nindent 6 }}
    spec:
      {{- include "reach.podSpec" (list . "control" .Values.control) | nindent 6 }}
      serviceAccountName: agent-reach-control
      containers:
        - name: control
          image: {{ include "reach.image" . | quote }}
          {{- include "reach.container" . | nindent 10 }}
          args:
            - control
            - --metrics-listen=0.0.0.0:8913
            - --image={{ include "reach.image" . }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.image.pullSecrets }}
            - --image-pull-secret={{ . }}
            {{- end }}
            {{- with .Values.userId }}
            - --annotation=agent-reach.io/user-id={{ kindIs "string" . | ternary . (int64 .) }}
            {{- end }}
            {{- range $key, $value := .Values.sidecar.annotations }}
            {{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
            - {{ printf "--annotation=%s=%s" $key $text | replace "$" "$$" | quote }}
            {{- end }}
          env: {{- include "reach.controlEnv" . | nindent 12 }}
          ports:
            - {name: https, containerPort: 8443}
            - {name: reach-admin, containerPort: 8913}
          startupProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Until the Service has stopped sending connections here.
            preStop: {sleep: {seconds: 5}}
          resources: {{ toJson .Values.control.resources }}
---
apiVersion: v1
kind: Service
metadata:
  name: agent-reach-control
  namespace: {{ .Release.Namespace }}
  labels: {{- include "reach.labels" (list $ "control") | nindent 4 }}
spec:
  selector: {{- include "reach.selector" "control" | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
{{ include "reach.disruptionBudget" (list . "control") }}
