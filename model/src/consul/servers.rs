//! What Consul's servers can do, feature by feature. They say it themselves, in the meta of the service `consul`.

use std::collections::{BTreeMap, BTreeSet};

use super::version::Version;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    /// `Meta` in a config entry.
    EntryMeta,
    /// Intentions as config entries.
    IntentionEntries,
    /// The ACL rule `mesh`. Before it, only `operator` lets a token write the mesh-wide entries.
    MeshRule,
    /// A blocking query on the intentions that match one service.
    WatchedIntentionMatch,
    /// `Proxy.Mode` in a registration.
    ProxyMode,
    /// Signing a certificate request over gRPC.
    Signing,
    /// A `Destination` in `service-defaults`.
    Destinations,
    /// Serving consul-dataplane.
    Dataplane,
    /// A filter on the list of services.
    FilteredNames,
    /// Cluster peers.
    Peering,
    /// `Locality` in a registration.
    Locality,
    /// Keeping a cluster IP for a service that has no instance.
    ManualVirtualIps,
    /// An outbound listener for an Envoy with an IPv6 address.
    EnvoyOnIpv6,
}

impl Feature {
    /// The first release of Consul that has it.
    pub const fn since(self) -> Version {
        match self {
            Self::EntryMeta => Version::new(1, 8, 4),
            Self::WatchedIntentionMatch | Self::IntentionEntries => Version::new(1, 9, 0),
            Self::ProxyMode => Version::new(1, 10, 0),
            Self::MeshRule => Version::new(1, 11, 0),
            Self::Signing | Self::Destinations => Version::new(1, 13, 0),
            Self::Dataplane | Self::FilteredNames | Self::Peering => Version::new(1, 14, 0),
            Self::Locality | Self::ManualVirtualIps => Version::new(1, 16, 0),
            Self::EnvoyOnIpv6 => Version::new(1, 22, 0),
        }
    }
}

/// The default knows nothing of the servers, and takes them to have every feature.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Servers {
    pub datacenter: Option<String>,
    pub versions: BTreeSet<Version>,
    /// Servers list these two from 1.14 on.
    pub plaintext_grpc_ports: BTreeSet<u16>,
    pub tls_grpc_ports: BTreeSet<u16>,
    /// Whether ACLs are on, and refuse what no policy allows.
    pub deny_by_default: bool,
    /// What was refused in spite of the versions, as happens behind a client agent that is older than the servers.
    pub refused: BTreeSet<Feature>,
}

impl Servers {
    /// Takes in one instance of the service `consul`.
    pub fn add(&mut self, datacenter: &str, meta: &BTreeMap<String, String>) {
        let port = |key: &str| meta.get(key)?.parse::<u16>().ok();
        self.datacenter = Some(datacenter.into());
        if let Some(text) = meta.get("version")
            && let Some(version) = Version::parse(text)
        {
            self.versions.insert(version);
        }
        if let Some(port) = port("grpc_port") {
            self.plaintext_grpc_ports.insert(port);
        }
        if let Some(port) = port("grpc_tls_port") {
            self.tls_grpc_ports.insert(port);
        }
    }

    pub fn have(&self, feature: Feature) -> bool {
        // During an upgrade the oldest server decides, as it may lead. Signing is the exception: a sidecar's key must
        // not move to the servers while any of them could sign.
        let deciding = if feature == Feature::Signing { self.versions.last() } else { self.versions.first() };
        let is_new_enough = deciding.is_none_or(|version| *version >= feature.since());
        is_new_enough && !self.refused.contains(&feature)
    }

    /// Names the servers for a message, such as "Consul 1.16.1".
    pub fn describe(&self) -> String {
        if self.versions.is_empty() {
            return "this Consul".into();
        }
        let versions: Vec<String> = self.versions.iter().map(Version::to_string).collect();
        format!("Consul {}", versions.join(" and "))
    }
}
