//! What the address index says of one address.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

use crate::{
    consul::{
        catalog::{Instance, meta, tagged},
        peering::ImportedService,
    },
    contract::{injected_pod::PUBLIC_PORT, keys},
    identity::{Identity, PodService},
    kubernetes::{Pod, Service},
    registration::port_map::{DialPort, OtherPorts, ProxyPorts},
    text::json::is_default,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Listing {
    /// Calls to this address pass through without mTLS.
    #[serde(rename = "plain")]
    OutsideMesh,
    /// The pod is in the mesh but has no name yet, so calls to it are refused.
    Closed,
    Pod {
        /// Each of the pod's Consul services, with its proxy. The pairs are stored as JSON arrays.
        names: Vec<(String, ProxyPorts)>,
        others: OtherPorts,
    },
    Service(Box<ServiceListing>),
    /// Consul's virtual IP of this service.
    Virtual(String),
    /// Consul's virtual IP of a cluster peer's service. This is never in the address book, where older sidecars would
    /// fail to read its whole page.
    Imported(Box<ImportedService>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceListing {
    /// The Service, as `namespace/name`.
    pub path: String,
    /// The Consul names of the pods that it selects.
    pub names: BTreeSet<String>,
    pub main: Option<WholeService>,
    #[serde(skip_serializing_if = "is_default")]
    pub includes_unready: bool,
    /// The Service's `sessionAffinity`.
    #[serde(skip_serializing_if = "is_default")]
    pub affinity_seconds: Option<u32>,
    /// Whether the endpoints of its EndpointSlices can be asked for, which is never so in the address book.
    #[serde(skip_serializing_if = "is_default")]
    pub has_slices: bool,
    /// Whether those endpoints differ with the caller's node.
    #[serde(skip_serializing_if = "is_default")]
    pub depends_on_node: bool,
}

impl ServiceListing {
    /// The listing of a Service none of whose pods has a name in Consul.
    pub fn without_names(service: &Service) -> Self {
        Self {
            path: service.metadata.path(),
            includes_unready: service.spec.publish_not_ready_addresses,
            affinity_seconds: service.affinity_seconds(),
            ..Self::default()
        }
    }
}

/// Where a Service stands for a whole Consul service, with its traffic rules and its instances elsewhere.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WholeService {
    pub name: String,
    pub ports: BTreeSet<u16>,
}

impl WholeService {
    /// What a Service without pods stands for, so that its calls can still fail over or be redirected.
    ///
    /// `last` is what it stood for while it had pods. Where that is not known, its name is the one that Consul's table
    /// of virtual IPs gives its cluster IP, or else its own, if `has_traffic_rules` under that name.
    pub fn without_pods(
        service: &Service,
        last: Option<&Self>,
        name_in_table: Option<&str>,
        has_traffic_rules: bool,
    ) -> Option<Self> {
        if service.is_ignored() {
            return None;
        }
        if let Some(last) = last {
            return Some(last.clone());
        }
        let name = match name_in_table {
            Some(name) => name,
            None if has_traffic_rules => service.name(),
            None => return None,
        };
        // No pod says which port is the registered one. A pod's first port is that by default.
        let first_port = service.tcp_ports().next()?;
        Some(Self { name: name.into(), ports: [first_port.port].into() })
    }
}

/// The cluster IP among an instance's tagged addresses, and the Consul name that Envoys take it to stand for.
#[derive(Clone, Copy, PartialEq)]
pub struct TaggedClusterIp<'a> {
    pub address: IpAddr,
    pub name: &'a str,
}

/// A proxy that consul-k8s has registered.
#[derive(Clone, Debug, PartialEq)]
pub struct ConsulK8sProxy {
    pub namespace: String,
    pub pod: String,
    pub service: String,
    address: IpAddr,
    name: String,
    proxy_ports: ProxyPorts,
    cluster_ip: Option<SocketAddr>,
}

impl ConsulK8sProxy {
    /// `None` for any entry but a proxy of consul-k8s's.
    pub fn read(proxy: &Instance) -> Option<Self> {
        let is_moorlines = proxy.meta(meta::CLUSTER).is_some();
        if !proxy.is_proxy() || is_moorlines {
            return None;
        }
        Some(Self {
            namespace: proxy.meta(meta::NAMESPACE)?.into(),
            pod: proxy.meta(meta::POD_NAME).unwrap_or_default().into(),
            service: proxy.meta(meta::SERVICE).unwrap_or_default().into(),
            address: proxy.address.parse().ok()?,
            name: proxy.proxy.destination_service_name.clone(),
            proxy_ports: ProxyPorts::of(proxy),
            cluster_ip: proxy.tagged_address(tagged::CLUSTER_IP),
        })
    }

    pub fn tagged_cluster_ip(&self) -> Option<TaggedClusterIp<'_>> {
        Some(TaggedClusterIp { address: self.cluster_ip?.ip(), name: &self.name })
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
        if self.pod.is_injected_by_us() { Identity::recorded(self.pod) } else { None }
    }

    /// Whether `service` is the Kubernetes Service that this Consul service of the pod's belongs to.
    fn is_listed_under(&self, own: &PodService, service: &Service) -> bool {
        let is_its_service = match &own.service {
            Some(bound) => bound == service.name(),
            None => *own.name == *service.name() || self.has_one_service,
        };
        is_its_service && !service.is_ignored()
    }

    fn is_serving(&self) -> bool {
        self.pod.has_true_condition("ContainersReady")
            && self.pod.others_gates_are_open()
            && self.pod.metadata.deletion_timestamp.is_none()
    }
}

