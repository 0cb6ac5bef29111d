//! The listener to which the pod's rules send the app's own connections.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use moorline_consul::Client;
use moorline_model::{
    address_index::{Listing, ServiceListing},
    contract::injected_pod::OUTBOUND_PORT,
    registration::port_map::DialPort,
    routing::chain::Target,
};
use tokio::{
    net::TcpStream,
    time::{Instant, timeout},
};

use super::{AnyInstance, Candidate, Choice, Link, Outbound};
use crate::{
    discovery::{Endpoint, Host, Instances, address_index::AddressIndex, watches::LOOKUP},
    net::connections::{self, Connections},
    outbound,
    tasks::BackgroundTasks,
};

/// The app sees its connection as made, so its own timeout for that no longer applies.
const PASS_THROUGH_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Transparent {
    pub address_index: AddressIndex,
    pub outbound: Arc<Outbound>,
    pub consul: Client,
    pub mesh_destinations_only: bool,
}

/// A port of a Kubernetes Service.
struct ServicePort<'a> {
    listing: &'a ServiceListing,
    port: u16,
    /// The Consul service that this port stands for as a whole.
    whole: Option<&'a str>,
}

impl Choice for ServicePort<'_> {
    fn dial_port(&self, target: &Target, endpoint: &Endpoint) -> Option<DialPort> {
        match (self.whole, &endpoint.port_map) {
            // The Service's selector decides among this cluster's pods, unless a traffic rule has chosen others.
            (Some(name), Some(port_map)) if target.is_whole(name) => {
                port_map.dial_port(endpoint.listener, &self.listing.path, self.port)
            }
            (Some(_), _) => AnyInstance.dial_port(target, endpoint),
            (None, port_map) => port_map.as_ref()?.dial_port(endpoint.listener, &self.listing.path, self.port),
        }
    }

    fn includes_unready(&self) -> bool {
        self.listing.includes_unready
    }
}

impl Transparent {
    pub fn start(self, connections: &Arc<Connections>, tasks: &mut BackgroundTasks) -> anyhow::Result<()> {
        let this = Arc::new(self);
        for listener in connections::on_loopback(OUTBOUND_PORT, connections::listen)? {
            let this = this.clone();
            tasks.spawn(outbound::serve(listener, String::new(), connections.clone(), move |app| {
                this.clone().carry(app)
            }));
        }
        Ok(())
    }

    async fn carry(self: Arc<Self>, app: TcpStream) {
        // One that was dialled to this very listener would come back for ever.
        let Some(destination) = connections::original_destination(&app).filter(|to| app.local_addr().ok() != Some(*to))
        else {
            return crate::net::relay::reset(&app);
        };
        let (upstream, link) = match Box::pin(self.address_index.look_up(destination.ip())).await {
            Ok(listing) => Box::pin(self.dial(&listing, destination)).await,
            Err(error) => (String::new(), Err(error)),
        };
        outbound::carry(app, &upstream, link.with_context(|| destination.to_string())).await;
    }

    /// Also gives the name of the service.
    async fn dial(&self, listing: &Listing, destination: SocketAddr) -> (String, anyhow::Result<Link>) {
        match listing {
            Listing::OutsideMesh => (String::new(), self.pass_through(destination).await),
            Listing::Virtual(name) => (name.clone(), self.dial_virtual(name, destination.ip()).await),
            Listing::Service(listing) => self.dial_service(listing, destination.port()).await,
            Listing::Pod { .. } | Listing::Closed => match listing.pod_dial_port(destination.port()) {
                Some((service, dial_port)) => {
                    let candidate =
                        Candidate { service, datacenter: "", host: &Host::Address(destination.ip()), dial_port };
                    (service.into(), self.outbound.dial_any(&[candidate]).await)
                }
                None => (String::new(), Err(anyhow!("this pod's proxy carries only its registered port"))),
            },
        }
    }

    /// Consul hands a freed address to another service, which the address index may not know yet.
    async fn dial_virtual(&self, name: &str, address: IpAddr) -> anyhow::Result<Link> {
        let has_it = |all: &Arc<Instances>| all.endpoints.iter().any(|one| one.virtual_ip == Some(address));
        let instances =
            self.outbound.discovery.instances(&Target::whole(name)).until(Instant::now() + LOOKUP, has_it).await;
        ensure!(instances.as_ref().is_some_and(has_it), "it is no longer this service's virtual IP");
        self.outbound.by_rules(name, "", &AnyInstance).await
    }

    async fn dial_service(&self, listing: &ServiceListing, port: u16) -> (String, anyhow::Result<Link>) {
        let whole = listing.main.as_ref().filter(|main| main.ports.contains(&port)).map(|main| main.name.as_str());
        let choice = ServicePort { listing, port, whole };
        if let Some(name) = whole {
            return (name.into(), self.outbound.by_rules(name, "", &choice).await);
        }
        let targets: Vec<Target> = listing.names.iter().map(|name| Target::whole(name)).collect();
        let (deadline, mut sets) = (Instant::now() + LOOKUP, Vec::new());
        for target in &targets {
            // A new Service is in the address index a moment before its pods' entries name it.
            let knows_it = |all: &Arc<Instances>| {
                all.endpoints
                    .iter()
                    .any(|one| one.port_map.as_ref().is_some_and(|port_map| port_map.names(&listing.path)))
            };
            let instances = self.outbound.discovery.instances(target).until(deadline, knows_it).await;
            sets.extend(instances.map(|instances| (target, instances)));
        }
        let link = self.outbound.among(&sets, &choice).await.with_context(|| format!("Service {}", listing.path));
        (listing.names.first().cloned().unwrap_or_default(), link)
    }

    async fn pass_through(&self, destination: SocketAddr) -> anyhow::Result<Link> {
        ensure!(
            !self.mesh_destinations_only || self.is_infrastructure(destination).await,
            "it is outside the mesh, and this pod may call only mesh destinations"
        );
        let stream = timeout(PASS_THROUGH_TIMEOUT, TcpStream::connect(destination)).await??;
        stream.set_nodelay(true)?;
        // The app's own keep-alives end at this proxy.
        connections::keep_alive(&stream);
        Ok(Link::Plaintext(stream))
    }

    /// DNS over TCP, and Consul, which the wait for dependencies reads.
    async fn is_infrastructure(&self, destination: SocketAddr) -> bool {
        if destination.port() == 53 && moorline_process::env::name_server() == Some(destination.ip()) {
            return true;
        }
        for server in self.consul.hosts().filter(|(_, port)| *port == destination.port()).collect::<Vec<_>>() {
            if tokio::net::lookup_host(server).await.is_ok_and(|mut found| found.any(|one| one == destination)) {
                return true;
            }
        }
        false
    }
}
