//! Every annotation, label and condition by name, and what Moorline does with each.

/// Declares a constant for each key under one prefix.
macro_rules! keys {
    ($prefix:literal: $($name:ident = $key:literal),+ $(,)?) => {
        $(pub const $name: &str = concat!($prefix, $key);)+
    };
}

pub const CONSUL_PREFIX: &str = "consul.hashicorp.com/";
pub const KATALOG_PREFIX: &str = "katalog-sync.wish.com/";
pub const OWN_PREFIX: &str = "moorline.dev/";

keys! { "consul.hashicorp.com/":
    INJECT = "connect-inject",
    SERVICE = "connect-service",
    PORT = "connect-service-port",
    DEFAULT_PORT = "connect-service-default-port",
    UPSTREAMS = "connect-service-upstreams",
    KUBERNETES_SERVICE = "kubernetes-service",
    TAGS = "service-tags",
    META_PREFIX = "service-meta-",
    SERVICE_IGNORE = "service-ignore",
    SYNC = "service-sync",
    SYNC_NAME = "service-name",
    SYNC_PORT = "service-port",
    SYNC_WEIGHT = "service-weight",
    CPU_REQUEST = "sidecar-proxy-cpu-request",
    CPU_LIMIT = "sidecar-proxy-cpu-limit",
    MEMORY_REQUEST = "sidecar-proxy-memory-request",
    MEMORY_LIMIT = "sidecar-proxy-memory-limit",
    TRANSPARENT_PROXY = "transparent-proxy",
    EXCLUDE_INBOUND_PORTS = "transparent-proxy-exclude-inbound-ports",
    EXCLUDE_OUTBOUND_PORTS = "transparent-proxy-exclude-outbound-ports",
    EXCLUDE_OUTBOUND_CIDRS = "transparent-proxy-exclude-outbound-cidrs",
    EXCLUDE_UIDS = "transparent-proxy-exclude-uids",
    OVERWRITE_PROBES = "transparent-proxy-overwrite-probes",
    CONSUL_DNS = "consul-dns",
    REDIRECT_STATUS = "transparent-proxy-status",
    REDIRECT_CONFIG = "redirect-traffic-config",
    DUAL_STACK = "dual-stack",
    METRICS = "enable-metrics",
    METRICS_MERGING = "enable-metrics-merging",
    SCRAPE_PORT = "prometheus-scrape-port",
    SCRAPE_PATH = "prometheus-scrape-path",
    APP_METRICS_PORT = "service-metrics-port",
    APP_METRICS_PATH = "service-metrics-path",
    LIFECYCLE = "enable-sidecar-proxy-lifecycle",
    SHUTDOWN_GRACE = "sidecar-proxy-lifecycle-shutdown-grace-period-seconds",
    GRACEFUL_PORT = "sidecar-proxy-lifecycle-graceful-port",
    SHUTDOWN_PATH = "sidecar-proxy-lifecycle-graceful-shutdown-path",
    STARTUP_PATH = "sidecar-proxy-lifecycle-graceful-startup-path",
    NATIVE_SIDECAR = "enable-consul-dataplane-as-sidecar",
    MOUNT_VOLUME = "connect-inject-mount-volume",
    USER_VOLUMES = "consul-sidecar-user-volume",
    USER_MOUNTS = "consul-sidecar-user-volume-mount",
    DRAIN_LISTENERS = "enable-sidecar-proxy-lifecycle-shutdown-drain-listeners",
    STARTUP_GRACE = "sidecar-proxy-lifecycle-startup-grace-period-seconds",
    CONCURRENCY = "consul-envoy-proxy-concurrency",
    ENVOY_ARGS = "envoy-extra-args",
    PROXY_CONFIG = "proxy-config-map",
    PROXY_HEALTH_CHECK = "use-proxy-health-check",
    MERGE_PORT = "merged-metrics-port",
    SCRAPE_CA_FILE = "prometheus-ca-file",
    SCRAPE_CA_PATH = "prometheus-ca-path",
    SCRAPE_CERT = "prometheus-cert-file",
    SCRAPE_KEY = "prometheus-key-file",
    PROBE_DELAY = "sidecar-initial-probe-check-delay-seconds",
    PROBE_PERIOD = "sidecar-probe-period-seconds",
    PROBE_FAILURES = "sidecar-probe-failure-threshold",
    PROBE_TIMEOUT = "sidecar-probe-check-timeout-seconds",
    STARTUP_FAILURE = "sidecar-proxy-startup-failure-seconds",
    LIVENESS_FAILURE = "sidecar-proxy-liveness-failure-seconds",
    STATUS = "connect-inject-status",
    MANAGED_BY = "connect-inject-managed-by",
    K8S_VERSION = "connect-k8s-version",
}

