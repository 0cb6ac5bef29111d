//! A port, a right or a version that does not suit this installation, and the value that mends it. The controller logs
//! these findings at its start, and connect-init stops its pod with them.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{
    config::{Config, LeafSource, SidecarKind},
    consul::{
        servers::{Feature, Servers},
        version::Version,
    },
    contract::keys,
    finding::{Code, Finding},
    text::quoting::{quoted, truncate},
};

/// The oldest release of each line that has the flags for a graceful shutdown. Later lines all have them.
const OLDEST_DATAPLANES: [Version; 3] = [Version::new(1, 0, 4), Version::new(1, 1, 3), Version::new(1, 2, 1)];
/// This leaves room for the fix in a termination message.
const MAX_CAUSE: usize = 400;

/// The sidecar that a pod gets, as far as it makes demands on Consul. connect-init reads this from its environment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Sidecar {
    Moorline { leaf_source: LeafSource },
    Dataplane { image: String, is_redirected: bool },
}

/// Something that a token must be allowed to do, in the words of Consul's ACL rules.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Right {
    pub resource: &'static str,
    /// The name of the node or the service. Empty for a resource that has no names.
    pub segment: String,
    pub access: &'static str,
}

/// How a program gets its token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TokenSource<'a> {
    None,
    Secret,
    Login { auth_method: &'a str },
}

/// What the sidecars have been told about Consul's gRPC.
#[derive(Clone, Copy, Debug)]
pub struct GrpcPort {
    pub port: u16,
    pub uses_tls: bool,
}

fn mismatch(message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding::new(Code::ConsulMismatch, message, fix)
}

impl LeafSource {
    /// Whether a sidecar makes its own key, and has it signed over gRPC.
    pub fn signs_over_grpc(self, servers: &Servers) -> bool {
        match self {
            Self::Grpc => true,
            Self::Http => false,
            Self::Auto => servers.have(Feature::Signing),
        }
    }
}

impl Sidecar {
    pub fn of_kind(kind: SidecarKind, config: &Config, is_redirected: bool) -> Self {
        match kind {
            SidecarKind::Moorline => Self::Moorline { leaf_source: config.consul.leaf_source },
            SidecarKind::Dataplane => {
                Self::Dataplane { image: config.connect_inject.image_consul_dataplane.clone(), is_redirected }
            }
        }
    }

    pub fn needs_grpc(&self, servers: &Servers) -> bool {
        match self {
            Self::Moorline { leaf_source } => leaf_source.signs_over_grpc(servers),
            Self::Dataplane { .. } => true,
        }
    }

    /// `pod_address` is the pod's first address, where there is a pod.
    pub fn check_versions(&self, servers: &Servers, pod_address: Option<IpAddr>) -> Result<(), Finding> {
        let require = |feature: Feature, what: &str, fix: String| {
            if servers.have(feature) {
                return Ok(());
            }
            let Version { major, minor, .. } = feature.since();
            let message = format!("{what} needs Consul {major}.{minor}, and the servers are {}", servers.describe());
            Err(mismatch(message, format!("upgrade Consul, or {fix}")))
        };
        match self {
            Self::Moorline { leaf_source: LeafSource::Grpc } => {
                require(Feature::Signing, "signing over gRPC", "set the chart value consul.leafSource=auto".into())
            }
            Self::Moorline { .. } => Ok(()),
            Self::Dataplane { image, is_redirected } => {
                let do_without = format!(
                    "do without Envoy, with the chart value connectInject.sidecar=moorline or the annotation:\n  \
                     {}: moorline",
                    keys::SIDECAR
                );
                require(Feature::Dataplane, "consul-dataplane", do_without.clone())?;
                if *is_redirected && pod_address.is_some_and(|address| address.is_ipv6()) {
                    require(Feature::EnvoyOnIpv6, "a redirected Envoy pod with an IPv6 address", do_without)?;
                }
                check_dataplane_image(image)
            }
        }
    }
}

