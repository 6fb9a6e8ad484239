{{/*
Names do not depend on the release: a cluster holds one mesh, since the webhook sees all its pods.
*/}}

{{- define "reach.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Takes a component's name. */}}
{{- define "reach.selector" -}}
app.kubernetes.io/name: agent-reach
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes a list: the root, a component's name, and any further labels. Ours win. */}}
{{- define "reach.labels" -}}
{{- $labels := include "reach.selector" (index . 1) | fromYaml }}
{{- $_ := set $labels "app.kubernetes.io/part-of" "agent-reach" }}
{{- range append (slice . 2) (first .).Values.commonLabels }}
{{- $labels = merge $labels (. | default dict) }}
{{- end }}
{{- toYaml $labels }}
{{- end }}

{{/* The metadata of the chart's own pods. Takes a list: the root, a component's name, its values. */}}
{{- define "reach.podMetadata" -}}
{{- $part := index . 2 -}}
{{/* They must be able to start while the webhook is away. */ -}}
labels: {{- include "reach.labels" (list (first .) (index . 1) (dict "agent-reach.io/inject" "disabled") $part.podLabels) | nindent 2 }}
{{- with $part.podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* What their specs share. They meet the "restricted" standard. Takes the same list. */}}
{{- define "reach.podSpec" -}}
{{- $values := (first .).Values }}
{{- $part := index . 2 -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- if ne (toString $values.userId) "auto" }}
  {{- range list "runAsUser" "runAsGroup" "fsGroup" }}
  {{ . }}: {{ $values.userId | default 65532 | int64 }}
  {{- end }}
  {{- end }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $part $field | default (get $values $field) }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- $selector := dict "matchLabels" (include "reach.selector" (index . 1) | fromYaml) }}
{{- with $part.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- range . }}
  - {{ merge (deepCopy .) (dict "labelSelector" $selector) | toJson }}
  {{- end }}
{{- else }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    {{- /* A member stays where its volume is, so a poor first choice would be for good. */}}
    whenUnsatisfiable: {{ hasSuffix "-ha" (index . 1) | ternary "DoNotSchedule" "ScheduleAnyway" }}
    nodeTaintsPolicy: Honor
    labelSelector: {{ toJson $selector }}
  - maxSkew: 1
    topologyKey: topology.kubernetes.io/zone
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: {{ toJson $selector }}
{{- end }}
{{- end }}

{{/* What their containers share. */}}
{{- define "reach.container" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a list: the root and a component's name. */}}
{{- define "reach.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: agent-reach-{{ last . }}
  namespace: {{ (first .).Release.Namespace }}
  labels: {{- include "reach.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "reach.selector" (last .) | nindent 6 }}
{{- end }}

{{/* The bytes in a Kubernetes quantity, or 0 for none. */}}
{{- define "reach.bytes" -}}
{{- $text := . | default 0 | toString }}
{{- $unit := regexFind "[kKMGT]i?$" $text }}
{{- $scales := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (trimSuffix $unit $text) (get $scales $unit) | int64 }}
{{- end }}
