# The image of the control plane and of every sidecar.
image:
  repository: agent-reach
  # Default: the chart's appVersion.
  tag: ""
  # As in sha256:0123...; it then decides what is pulled.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. They must exist in this namespace and in each namespace with agents.
  pullSecrets: []

# Agents are spiffe://<trustDomain>/ns/<namespace>/sa/<id>. It cannot be changed later.
trustDomain: cluster.local

# Three etcd members, and three Redis servers with Sentinels, in place of one of each.
highAvailability: false
# Also run the `bundled` or the `bundled-ha` stores, to move to: see docs/kubernetes-stores.md.
spareStores: none

# The user of the chart's pods and of every sidecar. With `auto` the cluster assigns one, as OpenShift does.
userId: 65532

sidecar:
  # Defaults for every pod's annotations, as in config.agent-reach.io/drain.timeout: 10m.
  annotations: {}

issuer:
  # A kubernetes.io/tls Secret in this namespace with your own CA. Default: one is made.
  caSecret: ""
  certificateLifetime: 24h

control:
  replicas: 2
  resources:
    requests: {cpu: 20m, memory: 32Mi}
    limits: {cpu: "1", memory: 256Mi}

etcd:
  external:
    # Client URLs. If there are any, the chart runs no etcd.
    urls: []
    # A Secret in this namespace with an administrator's login.
    secret: ""
  image: quay.io/coreos/etcd:v3.5.34
  persistence: {enabled: true, size: 2Gi, storageClass: ""}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {cpu: "2", memory: 1Gi}
  # For the container that keeps clients out until authentication is on.
  gateResources:
    requests: {cpu: 10m, memory: 16Mi}
    limits: {cpu: "1", memory: 256Mi}

redis:
  external:
    # A redis:// or rediss:// URL, or Sentinels. With either, the chart runs no Redis.
    url: ""
    sentinel: {urls: [], name: mymaster}
    # A Secret in this namespace with an administrator's login, and the Sentinels' if they have one.
    secret: ""
    # Give that login to every sidecar, for a Redis that lacks ACL SETUSER.
    sharedLogin: false
  image: docker.io/library/redis:7.4
  # Past this Redis refuses writes and evicts nothing. Keep it near half of the memory limit.
  maxmemory: 512mb
  # Without a volume, a new Redis pod forgets which calls have run.
  persistence: {enabled: true, size: 4Gi, storageClass: ""}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {cpu: "2", memory: 1Gi}
  sentinelResources:
    requests: {cpu: 20m, memory: 32Mi}
    limits: {cpu: "1", memory: 256Mi}

# An entry for callers that have no sidecar: see docs/gateway.md.
gateway:
  enabled: false
  # A kubernetes.io/tls Secret in this namespace, for the name that callers dial.
  tlsSecret: ""
  # The gateway.jwt settings: issuer, audience, and jwksUrl or jwksFile.
  jwt: {}
  # A ConfigMap with the files that jwt.jwksFile or jwt.roots name.
  configMap: ""
  # Any other settings, as in {tracing: {endpoint: "http://collector.observing:4318"}}.
  settings: {}
  # Variables for the container, for a setting that names one.
  env: []
  service: {type: ClusterIP, port: 443, annotations: {}}
  # With autoscaling, the least number.
  replicas: 2
  # Needs the cluster's metrics server. The percentage is of the CPU request.
  autoscaling: {enabled: true, maxReplicas: 10, cpuPercent: 70}
  # Keep it above drain.timeout.
  terminationGracePeriodSeconds: 130
  resources:
    requests: {cpu: 250m, memory: 64Mi}
    limits: {cpu: "1", memory: 512Mi}

# Reached with kubectl port-forward.
console:
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {cpu: "1", memory: 512Mi}

# For all of the chart's objects and pods.
commonLabels: {}

# For the chart's own pods. control, etcd, redis, gateway and console each take these four too, in
# their place, and also podLabels, podAnnotations and topologySpreadConstraints.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

networkPolicy:
  enabled: true

# Needs the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}

# The SLOs and alerts of monitoring/rules.yaml. Needs the Prometheus Operator.
prometheusRule:
  enabled: false
  labels: {}

# monitoring/dashboard.json in a ConfigMap, with the label that Grafana's chart looks for.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# Two small agents, one of which calls the other, in a namespace of their own.
examples:
  enabled: false
  namespace: agent-reach-examples
  image: docker.io/library/busybox:1.37
