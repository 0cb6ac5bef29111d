//! The chart's values, as far as the rules read them. A test holds these defaults to `values.yaml`.

pub mod cluster_dns;

use std::collections::BTreeMap;

use cluster_dns::ClusterDns;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    contract::injected_pod,
    kubernetes::selector::Selector,
    text::{json::drop_nulls, quantity::Quantity},
};

/// Where storage drivers and cloud providers run pods that a cluster needs before it can run ours.
const PROVIDER_NAMESPACES: [&str; 4] = ["local-path-storage", "openebs", "gmp-system", "gke-managed-cim"];

/// Declares structs whose fields each stand beside their default, as in `values.yaml`.
macro_rules! values {
    ($($(#[$doc:meta])* $name:ident { $($(#[$key:meta])* $field:ident: $kind:ty = $default:expr,)+ })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Deserialize, PartialEq)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name { $($(#[$key])* pub $field: $kind,)+ }

        impl Default for $name {
            fn default() -> Self { Self { $($field: $default,)+ } }
        }
    )+};
}

values! {
    Config {
        cluster_id: String = String::new(),
        log_level: String = "info".into(),
        log_json: bool = false,
        image: Image = Image::default(),
        consul: Consul = Consul::default(),
        connect_inject: ConnectInject = ConnectInject::default(),
        dns: Dns = Dns::default(),
        webhook: Webhook = Webhook::default(),
        sync_catalog: SyncCatalog = SyncCatalog::default(),
        plain_pods: PlainPods = PlainPods::default(),
        custom_resources: CustomResources = CustomResources::default(),
    }
    Image {
        repository: String = "moorline".into(),
        tag: String = "dev".into(),
        pull_policy: String = "IfNotPresent".into(),
    }
    Consul {
        address: String = "http://consul-server.consul.svc:8500".into(),
        namespace: String = "consul".into(),
        domain: String = "consul".into(),
        grpc_port: u16 = 8502,
        leaf_source: LeafSource = LeafSource::Auto,
        tls: Tls = Tls::default(),
        acls: Acls = Acls::default(),
        service_namespaces: BTreeMap<String, Vec<String>> = BTreeMap::new(),
    }
    Tls {
        ca_pem: String = String::new(),
        ca_cert: CaCert = CaCert::default(),
        server_name: String = String::new(),
        client_cert: ClientCert = ClientCert::default(),
    }
    CaCert {
        namespace: String = String::new(),
        secret_name: String = String::new(),
        secret_key: String = "tls.crt".into(),
    }
    ClientCert {
        secret_name: String = String::new(),
    }
    Acls {
        enabled: bool = false,
        auth_method: String = "moorline".into(),
        allow_any_name: bool = false,
        mesh_write: bool = false,
    }
    ConnectInject {
        enabled: bool = true,
        default: bool = false,
        identity: IdentityMode = IdentityMode::Strict,
        sidecar: SidecarKind = SidecarKind::Moorline,
        image_consul_dataplane: String = "hashicorp/consul-dataplane:2.0.3".into(),
        envoy_extra_args: String = String::new(),
        dataplane_as_sidecar_init_container: StartupProbe = StartupProbe::default(),
        readiness_gate: bool = true,
        warn_on_apply: bool = true,
        shutdown_delay_seconds: u16 = 3,
        address_book: AddressBook = AddressBook::Auto,
        #[serde(rename = "allowPermissiveMutualTLS")]
        allow_permissive_mutual_tls: bool = true,
        allow_audit: bool = false,
        metrics: Metrics = Metrics::default(),
        transparent_proxy: TransparentProxy = TransparentProxy::default(),
        cni: Cni = Cni::default(),
        k8s_allow_namespaces: Vec<String> = vec!["*".into()],
        k8s_deny_namespaces: Vec<String> = Vec::new(),
        namespace_selector: Selector = Selector::namespaces_except(&PROVIDER_NAMESPACES),
        init_container: InitContainer = InitContainer::default(),
        sidecar_proxy: SidecarProxy = SidecarProxy::default(),
    }
    TransparentProxy {
        default_enabled: bool = true,
        default_overwrite_probes: bool = true,
        mesh_destinations_only: bool = false,
        cluster_ranges: Vec<IpNet> = Vec::new(),
        outside_ranges: Vec<IpNet> = Vec::new(),
    }
    PlainPods {
        enabled: bool = true,
    }
    CustomResources {
        enabled: bool = false,
        operator_namespaces: Vec<String> = Vec::new(),
        primary_datacenter: String = String::new(),
    }
    SyncCatalog {
        enabled: bool = false,
        default: bool = true,
        to_consul: bool = true,
        #[serde(rename = "toK8S")]
        to_kubernetes: bool = true,
        k8s_allow_namespaces: Vec<String> = vec!["*".into()],
        k8s_deny_namespaces: Vec<String> = vec!["kube-system".into(), "kube-public".into()],
        k8s_source_namespace: String = String::new(),
        #[serde(rename = "addK8SNamespaceSuffix")]
        add_namespace_suffix: bool = true,
        node_port_sync_type: NodeAddress = NodeAddress::ExternalFirst,
        consul_prefix: String = String::new(),
        k8s_prefix: String = String::new(),
        k8s_tag: String = "k8s".into(),
        consul_node_name: String = "k8s-sync".into(),
        #[serde(rename = "syncClusterIPServices")]
        sync_cluster_ip_services: bool = true,
        sync_load_balancer_endpoints: bool = false,
    }
    Cni {
        enabled: bool = false,
        provider: CniProvider = CniProvider::ConsulK8s,
        dual_stack: bool = false,
        multus: bool = false,
    }
    Dns {
        enable_redirection: bool = true,
        /// Not a value of the chart: the webhook takes it from its own pod.
        #[serde(skip)]
        of_cluster: Option<ClusterDns> = None,
    }
    Metrics {
        default_enabled: bool = false,
        default_enable_merging: bool = false,
        default_merged_metrics_port: u16 = 20100,
        default_prometheus_scrape_port: u16 = 20200,
        default_prometheus_scrape_path: String = "/metrics".into(),
    }
    InitContainer {
        timeout_seconds: u32 = injected_pod::WAIT_SECONDS,
        conflict_grace_seconds: u32 = injected_pod::CONFLICT_GRACE_SECONDS,
        resources: Resources = Resources::default(),
    }
    SidecarProxy {
        resources: Resources = Resources::default(),
        concurrency: u16 = 2,
        default_startup_failure_seconds: u16 = 0,
        default_liveness_failure_seconds: u16 = 0,
        lifecycle: Lifecycle = Lifecycle::default(),
    }
    Lifecycle {
        default_enabled: bool = true,
        default_enable_shutdown_drain_listeners: bool = true,
        default_shutdown_grace_period_seconds: u16 = injected_pod::DRAIN_SECONDS,
        default_startup_grace_period_seconds: u16 = 0,
        default_graceful_port: u16 = injected_pod::LIFECYCLE_PORT,
        default_graceful_shutdown_path: String = injected_pod::SHUTDOWN_PATH.into(),
        default_graceful_startup_path: String = injected_pod::STARTUP_PATH.into(),
    }
    StartupProbe {
        initial_probe_check_delay_seconds: u16 = 1,
        probe_check_period_seconds: u16 = 1,
        probe_check_failure_threshold: u16 = 10,
        probe_check_timeout_seconds: u16 = 5,
    }
    Webhook {
        tls: WebhookTls = WebhookTls::default(),
    }
    WebhookTls {
        secret_name: String = String::new(),
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum IdentityMode {
    #[default]
    Strict,
    Auto,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum SidecarKind {
    Moorline,
    Dataplane,
}

/// Whose CNI plugin writes the redirect rules.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub enum CniProvider {
    #[serde(rename = "consul-k8s")]
    ConsulK8s,
    #[serde(rename = "moorline")]
    Moorline,
}

impl Cni {
    pub fn is_consul_k8s(&self) -> bool {
        self.enabled && self.provider == CniProvider::ConsulK8s
    }

    pub fn is_moorline(&self) -> bool {
        self.enabled && self.provider == CniProvider::Moorline
    }

    pub fn uses_multus(&self) -> bool {
        self.is_moorline() && self.multus
    }
}

/// Whether the leader keeps the address index in Consul's catalog.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(try_from = "Value")]
pub enum AddressBook {
    Auto,
    On,
    Off,
}

impl TryFrom<Value> for AddressBook {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        if value == "auto" {
            Ok(Self::Auto)
        } else if value == true || value == "true" {
            Ok(Self::On)
        } else if value == false || value == "false" {
            Ok(Self::Off)
        } else {
            Err("expected auto, true or false")
        }
    }
}

impl AddressBook {
    /// `has_readers` says whether a redirected pod runs whose sidecar knows of no discovery stream.
    pub fn is_kept(self, exists: bool, has_readers: bool) -> bool {
        match self {
            Self::Auto => exists || has_readers,
            Self::On => true,
            Self::Off => false,
        }
    }
}

/// Which of its addresses a node gives to a NodePort Service.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub enum NodeAddress {
    ExternalOnly,
    InternalOnly,
    ExternalFirst,
}

impl SyncCatalog {
    pub fn exports(&self) -> bool {
        self.enabled && self.to_consul
    }

    pub fn imports(&self) -> bool {
        self.enabled && self.to_kubernetes
    }
}

impl Consul {
    pub fn uses_tls(&self) -> bool {
        self.address.contains("https://")
    }

    /// Where a replica gets the discovery stream's certificate. Newer servers hand a key that they have made to any token
    /// that asks for its name, so under ACLs a replica makes its own wherever the servers can sign one.
    pub fn leaf_source_of_replicas(&self) -> LeafSource {
        if self.acls.enabled && self.leaf_source == LeafSource::Http { LeafSource::Auto } else { self.leaf_source }
    }

    /// The namespaces that alone may hold `name`, if it is tied to some.
    pub fn owners_of(&self, name: &str) -> Option<&[String]> {
        let (_, owners) = self.service_namespaces.iter().find(|(tied, _)| tied.eq_ignore_ascii_case(name))?;
        Some(owners)
    }
}

/// Where a sidecar gets its certificate.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum LeafSource {
    #[default]
    Auto,
    Grpc,
    Http,
}