impl Listing {
    pub fn of_pod(listed: ListedPod<'_>) -> Self {
        let mut names = Vec::new();
        if let Some(Identity { services }) = listed.identity() {
            for (own, public) in services.into_iter().zip(PUBLIC_PORT..) {
                names.push((own.name.to_string(), ProxyPorts { public, registered: own.port }));
            }
        } else {
            for proxy in listed.proxies() {
                names.push((proxy.name.clone(), proxy.proxy_ports));
            }
        }

        if !names.is_empty() {
            Self::Pod { names, others: OtherPorts::of(listed.pod) }
        } else if listed.is_meshed() {
            Self::Closed
        } else {
            Self::OutsideMesh
        }
    }

    /// `selected` are the Service's pods, and `their_proxies` those that consul-k8s has registered for its name.
    pub fn of_service(service: &Service, selected: &[ListedPod<'_>], their_proxies: &[ConsulK8sProxy]) -> Self {
        let mut names = BTreeSet::new();
        let mut registered_ports = RegisteredPorts::default();
        for listed in selected {
            let Some(Identity { services: pod_services }) = listed.identity() else { continue };
            for own in pod_services {
                names.insert(own.name.to_string());
                if listed.is_listed_under(&own, service) {
                    registered_ports.add(&own.name, service.ports_toward(listed.pod, own.port));
                }
            }
        }

        let mut has_their_pods_elsewhere = false;
        for proxy in their_proxies {
            let pod = selected.iter().map(|listed| listed.pod).find(|pod| proxy.is_of(pod));
            if let Some(pod) = pod {
                registered_ports.add(&proxy.name, service.ports_toward(pod, proxy.proxy_ports.registered));
            }
            if let Some(tagged) = proxy.cluster_ip
                && service.cluster_ips().any(|own| own == tagged.ip())
            {
                registered_ports.add(&proxy.name, [tagged.port()]);
                has_their_pods_elsewhere |= pod.is_none();
            }
        }

        if !is_served_by_the_mesh(selected) && !has_their_pods_elsewhere {
            return Self::OutsideMesh;
        }
        let main = registered_ports.of_the_only_name();
        Self::Service(Box::new(ServiceListing { names, main, ..ServiceListing::without_names(service) }))
    }

    /// Whether this listing, from a stream, says more than the address book can. The book knows a Service only by the
    /// pods that it selects, and a virtual IP only by its instances.
    pub fn says_more_than(&self, in_the_book: Option<&Self>) -> bool {
        match (self, in_the_book) {
            (Self::Service(service), Some(Self::OutsideMesh)) => service.has_slices && service.names.is_empty(),
            (Self::Virtual(_) | Self::Imported(_), None) => true,
            _ => false,
        }
    }

    pub fn is_meshed_pod(&self) -> bool {
        matches!(self, Self::Pod { .. } | Self::Closed)
    }

    /// For a pod's listing: the name that answers on `port`, and how to get there.
    pub fn pod_dial_port(&self, port: u16) -> Option<(&str, DialPort)> {
        let Self::Pod { names, others } = self else { return None };
        let claims = |proxy_ports: &ProxyPorts| [proxy_ports.registered, proxy_ports.public].contains(&port);
        let (name, proxy_ports) = names.iter().find(|(_, proxy_ports)| claims(proxy_ports)).or(names.first())?;
        Some((name, others.dial_port(*proxy_ports, port)?))
    }
}

/// For each Consul service, the ports of one Kubernetes Service that lead to its registered port.
#[derive(Default)]
struct RegisteredPorts(BTreeMap<String, BTreeSet<u16>>);

impl RegisteredPorts {
    fn add(&mut self, name: &str, ports: impl IntoIterator<Item = u16>) {
        for port in ports {
            self.0.entry(name.into()).or_default().insert(port);
        }
    }

    fn of_the_only_name(mut self) -> Option<WholeService> {
        if self.0.len() != 1 {
            return None;
        }
        let (name, ports) = self.0.pop_first()?;
        Some(WholeService { name, ports })
    }
}

/// While a rollout brings a Service into the mesh, its old pods serve it until a meshed one does.
fn is_served_by_the_mesh(selected: &[ListedPod<'_>]) -> bool {
    let has_meshed_pod = selected.iter().any(ListedPod::is_meshed);
    let meshed_pod_serves = selected.iter().any(|listed| listed.is_meshed() && listed.is_serving());
    let other_pod_serves = selected.iter().any(|listed| !listed.is_meshed() && listed.is_serving());
    has_meshed_pod && (meshed_pod_serves || !other_pod_serves)
}
