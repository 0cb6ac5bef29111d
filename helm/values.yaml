# A key that is not listed here is refused, so none is ignored in silence.

# One image holds the controller, connect-init and the sidecar. Injected pods pull it too.
image:
  repository: moorline
  tag: dev
  pullPolicy: IfNotPresent
# For Moorline's own pods. Injected pods use their own.
imagePullSecrets: []

# Tells this cluster's entries from another's on the same Consul: a-z, 0-9 and "-".
# Empty takes it from the UID of the namespace kube-system. Do not change it once pods are registered.
clusterId: ""
# trace, debug, info, warn or error. Both settings apply to injected containers too.
logLevel: info
logJson: false

consul:
  # The HTTP API of Consul's servers, as pods reach it. Several URLs, with commas between them, fail over.
  address: http://consul-server.consul.svc:8500
  # For a first try: one Consul server of the chart's own, in place of the address. It keeps nothing, and lets anyone in.
  throwaway:
    enabled: false
    image: hashicorp/consul:1.22
  # Pods in this namespace with the label app=consul are never injected.
  namespace: consul
  # Its DNS domain.
  domain: consul
  # On the same hosts, with TLS when the address has it. consul-k8s's servers have 8502; your own with TLS have 8503.
  grpcPort: 8502
  # grpc: a sidecar makes its own key and has it signed. http: the server makes the key.
  # auto: grpc, except with servers older than 1.13, which cannot sign.
  leafSource: auto
  tls:
    # The CA of Consul's HTTPS: as PEM, or from a Secret in the release's namespace.
    caPem: ""
    caCert:
      secretName: ""
      secretKey: tls.crt
    # The name in the servers' certificate, if not the host of the address. Often server.dc1.consul.
    serverName: ""
    # For servers with verify_incoming: a kubernetes.io/tls Secret of this name, in the release's namespace and in
    # each namespace with injected pods.
    clientCert:
      secretName: ""
  acls:
    # Pods and the controller log in with their ServiceAccounts.
    enabled: false
    # Each cluster on one Consul needs a name of its own.
    authMethod: moorline
    # A Secret with a token that has acl = "write". With it, a Job creates the policy, the auth method and the
    # binding rules at each install and upgrade. Only that Job reads it.
    bootstrapToken:
      secretName: ""
      secretKey: token
    # Create the account with which Consul checks logins. An auth method of consul-k8s has its own.
    reviewer: true
    # This cluster's API server, as Consul's servers reach it.
    kubernetesHost: https://kubernetes.default.svc
    # A Secret with a token for the controller, in place of a login.
    token:
      secretName: ""
      secretKey: token
    # Let service-name on a Service, and katalog-sync's service-names on a pod, register any name that is not tied to
    # other namespaces. Otherwise they need a tie to their own, or a ServiceAccount of that name.
    allowAnyName: false
    # Give the controller mesh = "write". It then stores cluster IPs in Consul, so that Envoys fail over from a Service
    # without pods. On Consul 2 it also lets every pod's author give Envoy raw settings through proxy-config-map.
    meshWrite: false
  # Ties Consul names to the namespaces that may hold them, such as {payments: [billing]}.
  serviceNamespaces: {}