/// The warning for a redirected Envoy pod whose second address is IPv6. The pod starts, as most apps then try IPv4.
pub fn envoy_refuses_ipv6(writes_its_own_rules: bool) -> String {
    let mut warning = format!(
        "Envoy listens in one family, so this pod's connections over IPv6 are refused; carry both families with \
         {}: moorline",
        keys::SIDECAR
    );
    // With the CNI plugin, such an exclusion would leave nothing with which to test the plugin's rules.
    if writes_its_own_rules {
        warning += &format!(", or let outgoing ones bypass the mesh with {}: \"::/0\"", keys::EXCLUDE_OUTBOUND_CIDRS);
    }
    warning
}

fn check_dataplane_image(image: &str) -> Result<(), Finding> {
    // An image under another name may number its releases in its own way.
    if !image.contains("consul-dataplane") {
        return Ok(());
    }
    let Some(version) = Version::of_image(image) else { return Ok(()) };
    for oldest in OLDEST_DATAPLANES {
        let is_same_line = (version.major, version.minor) == (oldest.major, oldest.minor);
        if is_same_line && version < oldest {
            let message = format!("consul-dataplane {version} lacks the flags for a graceful shutdown");
            let fix = format!("set the chart value connectInject.imageConsulDataplane to {oldest} or later");
            return Err(mismatch(message, fix));
        }
    }
    Ok(())
}

/// Nothing that signs certificates answers at `grpc`.
pub fn no_grpc(grpc: GrpcPort, servers: &Servers, cause: &str) -> Finding {
    let GrpcPort { port, uses_tls } = grpc;
    let manner = if uses_tls { "with TLS" } else { "without TLS" };
    let suitable = if uses_tls { &servers.tls_grpc_ports } else { &servers.plaintext_grpc_ports };
    let message = format!(
        "Consul's gRPC, where sidecars get their certificates, does not answer {manner} on port {port}\n{}",
        truncate(cause, MAX_CAUSE)
    );
    let fix = if suitable.contains(&port) {
        format!(
            "the servers do listen there, so let port {port} through every Service, load balancer and NetworkPolicy on \
             the way,\nand see that the chart value consul.address names servers, not client agents"
        )
    } else if let Some(listed) = suitable.first() {
        format!("the servers have it on port {listed}, so set the chart value consul.grpcPort={listed}")
    } else {
        let (setting, usual) = if uses_tls { ("ports.grpc_tls", 8503) } else { ("ports.grpc", 8502) };
        format!("give the servers the setting {setting} = {usual}, and set the chart value consul.grpcPort={usual}")
    };
    mismatch(message, fix)
}

pub fn connect_is_off() -> Finding {
    mismatch("Consul's service mesh is switched off", "give the servers the setting connect { enabled = true }")
}

pub fn acls_are_off() -> Finding {
    mismatch("there is no login to a Consul without ACLs", "set the chart value consul.acls.enabled=false")
}

pub fn no_auth_method(auth_method: &str) -> Finding {
    mismatch(
        format!("Consul has no auth method {}, so no pod can log in", quoted(auth_method)),
        "set the chart value consul.acls.authMethod to one that it has, or let consul.acls.bootstrapToken set it up",
    )
}

/// The controller has a token of its own, and the pods were not told to log in.
pub fn pods_have_no_token() -> Finding {
    mismatch(
        "Consul has ACLs that deny by default, and injected pods get no token",
        "set the chart value consul.acls.enabled=true",
    )
}

impl Right {
    fn to(access: &'static str, resource: &'static str, segment: &str) -> Self {
        Self { resource, segment: segment.into(), access }
    }

    /// `node` is any node of this cluster's in Consul.
    pub fn of_controller(node: &str, pods_log_in: bool) -> Vec<Self> {
        // Users' services can have any name, so a name of Moorline's own would prove too little.
        let mut rights = vec![Self::to("write", "node", node), Self::to("write", "service", "any")];
        if pods_log_in {
            rights.push(Self::to("write", "acl", ""));
        }
        rights
    }

    /// What the entries of custom resources need beyond that.
    pub fn for_custom_resources(servers: &Servers) -> [Self; 2] {
        let mesh_wide = if servers.have(Feature::MeshRule) { "mesh" } else { "operator" };
        [Self::to("write", "intention", "any"), Self::to("write", mesh_wide, "")]
    }