/// The amounts that the values ask for. `Size` fills in those that they leave out.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Resources {
    pub requests: Amounts,
    pub limits: Amounts,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Amounts {
    pub cpu: Option<Quantity>,
    pub memory: Option<Quantity>,
}

impl Config {
    /// Fills in the default that depends on where the chart is installed.
    pub fn installed_in(&mut self, release_namespace: &str) {
        let operators = &mut self.custom_resources.operator_namespaces;
        if operators.is_empty() {
            *operators = vec![release_namespace.into(), self.consul.namespace.clone()];
            operators.dedup();
        }
    }

    /// Reads a values file. As in Helm, a null is a value left out.
    pub fn from_values(mut values: Value) -> Result<Self, String> {
        drop_nulls(&mut values);
        if values.is_null() {
            return Ok(Self::default());
        }
        resolve_dashes(&mut values);
        serde_path_to_error::deserialize(values).map_err(|error| error.to_string())
    }
}

/// consul-k8s's chart writes "-" for a switch that follows another value.
fn resolve_dashes(values: &mut Value) {
    let redirects = values["connectInject"]["transparentProxy"]["defaultEnabled"] != false;
    // The metrics follow `global.metrics.enabled`, which is off unless set, and which our chart refuses.
    for (switch, followed) in [("/dns/enableRedirection", redirects), ("/connectInject/metrics/defaultEnabled", false)]
    {
        if let Some(value) = values.pointer_mut(switch)
            && *value == "-"
        {
            *value = followed.into();
        }
    }
}

impl Image {
    pub fn reference(&self) -> String {
        format!("{}:{}", self.repository, self.tag)
    }
}