connectInject:
  enabled: true
  # Inject pods that have no connect-inject annotation.
  default: false
  # strict never guesses among several Services; auto does.
  identity: strict
  # moorline, which is Moorline's own sidecar, or dataplane, which is Envoy.
  sidecar: moorline
  # Its version must suit your Consul servers'. The oldest that work are 1.0.4, 1.1.3 and 1.2.1.
  imageConsulDataplane: hashicorp/consul-dataplane:2.0.3
  envoyExtraArgs: null
  # consul-dataplane's start-up probe.
  dataplaneAsSidecarInitContainer:
    initialProbeCheckDelaySeconds: 1
    probeCheckPeriodSeconds: 1
    probeCheckFailureThreshold: 10
    probeCheckTimeoutSeconds: 5
  # Keep a pod unready until Consul lists it as passing.
  readinessGate: true
  # These lists and the selector also bound plain pods and dependencies, even with the mesh off.
  k8sAllowNamespaces: ["*"]
  k8sDenyNamespaces: []
  # Applied by the API server, before the lists above. YAML, or a string of it.
  namespaceSelector:
    matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: NotIn
        values: [local-path-storage, openebs, gmp-system, gke-managed-cim]
  # With Ignore, a pod that is created while the webhook is away starts without the mesh.
  failurePolicy: Fail
  # Warn at kubectl apply of a workload or a Service that creates a conflict. Never refuses.
  warnOnApply: true

  # A serving container with no preStop hook runs on for this long, while its callers learn that it is going.
  shutdownDelaySeconds: 3
  # A copy of the cluster's addresses in Consul's catalog, for sidecars that have no discovery stream.
  # auto keeps one that exists, true writes one, and false removes it.
  addressBook: auto
  # With false, a pod with moorline.dev/mutual-tls: permissive is refused.
  allowPermissiveMutualTLS: true
  # Obey moorline.dev/intentions: audit, with which a pod lets in the calls that only default deny would refuse.
  # Setting it back to false reaches running pods.
  allowAudit: false
  # The sidecars' metrics, and the apps' own merged into them.
  metrics:
    defaultEnabled: false
    defaultEnableMerging: false
    defaultMergedMetricsPort: 20100
    defaultPrometheusScrapePort: 20200
    defaultPrometheusScrapePath: /metrics
  transparentProxy:
    # Send a pod's TCP through its sidecar, both ways. connect-init then runs as root with NET_ADMIN.
    defaultEnabled: true
    # Have the sidecar answer the kubelet's probes, which would otherwise be refused.
    defaultOverwriteProbes: true
    # Refuse connections to anything outside the mesh.
    meshDestinationsOnly: false
    # Networks that hold only pods, where nodes have no podCIDR. docs/transparent-proxy.md says what that changes.
    clusterRanges: []
    # Networks that hold no pod and no Service, such as a VPC's databases. Calls to them are never looked up.
    outsideRanges: []
  cni:
    # Leave the redirect rules to a CNI plugin. Injected pods then need no privilege, and pass Pod Security restricted.
    enabled: false
    # moorline installs Moorline's own plugin, with a privileged DaemonSet. consul-k8s uses theirs, which you install.
    provider: consul-k8s
    # Have theirs write rules for IPv6 too, which it can from consul-k8s 1.9 on. Without them no pod with IPv6 starts.
    dualStack: false
    # The rest is for Moorline's. These are the nodes' folders of CNI plugins and of network configurations.
    cniBinDir: /opt/cni/bin
    cniNetDir: /etc/cni/net.d
    # Have Multus call the plugin, as on OpenShift, and leave the nodes' configurations alone.
    multus: false
    # For the DaemonSet, where the release's own namespace does not allow privileged pods.
    namespace: null
    # Empty stands for requests of 10m and 32Mi, and a limit of 256Mi.
    resources: {}

  # Whatever is left out of the two resources below is: requests 10m and 16Mi, limits 1 and 128Mi.
  # For consul-dataplane: requests 50m and 100Mi, limits 2 and 512Mi. A limit of 0 is none.
  initContainer:
    # How long connect-init waits for Consul, a Service or its registration, in each of its runs.
    timeoutSeconds: 120
    # How long it watches for a fix after it has printed a conflict.
    conflictGraceSeconds: 10
    resources: {}
  sidecarProxy:
    resources: {}
    # The defaults of the annotations with like names; docs/annotations.md says which sidecar reads which.
    concurrency: 2
    defaultStartupFailureSeconds: 0
    defaultLivenessFailureSeconds: 0
    lifecycle:
      defaultEnabled: true
      defaultEnableShutdownDrainListeners: true
      # This starts when the app has ended, and Envoy always waits all of it.
      defaultShutdownGracePeriodSeconds: 5
      defaultStartupGracePeriodSeconds: 0
      defaultGracefulPort: 20600
      defaultGracefulShutdownPath: /graceful_shutdown
      defaultGracefulStartupPath: /graceful_startup

  # Moorline's own pods.
  replicas: 2
  disruptionBudget:
    enabled: true
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}
  priorityClassName: ""
  # Each YAML, or a string of it.
  annotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

webhook:
  # The API server must reach this port of Moorline's pods. A private GKE cluster allows only 443 and 10250.
  port: 8443
  # For /healthz, /readyz and /metrics.
  statusPort: 8080
  # For a control plane that cannot reach pods, as on EKS with an overlay network. Both ports above, and 8444, must
  # then be free on the nodes, and each replica needs a node of its own.
  hostNetwork: false
  # Where its serving certificate comes from. With neither, the replicas keep a CA of their own.
  tls:
    # A Secret with tls.crt and tls.key for the chart's Service, as NAME.NAMESPACE.svc. Its ca.crt, if it has one,
    # becomes the caBundle.
    secretName: ""
    certManager:
      # Such as {kind: ClusterIssuer, name: internal}. It must fill ca.crt.
      issuerRef: {}

# Have helm uninstall remove all that this cluster wrote to Consul. Under ACLs that takes one of the two tokens above.
purgeOnUninstall: false

customResources:
  # Install and serve consul-k8s's resources for config entries, such as ServiceIntentions. The controller waits while
  # consul-k8s's own runs. Under ACLs its token then also needs to write intentions and the mesh.
  enabled: false
  # With consul.serviceNamespaces, only these namespaces may have the mesh-wide kinds, and the intentions toward "*".
  # Empty stands for the release's namespace and consul.namespace.
  operatorNamespaces: []
  # In a secondary datacenter, the name of the primary one, which has the entries.
  primaryDatacenter: ""

plainPods:
  # Register pods by katalog-sync's annotations.
  enabled: true

syncCatalog:
  enabled: false
  # Kubernetes Services into Consul.
  toConsul: true
  # Sync Services that have no service-sync annotation.
  default: true
  k8sAllowNamespaces: ["*"]
  k8sDenyNamespaces: [kube-system, kube-public]
  # One namespace, in place of the allow list.
  k8sSourceNamespace: null
  # The name in Consul is PREFIX, the Service's name, and -NAMESPACE.
  consulPrefix: null
  addK8SNamespaceSuffix: true
  # The tag of every entry, and the stem of their node's name.
  k8sTag: k8s
  consulNodeName: k8s-sync
  syncClusterIPServices: true
  # List a LoadBalancer's pods in place of its own address.
  syncLoadBalancerEndpoints: false
  # A NodePort Service's address: ExternalOnly, InternalOnly or ExternalFirst.
  nodePortSyncType: ExternalFirst
  # Consul's own services, as ExternalName Services in the release's namespace, with this prefix.
  toK8S: true
  k8sPrefix: null

dns:
  # Under transparent proxy, have the sidecar answer the names of services in consul.domain.
  enableRedirection: true

# serviceMonitor and prometheusRule need the Prometheus Operator's custom resources.
metrics:
  serviceMonitor:
    enabled: false
    labels: {}
  prometheusRule:
    enabled: false
    labels: {}
  # A ConfigMap with dashboard.json. It has the label grafana_dashboard, by which Grafana's chart finds dashboards.
  grafanaDashboard:
    enabled: false
    labels: {}
