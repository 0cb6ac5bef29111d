//! Answers `[TAG.]NAME.service[.DATACENTER].consul` and `NAME.virtual.consul` from the catalog, and passes every other
//! query on to the pod's name server.

mod name_server;

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::Context;
use moorline_model::{
    consul::catalog::Status,
    contract::{injected_pod::DNS_PORT, service_name::ServiceName},
    routing::chain::Target,
};
use moorline_stream::answer::{Host, Record};
use name_server::NameServer;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, ResourceRecord, TYPE, rdata::RData};
use tokio::{net::UdpSocket, sync::Semaphore, time::Instant};

use crate::{
    discovery::{Discovery, Keep, watched::LOOKUP},
    net::connections,
    tasks::BackgroundTasks,
};

/// Each forwarded query holds a socket and a buffer. Past this many, a query is dropped, and its client asks again.
const MAX_QUERIES: usize = 512;
/// This is the largest size that resolvers commonly offer through EDNS.
const MAX_DATAGRAM: usize = 4096;
/// This many fit the 512 bytes of an answer without EDNS.
const MAX_RECORDS: usize = 8;

struct Question {
    service: String,
    tag: String,
    datacenter: String,
    is_virtual: bool,
}

impl Question {
    fn parse(name: &str, domain: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let labels: Vec<&str> = name.strip_suffix(domain)?.strip_suffix('.')?.split('.').collect();
        let (tag, service, kind, datacenter) = match labels[..] {
            [service, kind @ ("service" | "virtual")] => ("", service, kind, ""),
            [service, "service", datacenter] => ("", service, "service", datacenter),
            [tag, service, "service"] => (tag, service, "service", ""),
            [tag, service, "service", datacenter] => (tag, service, "service", datacenter),
            _ => return None,
        };
        let service = ServiceName::parse(service).ok()?.to_string();
        Some(Self { service, tag: tag.into(), datacenter: datacenter.into(), is_virtual: kind == "virtual" })
    }

    /// Gives `None` if they are not known in time.
    async fn addresses(&self, discovery: &Discovery) -> Option<BTreeSet<IpAddr>> {
        let deadline = Instant::now() + LOOKUP;
        if !self.is_virtual {
            let records = discovery.records(&self.service, &self.datacenter).known_by(deadline).await?;
            return Some(records.iter().filter_map(|record| self.address_of(record)).collect());
        }
        // A service without an instance has its virtual IP only in its chain, and old servers leave it out there.
        let rules = discovery.traffic_rules(&self.service, "", Keep::WhileUsed).known_by(deadline).await?;
        let instances = discovery.instances(&Target::whole(&self.service)).known_by(deadline).await?;
        let of_instances: BTreeSet<IpAddr> =
            instances.listed.endpoints.iter().filter_map(|one| one.virtual_ip).collect();
        if of_instances.is_empty() { Some(rules.virtual_ips.iter().copied().collect()) } else { Some(of_instances) }
    }

    fn address_of(&self, record: &Record) -> Option<IpAddr> {
        let has_tag = self.tag.is_empty() || record.tags.iter().any(|tag| tag.eq_ignore_ascii_case(&self.tag));
        match record.host {
            Host::Address(address) if has_tag && record.status != Status::Critical => Some(address),
            _ => None,
        }
    }
}

struct Resolver {
    discovery: Discovery,
    domain: String,
    name_server: NameServer,
}

pub fn start(
    discovery: &Discovery,
    domain: &str,
    name_server: IpAddr,
    tasks: &mut BackgroundTasks,
) -> anyhow::Result<()> {
    let resolver = Arc::new(Resolver {
        discovery: discovery.clone(),
        domain: domain.to_ascii_lowercase(),
        name_server: NameServer::at(SocketAddr::new(name_server, 53)),
    });
    let bind = |address| bind(address).with_context(|| format!("cannot listen for DNS on {address}"));
    for socket in connections::on_loopback(DNS_PORT, bind)? {
        tasks.spawn(resolver.clone().serve(socket.into()));
    }
    Ok(())
}

fn bind(address: SocketAddr) -> std::io::Result<UdpSocket> {
    let socket = std::net::UdpSocket::bind(address)?;
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket)
}

impl Resolver {
    async fn serve(self: Arc<Self>, socket: Arc<UdpSocket>) {
        let room = Arc::new(Semaphore::new(MAX_QUERIES));
        let mut buffer = vec![0; MAX_DATAGRAM];
        loop {
            let Ok((length, from)) = socket.recv_from(&mut buffer).await else { continue };
            let Ok(permit) = room.clone().try_acquire_owned() else { continue };
            let query = buffer[..length].to_vec();
            let resolver = self.clone();
            let socket = socket.clone();
            tokio::spawn(async move {
                if let Some(answer) = resolver.answer(&query).await {
                    let _ = socket.send_to(&answer, from).await;
                }
                drop(permit);
            });
        }
    }

    async fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        if let Some(answer) = self.answer_from_the_catalog(query).await {
            return Some(answer);
        }
        let outcome = self.name_server.ask(query).await;
        outcome.inspect_err(|error| tracing::debug!(%error, "the name server did not answer")).ok()
    }

    /// Gives `None` for a query that is not for a service's addresses, and for a service that has none.
    async fn answer_from_the_catalog(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let [asked] = &query.questions[..] else { return None };
        let QTYPE::TYPE(kind @ (TYPE::A | TYPE::AAAA)) = asked.qtype else { return None };
        let question = Question::parse(&asked.qname.to_string(), &self.domain)?;

        let mut addresses = Vec::from_iter(question.addresses(&self.discovery).await?);
        if addresses.is_empty() {
            return None;
        }
        addresses.retain(|address| address.is_ipv4() == (kind == TYPE::A));
        fastrand::shuffle(&mut addresses);
        addresses.truncate(MAX_RECORDS);

        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(
            PacketFlag::AUTHORITATIVE_ANSWER | PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE,
        );
        reply.questions.push(asked.clone());
        for address in addresses {
            let data = match address {
                IpAddr::V4(address) => RData::A(address.into()),
                IpAddr::V6(address) => RData::AAAA(address.into()),
            };
            // As in Consul's own answers, a time to live of 0 keeps clients from caching a pod's address.
            reply.answers.push(ResourceRecord::new(asked.qname.clone(), CLASS::IN, 0, data));
        }
        reply.build_bytes_vec_compressed().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_of_services_in_the_domain_are_ours() {
        let read = |name| Question::parse(name, "consul").map(|q| (q.tag, q.service, q.datacenter, q.is_virtual));
        assert_eq!(read("API.virtual.consul"), Some(("".into(), "api".into(), "".into(), true)));
        assert_eq!(read("v2.api.service.west.consul"), Some(("v2".into(), "api".into(), "west".into(), false)));
        for other in ["api.service.myconsul", "api.service.consul.shop.svc.cluster.local", "n1.node.consul", "consul"] {
            assert_eq!(read(other), None, "{other}");
        }
    }
}