keys! { "moorline.dev/":
    IDENTITY = "identity",
    READINESS_GATE = "readiness-gate",
    SHUTDOWN_DELAY = "shutdown-delay-seconds",
    MUTUAL_TLS = "mutual-tls",
    MESH_DESTINATIONS_ONLY = "mesh-destinations-only",
    BEFORE_MESH = "before-mesh",
    CALLER_ADDRESS = "caller-address",
    PROTOCOL = "protocol",
    INTENTIONS = "intentions",
    ACCEPT = "accept",
    ADD_TO_ENTRY = "add-to-entry",
    PREFER_OWN_ZONE = "prefer-own-zone",
    OPEN_PORTS = "open-ports",
    DEPENDS_ON = "depends-on",
    DEPENDS_TIMEOUT = "depends-on-timeout-seconds",
    DEPENDS_ACTION = "depends-on-timeout-action",
    SIDECAR = "sidecar",
    EXPOSED_PATHS = "exposed-paths",
    CNI_RULES = "cni-rules",
    CLUSTER = "cluster",
    DISCOVERY = "discovery",
    REGISTERED = "registered",
}

/// The annotations by which most setups of Prometheus find a pod's metrics.
pub mod prometheus {
    keys! { "prometheus.io/":
        SCRAPE = "scrape",
        PORT = "port",
        PATH = "path",
        SCHEME = "scheme",
    }
}

pub mod katalog {
    keys! { "katalog-sync.wish.com/":
        NAMES = "service-names",
        PORT = "service-port",
        TAGS = "service-tags",
        META = "service-meta",
        HEALTH = "service-health",
        SIDECAR = "sidecar",
        EXCLUDE = "container-exclude",
        INTERVAL = "sync-interval",
        TTL = "service-check-ttl",
        GATE = "synced",
    }

    /// Each may also be set for one name, as `KEY-NAME`.
    pub const PER_NAME: [&str; 4] = [PORT, TAGS, META, HEALTH];
    pub const OTHERS: [&str; 5] = [NAMES, SIDECAR, EXCLUDE, INTERVAL, TTL];
}

/// The keys that Moorline reads only on a Service.
pub const ON_SERVICES: &[&str] = &[SERVICE_IGNORE, SYNC, SYNC_NAME, SYNC_PORT, SYNC_WEIGHT];

/// The keys that a pod inherits from its Namespace.
pub const ON_NAMESPACES: &[&str] = &[
    SIDECAR,
    TRANSPARENT_PROXY,
    CONSUL_DNS,
    MUTUAL_TLS,
    MESH_DESTINATIONS_ONLY,
    CALLER_ADDRESS,
    PROTOCOL,
    INTENTIONS,
    PREFER_OWN_ZONE,
    IDENTITY,
    READINESS_GATE,
    SHUTDOWN_DELAY,
];

