//! What the address index says of one address.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

use crate::{
    consul::catalog::{Instance, meta, tagged},
    contract::{injected_pod::PUBLIC_PORT, keys},
    identity::Identity,
    kubernetes::{Pod, Service},
    registration::port_map::{DialPort, Listener, OtherPorts},
    text::json::is_default,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Listing {
    /// Calls to this address pass through without mTLS.
    #[serde(rename = "plain")]
    OutsideMesh,
    /// In the mesh, but with no name yet.
    Closed,
    Pod {
        names: Vec<(String, Listener)>,
        others: OtherPorts,
    },
    Service(Box<ServiceListing>),
    /// Consul's virtual IP of this service.
    Virtual(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceListing {
    /// `namespace/name`
    pub path: String,
    /// The Consul names of the pods that it selects.
    pub names: BTreeSet<String>,
    pub main: Option<Main>,
    #[serde(skip_serializing_if = "is_default")]
    pub includes_unready: bool,
}

/// Where a Service stands for a whole Consul service, with its traffic rules and its instances elsewhere.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Main {
    pub name: String,
    pub ports: BTreeSet<u16>,
}

/// A proxy that consul-k8s has registered.
#[derive(Clone, Debug, PartialEq)]
pub struct ConsulK8sProxy {
    pub namespace: String,
    pub pod: String,
    pub service: String,
    address: IpAddr,
    name: String,
    listener: Listener,
    cluster_ip: Option<SocketAddr>,
}

impl ConsulK8sProxy {
    pub fn read(proxy: &Instance) -> Option<Self> {
        let is_theirs = proxy.is_proxy() && proxy.meta(meta::CLUSTER).is_none();
        Some(Self {
            namespace: proxy.meta(meta::NAMESPACE).filter(|_| is_theirs)?.into(),
            pod: proxy.meta(meta::POD_NAME).unwrap_or_default().into(),
            service: proxy.meta(meta::SERVICE).unwrap_or_default().into(),
            address: proxy.address.parse().ok()?,
            name: proxy.proxy.destination_service_name.clone(),
            listener: Listener::of(proxy),
            cluster_ip: proxy.tagged_address(tagged::CLUSTER_IP),
        })
    }

    /// The cluster IP with which it is tagged, and the name that it gives that address.
    pub fn tag(&self) -> Option<(IpAddr, &str)> {
        Some((self.cluster_ip?.ip(), &self.name))
    }

    /// Another cluster on the same Consul can have the same names, so an address must agree too.
    fn is_of(&self, pod: &Pod) -> bool {
        self.pod == pod.metadata.name && pod.addresses().any(|address| address == self.address)
    }
}

/// A pod, with the proxies that consul-k8s has registered in its namespace under its name.
#[derive(Clone, Copy)]
pub struct ListedPod<'a> {
    pub pod: &'a Pod,
    pub their_proxies: &'a [ConsulK8sProxy],
    /// Whether just one Service with a cluster IP counts for it.
    pub has_one_service: bool,
}

impl ListedPod<'_> {
    fn proxies(&self) -> impl Iterator<Item = &ConsulK8sProxy> {
        self.their_proxies.iter().filter(|their_proxy| their_proxy.is_of(self.pod))
    }

    fn is_meshed(&self) -> bool {
        self.pod.is_injected_by_us()
            || self.pod.metadata.annotation(keys::STATUS).is_some_and(|status| !status.is_empty())
            || self.proxies().next().is_some()
    }

    fn identity(&self) -> Option<Identity> {
        Identity::recorded(self.pod).filter(|_| self.pod.is_injected_by_us())
    }

    fn is_serving(&self) -> bool {
        self.pod.holds("ContainersReady")
            && self.pod.others_gates_are_open()
            && self.pod.metadata.deletion_timestamp.is_none()
    }
}

impl Listing {
    pub fn of_pod(listed_pod: ListedPod<'_>) -> Self {
        let names: Vec<(String, Listener)> = match listed_pod.identity() {
            Some(Identity(roles)) => (PUBLIC_PORT..)
                .zip(roles)
                .map(|(public, role)| (role.name.to_string(), Listener { public, registered: role.port }))
                .collect(),
            None => listed_pod.proxies().map(|proxy| (proxy.name.clone(), proxy.listener)).collect(),
        };
        match (names.is_empty(), listed_pod.is_meshed()) {
            (false, _) => Self::Pod { names, others: OtherPorts::of(listed_pod.pod) },
            (true, true) => Self::Closed,
            (true, false) => Self::OutsideMesh,
        }
    }

    /// `selected` are its pods, and `their_proxies` the proxies that consul-k8s has registered for its name.
    pub fn of_service(service: &Service, selected: &[ListedPod<'_>], their_proxies: &[ConsulK8sProxy]) -> Self {
        let mut listing = ServiceListing {
            path: service.metadata.path(),
            includes_unready: service.spec.publish_not_ready_addresses,
            ..ServiceListing::default()
        };
        let mut mains: Vec<(String, u16)> = Vec::new();
        for listed_pod in selected {
            for role in listed_pod.identity().into_iter().flat_map(|identity| identity.0) {
                let own = role.service.as_deref().unwrap_or(&role.name);
                let is_own = (own == service.name() || role.service.is_none() && listed_pod.has_one_service)
                    && !service.is_ignored();
                let ports = service.ports_toward(listed_pod.pod, role.port).filter(|_| is_own);
                mains.extend(ports.map(|port| (role.name.to_string(), port)));
                listing.names.insert(role.name.to_string());
            }
        }
        let mut has_their_proxies_elsewhere = false;
        for their_proxy in their_proxies {
            let tagged = their_proxy.cluster_ip.filter(|tagged| service.cluster_ips().any(|own| own == tagged.ip()));
            let pod = selected.iter().map(|listed_pod| listed_pod.pod).find(|pod| their_proxy.is_of(pod));
            let ports = pod.into_iter().flat_map(|pod| service.ports_toward(pod, their_proxy.listener.registered));
            mains.extend(ports.chain(tagged.map(|tagged| tagged.port())).map(|port| (their_proxy.name.clone(), port)));
            has_their_proxies_elsewhere |= tagged.is_some() && pod.is_none();
        }
        let only_name =
            mains.first().map(|(name, _)| name).filter(|first| mains.iter().all(|(name, _)| name == *first));
        listing.main =
            only_name.map(|name| Main { name: name.clone(), ports: mains.iter().map(|(_, port)| *port).collect() });

        // While a rollout brings a Service into the mesh, its old pods serve until a new one does.
        let serves = |is_meshed| selected.iter().any(|one| one.is_meshed() == is_meshed && one.is_serving());
        let is_meshed = selected.iter().any(ListedPod::is_meshed) && (serves(true) || !serves(false));
        if is_meshed || has_their_proxies_elsewhere { Self::Service(listing.into()) } else { Self::OutsideMesh }
    }

    /// For a pod's listing: the name that answers on `port`, and how to get there.
    pub fn pod_dial_port(&self, port: u16) -> Option<(&str, DialPort)> {
        let Self::Pod { names, others } = self else { return None };
        let claims = |listener: &Listener| [listener.registered, listener.public].contains(&port);
        let (name, listener) = names.iter().find(|(_, listener)| claims(listener)).or(names.first())?;
        Some((name, others.dial_port(*listener, port)?))
    }
}
