//! Answers `[TAG.]NAME.service[.DATACENTER].consul` and `NAME.virtual.consul` from the catalog, and passes every other
//! query on to the pod's name server.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use moorline_consul::{
    Client,
    catalog::{self, Health},
};
use moorline_model::{
    consul::catalog::{Status, tagged},
    contract::{injected_pod::DNS_PORT, service_name::ServiceName},
};
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, ResourceRecord, TYPE, rdata::RData};
use tokio::{
    net::UdpSocket,
    sync::Semaphore,
    time::{Instant, timeout},
};

use crate::{
    discovery::watches::{self, LOOKUP, Sender, Watches},
    net::connections,
    tasks::BackgroundTasks,
};

const MAX_NAMES: usize = 16;
const MAX_QUERIES: usize = 512;
const MAX_DATAGRAM: usize = 4096;
/// Fit the 512 bytes of a plain answer.
const MAX_RECORDS: usize = 8;
const FORWARD_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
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

    fn address_of(&self, health: &Health) -> Option<IpAddr> {
        if self.is_virtual {
            return health.service.tagged_address(tagged::VIRTUAL_IP).map(|tagged| tagged.ip());
        }
        let has_tag = self.tag.is_empty() || health.service.tags.iter().any(|tag| tag.eq_ignore_ascii_case(&self.tag));
        health.host().parse().ok().filter(|_| has_tag && health.status() != Status::Critical)
    }
}

struct Resolver {
    consul: Client,
    domain: String,
    name_server: SocketAddr,
    names: Watches<Question, Arc<[IpAddr]>>,
}

pub fn start(consul: &Client, domain: &str, name_server: IpAddr, tasks: &mut BackgroundTasks) -> anyhow::Result<()> {
    let (domain, names) = (domain.to_ascii_lowercase(), Watches::new(MAX_NAMES));
    let resolver = Arc::new(Resolver { consul: consul.clone(), domain, name_server: (name_server, 53).into(), names });
    let bind = |address: SocketAddr| {
        let socket =
            std::net::UdpSocket::bind(address).and_then(|socket| socket.set_nonblocking(true).map(|()| socket));
        socket.and_then(UdpSocket::from_std).with_context(|| format!("cannot listen for DNS on {address}"))
    };
    for socket in connections::on_loopback(DNS_PORT, bind)? {
        tasks.spawn(resolver.clone().serve(socket.into()));
    }
    Ok(())
}

impl Resolver {
    async fn serve(self: Arc<Self>, socket: Arc<UdpSocket>) {
        let (room, mut buffer) = (Arc::new(Semaphore::new(MAX_QUERIES)), vec![0; MAX_DATAGRAM]);
        loop {
            let Ok((length, from)) = socket.recv_from(&mut buffer).await else { continue };
            let Ok(permit) = room.clone().try_acquire_owned() else { continue };
            let (this, socket, query) = (self.clone(), socket.clone(), buffer[..length].to_vec());
            tokio::spawn(async move {
                let answer = match this.answer(&query).await {
                    Some(answer) => Ok(answer),
                    None => this.forward(&query).await,
                };
                match answer {
                    Ok(answer) => drop(socket.send_to(&answer, from).await),
                    Err(error) => tracing::debug!(%error, "the name server did not answer"),
                }
                drop(permit);
            });
        }
    }

    async fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let [asked] = &query.questions[..] else { return None };
        let (name, QTYPE::TYPE(kind @ (TYPE::A | TYPE::AAAA))) = (asked.qname.clone(), asked.qtype) else {
            return None;
        };
        let question = Question::parse(&name.to_string(), &self.domain)?;
        let mut known = self.names.get(&question, |sender| follow(self.consul.clone(), question.clone(), sender));
        let mut addresses = known.known_by(Instant::now() + LOOKUP).await.filter(|all| !all.is_empty())?.to_vec();
        fastrand::shuffle(&mut addresses);
        let record = |address| match (address, kind) {
            (IpAddr::V4(address), TYPE::A) => Some(RData::A(address.into())),
            (IpAddr::V6(address), TYPE::AAAA) => Some(RData::AAAA(address.into())),
            _ => None,
        };
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(
            PacketFlag::AUTHORITATIVE_ANSWER | PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE,
        );
        reply.questions.push(asked.clone());
        let records = addresses.into_iter().filter_map(record).take(MAX_RECORDS);
        reply.answers.extend(records.map(|data| ResourceRecord::new(name.clone(), CLASS::IN, 0, data)));
        reply.build_bytes_vec_compressed().ok()
    }

    async fn forward(&self, query: &[u8]) -> std::io::Result<Vec<u8>> {
        let any: IpAddr =
            if self.name_server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let (socket, mut answer) = (UdpSocket::bind((any, 0)).await?, Vec::with_capacity(MAX_DATAGRAM));
        socket.connect(self.name_server).await?;
        socket.send(query).await?;
        timeout(FORWARD_TIMEOUT, socket.recv_buf(&mut answer)).await??;
        Ok(answer)
    }
}

async fn follow(consul: Client, question: Question, sender: Sender<Arc<[IpAddr]>>) {
    let request = if question.is_virtual { Health::of_proxies } else { Health::of_service };
    let mut watch = consul.watch(request(&question.service, &question.datacenter));
    let (what, mut had_any) = (format!("the addresses of {}", question.service), false);
    loop {
        let listed: Vec<Health> = watches::next_lasting(&mut watch, &what, catalog::list, had_any).await;
        had_any = !listed.is_empty();
        let addresses: std::collections::BTreeSet<_> =
            listed.iter().filter_map(|one| question.address_of(one)).collect();
        sender.send_replace(Some(addresses.into_iter().collect()));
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