/// The keys that Moorline reads on a pod, or writes there.
pub const ON_PODS: &[&str] = &[
    INJECT,
    SERVICE,
    PORT,
    DEFAULT_PORT,
    UPSTREAMS,
    KUBERNETES_SERVICE,
    TAGS,
    CPU_REQUEST,
    CPU_LIMIT,
    MEMORY_REQUEST,
    MEMORY_LIMIT,
    TRANSPARENT_PROXY,
    EXCLUDE_INBOUND_PORTS,
    EXCLUDE_OUTBOUND_PORTS,
    EXCLUDE_OUTBOUND_CIDRS,
    EXCLUDE_UIDS,
    OVERWRITE_PROBES,
    CONSUL_DNS,
    MUTUAL_TLS,
    MESH_DESTINATIONS_ONLY,
    BEFORE_MESH,
    CALLER_ADDRESS,
    PROTOCOL,
    INTENTIONS,
    PREFER_OWN_ZONE,
    OPEN_PORTS,
    REDIRECT_STATUS,
    REDIRECT_CONFIG,
    DUAL_STACK,
    METRICS,
    METRICS_MERGING,
    SCRAPE_PORT,
    SCRAPE_PATH,
    APP_METRICS_PORT,
    APP_METRICS_PATH,
    SHUTDOWN_DELAY,
    STATUS,
    MANAGED_BY,
    K8S_VERSION,
    IDENTITY,
    READINESS_GATE,
    DEPENDS_ON,
    DEPENDS_TIMEOUT,
    DEPENDS_ACTION,
    LIFECYCLE,
    SHUTDOWN_GRACE,
    GRACEFUL_PORT,
    SHUTDOWN_PATH,
    STARTUP_PATH,
    NATIVE_SIDECAR,
    MOUNT_VOLUME,
    USER_VOLUMES,
    USER_MOUNTS,
    SIDECAR,
    EXPOSED_PATHS,
    CNI_RULES,
    CLUSTER,
    DISCOVERY,
];

/// The keys that Moorline reads only on a pod with consul-dataplane.
pub const FOR_DATAPLANE: &[&str] = &[
    DRAIN_LISTENERS,
    STARTUP_GRACE,
    CONCURRENCY,
    ENVOY_ARGS,
    PROXY_CONFIG,
    PROXY_HEALTH_CHECK,
    MERGE_PORT,
    SCRAPE_CA_FILE,
    SCRAPE_CA_PATH,
    SCRAPE_CERT,
    SCRAPE_KEY,
    PROBE_DELAY,
    PROBE_PERIOD,
    PROBE_FAILURES,
    PROBE_TIMEOUT,
    STARTUP_FAILURE,
    LIVENESS_FAILURE,
];

/// consul-k8s's keys that Moorline does not act on, without their prefix.
pub const UNSUPPORTED: &[&str] = &[
    "consul-namespace",
    "gateway-consul-service-name",
    "gateway-kind",
    "gateway-namespace",
    "gateway-wan-address-source",
    "gateway-wan-address-static",
    "gateway-wan-port",
    "mesh-gateway-container-port",
    "mesh-inject",
    "telemetry-collector",
];

pub fn is_read_on_pods(key: &str) -> bool {
    ON_PODS.contains(&key)
        || FOR_DATAPLANE.contains(&key)
        || key.starts_with(META_PREFIX)
        || katalog::OTHERS.contains(&key)
        || katalog::PER_NAME.iter().any(|general| is_general_or_for_one_name(key, general))
}

fn is_general_or_for_one_name(key: &str, general: &str) -> bool {
    key.strip_prefix(general).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}

pub fn is_unsupported(key: &str) -> bool {
    key.strip_prefix(CONSUL_PREFIX).is_some_and(|name| UNSUPPORTED.contains(&name))
}

/// Whether `key` is under one of the prefixes that Moorline reads.
pub fn has_our_prefix(key: &str) -> bool {
    [CONSUL_PREFIX, OWN_PREFIX, KATALOG_PREFIX].iter().any(|prefix| key.starts_with(prefix))
}

/// With this annotation a pod or its namespace asks for Linkerd's sidecar.
pub const LINKERD_INJECT: &str = "linkerd.io/inject";
/// OpenShift gives each namespace the user ids that its pods may run as.
pub const OPENSHIFT_UID_RANGE: &str = "openshift.io/sa.scc.uid-range";
/// With this annotation a pod asks Multus for further networks.
pub const MULTUS_NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";

/// Whether an annotation of a cached object can matter to any rule, so that caches may drop the others.
pub fn is_worth_caching(kind: &str, key: &str) -> bool {
    let is_another_tools_that_we_read = match kind {
        "Namespace" => key == LINKERD_INJECT || key == OPENSHIFT_UID_RANGE,
        "Service" => [prometheus::SCRAPE, prometheus::PORT, prometheus::PATH].contains(&key),
        _ => false,
    };
    is_another_tools_that_we_read || has_our_prefix(key)
}