    /// What connect-init needs to find its pod's entries.
    pub fn to_read_node(node: &str) -> Self {
        Self::to("read", "node", node)
    }

    /// What a sidecar needs to get its certificate.
    pub fn to_be_service(name: &str) -> Self {
        Self::to("write", "service", name)
    }

    /// What storing a cluster IP in the table of virtual IPs needs.
    pub fn to_write_the_mesh() -> Self {
        Self::to("write", "mesh", "")
    }

    fn rule(&self) -> String {
        if self.segment.is_empty() {
            format!("{} = \"{}\"", self.resource, self.access)
        } else if self.resource == "intention" {
            format!("service_prefix \"\" {{ policy = \"write\" intentions = \"{}\" }}", self.access)
        } else {
            format!("{}_prefix \"\" {{ policy = \"{}\" }}", self.resource, self.access)
        }
    }
}

fn no_token() -> Finding {
    mismatch(
        "Consul has ACLs that deny by default, and Moorline has no token",
        "set the chart values consul.acls.enabled=true and consul.acls.bootstrapToken.secretName",
    )
}

pub fn controller_lacks(rights: &[Right], source: TokenSource<'_>) -> Finding {
    let rules: String = rights.iter().map(|right| format!("\n  {}", right.rule())).collect();
    let fix = match source {
        TokenSource::None => return no_token(),
        TokenSource::Secret => "add them to the policy of the token in the chart value consul.acls.token".into(),
        TokenSource::Login { auth_method } => controller_login_fix(auth_method),
    };
    mismatch(format!("the controller's Consul token lacks these rules:{rules}"), fix)
}

fn controller_login_fix(auth_method: &str) -> String {
    format!(
        "set the chart value consul.acls.bootstrapToken.secretName, which sets up the auth method {},\n\
         or give the controller a token of its own with consul.acls.token.secretName",
        quoted(auth_method)
    )
}

/// Consul does not know the controller's token, or does not let it log in.
pub fn controller_is_refused(source: TokenSource<'_>, cause: &str) -> Finding {
    let fix = match source {
        TokenSource::None => return no_token(),
        TokenSource::Secret => "put a token that exists into the Secret of the chart value consul.acls.token".into(),
        TokenSource::Login { auth_method } => controller_login_fix(auth_method),
    };
    mismatch(format!("Consul does not let the controller in\n{}", truncate(cause, MAX_CAUSE)), fix)
}

pub fn pod_lacks(right: &Right, source: TokenSource<'_>) -> Finding {
    let TokenSource::Login { auth_method } = source else { return no_token() };
    let message =
        format!("this pod's Consul token may not {} the {} {}", right.access, right.resource, quoted(&right.segment));
    let fix = format!(
        "the auth method {} must bind each ServiceAccount to the service of its name;\n\
         set the chart value consul.acls.authMethod to one that does, or let consul.acls.bootstrapToken set one up",
        quoted(auth_method)
    );
    mismatch(message, fix)
}

/// How Consul's refusals name the right `mesh = "write"`.
pub const MESH_WRITE: &str = "mesh:write";

/// How the controller comes by `mesh = "write"`.
pub const GRANT_MESH_WRITE: &str = "set the chart value consul.acls.meshWrite=true, or add mesh = \"write\" to the \
    policy of the token in consul.acls.token";

/// Consul has rejected an entry of this pod's, in these words.
pub fn registration_rejected(answer: &str) -> Finding {
    let message = format!("Consul refuses to register this pod\n{}", truncate(answer, MAX_CAUSE));
    let fix = if answer.contains(MESH_WRITE) {
        format!(
            "raw Envoy settings in {} need a right that every pod's author would then share;\n\
             remove them, or {GRANT_MESH_WRITE}",
            keys::PROXY_CONFIG
        )
    } else if answer.contains("Permission denied") {
        "give the controller's token write on every node and service; its log names the chart value to set".into()
    } else {
        "correct the annotation that Consul's answer is about".into()
    };
    Finding::new(Code::NotRegistered, message, fix)
}
