//! What the webhook, connect-init and the sidecar hand to each other inside a pod. Pods outlive the release that
//! injected them, so these names are a stored format.

pub const INIT_CONTAINER: &str = "consul-connect-inject-init";
pub const SIDECAR_CONTAINER: &str = "moorline-sidecar";
/// A multi-port pod has one of these for each service, with the service's name after this one.
pub const DATAPLANE_CONTAINER: &str = "consul-dataplane";
pub const WAIT_CONTAINER: &str = "moorline-wait";
/// A pod has this one only where a CNI plugin writes its rules.
pub const REDIRECT_CHECK_CONTAINER: &str = "moorline-check-redirect";
pub const INJECTED: &str = "injected";
/// consul-k8s's controller takes a pod with no version, or an earlier one, for one that an agent on its node serves,
/// and sends its own token to that node.
pub const CONSUL_K8S_VERSION: &str = "v1.0.0";
/// These two are consul-k8s's ids, which its CNI plugin and users' policies know. On OpenShift a pod has others.
pub const SIDECAR_UID: i64 = 5995;
pub const INIT_UID: i64 = 5996;
/// This user is not exempt from redirection, so the wait reaches the mesh as the app will.
pub const WAIT_UID: i64 = 5997;

pub const DATA_VOLUME: &str = "consul-connect-inject-data";
pub const DATA_DIRECTORY: &str = "/consul/connect-inject";
pub const TOKEN_VOLUME: &str = "moorline-token";
pub const CLIENT_CERT_VOLUME: &str = "moorline-client-cert";
pub const RESERVED_NAMES: [&str; 8] = [
    INIT_CONTAINER,
    DATAPLANE_CONTAINER,
    WAIT_CONTAINER,
    REDIRECT_CHECK_CONTAINER,
    SIDECAR_CONTAINER,
    DATA_VOLUME,
    TOKEN_VOLUME,
    CLIENT_CERT_VOLUME,
];

pub const CA_FILE: &str = "consul-ca.pem";
pub const PROXY_ID_FILE: &str = "proxyid";
/// The pod's proxy registrations, so that a restarted sidecar needs no catalog entry.
pub const PROXIES_FILE: &str = "proxies.json";
/// The cluster's ranges as the sidecar last had them, so that one that restarts without a stream can still call outside.
pub const RANGES_FILE: &str = "ranges.json";

/// The port of the discovery stream, on Moorline's Service and on its pods.
pub const DISCOVERY_PORT: u16 = 8444;

/// The public listener of a pod's first service. Each further service takes the next port. All of these ports are
/// consul-k8s's, so that users' NetworkPolicies keep working.
pub const PUBLIC_PORT: u16 = 20000;
/// These three are on loopback only.
pub const OUTBOUND_PORT: u16 = 15001;
pub const DNS_PORT: u16 = 8600;
/// consul-k8s gives the port of its sidecar's metrics this name, and users' PodMonitors select it.
pub const METRICS_PORT_NAME: &str = "prometheus";
pub const LIFECYCLE_PORT: u16 = 20600;
pub const STARTUP_PATH: &str = "/graceful_startup";
pub const SHUTDOWN_PATH: &str = "/graceful_shutdown";
/// On the lifecycle port, the sidecar answers this path with the word below, or with why it has no discovery stream.
pub const STREAM_PATH: &str = "/moorline/stream";
pub const STREAM_IS_UP: &str = "up";
/// How long connect-init waits, and for how long once it has found a conflict.
pub const WAIT_SECONDS: u32 = 120;
pub const CONFLICT_GRACE_SECONDS: u32 = 10;
/// The app has ended when a native sidecar is told to stop, so only its last bytes are under way.
pub const DRAIN_SECONDS: u16 = 5;

/// Each further Envoy of a multi-port pod takes the port after each of these.
pub const ENVOY_ADMIN_PORT: u16 = 19000;
pub const ENVOY_READY_PORT: u16 = 21000;

/// Environment variables.
pub mod env {
    pub const POD_NAME: &str = "POD_NAME";
    pub const POD_NAMESPACE: &str = "POD_NAMESPACE";
    pub const POD_UID: &str = "POD_UID";
    pub const POD_IP: &str = "POD_IP";
    pub const POD_IPS: &str = "POD_IPS";
    pub const HOST_IP: &str = "HOST_IP";
    pub const NODE_NAME: &str = "NODE_NAME";
    pub const SERVICE_ACCOUNT: &str = "SERVICE_ACCOUNT";
    pub const CLUSTER: &str = "MOORLINE_CLUSTER";
    pub const DISCOVERY: &str = "MOORLINE_DISCOVERY";
    pub const DATA_DIRECTORY: &str = "MOORLINE_DATA_DIR";
    pub const TERMINATION_LOG: &str = "MOORLINE_TERMINATION_LOG";
    pub const TIMEOUT: &str = "MOORLINE_TIMEOUT_SECONDS";
    pub const CONFLICT_GRACE: &str = "MOORLINE_CONFLICT_GRACE_SECONDS";
    pub const LIFECYCLE_PORT: &str = "MOORLINE_LIFECYCLE_PORT";
    pub const STARTUP_PATH: &str = "MOORLINE_STARTUP_PATH";
    pub const SHUTDOWN_PATH: &str = "MOORLINE_SHUTDOWN_PATH";
    pub const DRAIN: &str = "MOORLINE_DRAIN_SECONDS";
    pub const BIND_ADDRESS: &str = "MOORLINE_BIND_ADDRESS";
    pub const LEAF_SOURCE: &str = "MOORLINE_LEAF_SOURCE";
    pub const PROTOCOL: &str = "MOORLINE_PROTOCOL";
    pub const PREFER_OWN_ZONE: &str = "MOORLINE_PREFER_OWN_ZONE";
    pub const SIDECAR: &str = "MOORLINE_SIDECAR";
    pub const METRICS: &str = "MOORLINE_METRICS";
    pub const REDIRECT: &str = "MOORLINE_REDIRECT";
    pub const REDIRECT_STATUS: &str = "MOORLINE_REDIRECT_STATUS";
    pub const PROBES: &str = "MOORLINE_PROBES";
    pub const HOOKS: &str = "MOORLINE_HOOKS";
    pub const DEPENDENCIES: &str = "MOORLINE_DEPENDENCIES";
    pub const BEHIND_SIDECAR: &str = "MOORLINE_BEHIND_SIDECAR";
    pub const LOG_LEVEL: &str = "MOORLINE_LOG_LEVEL";
    pub const LOG_JSON: &str = "MOORLINE_LOG_JSON";

    pub const CONSUL_ADDRESS: &str = "CONSUL_HTTP_ADDR";
    pub const CONSUL_GRPC_PORT: &str = "CONSUL_GRPC_PORT";
    pub const CONSUL_CA_PEM: &str = "CONSUL_CACERT_PEM";
    pub const CONSUL_SERVER_NAME: &str = "CONSUL_TLS_SERVER_NAME";
    pub const CONSUL_CLIENT_CERT: &str = "CONSUL_CLIENT_CERT";
    pub const CONSUL_CLIENT_KEY: &str = "CONSUL_CLIENT_KEY";
    pub const CONSUL_AUTH_METHOD: &str = "CONSUL_LOGIN_AUTH_METHOD";
    pub const CONSUL_BEARER_FILE: &str = "CONSUL_LOGIN_BEARER_TOKEN_FILE";
}
