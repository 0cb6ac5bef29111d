//! Finds the answer to one query.

use std::{
    collections::{BTreeSet, HashSet},
    net::{IpAddr, SocketAddr},
};

use moorline_model::{
    consul::{
        catalog::Status,
        dns_name::{self, ConsulName, ServiceLookup},
        peering::ImportedService,
    },
    routing::discovery_target::DiscoveryTarget,
};
use moorline_stream::answer::Host;
use simple_dns::{
    CLASS, Name, Packet, QTYPE, Question, ResourceRecord, TYPE,
    rdata::{CNAME, RData, SRV},
};
use tokio::time::Instant;

use super::{
    name_server::NameServer,
    reply::{self, Records, address_record, record},
};
use crate::discovery::{Discovery, Keep, watched::LOOKUP};

/// Consul gives every SRV record this priority.
const PRIORITY: u16 = 1;

#[derive(Clone, Copy)]
pub enum Transport {
    Udp,
    Tcp,
}

pub struct Resolver {
    discovery: Discovery,
    domain: String,
    pub(super) name_server: NameServer,
}

/// What an answer says of one instance.
struct Instance {
    host: Host,
    port: u16,
    weight: u16,
    datacenter: String,
}

impl Resolver {
    pub fn new(discovery: &Discovery, domain: &str, name_server: IpAddr) -> Self {
        Self {
            discovery: discovery.clone(),
            domain: domain.to_ascii_lowercase(),
            name_server: NameServer::at(SocketAddr::new(name_server, 53)),
        }
    }

    pub(super) async fn answer(&self, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        if let Some(answer) = self.answer_from_the_catalog(query, transport).await {
            return Some(answer);
        }
        let outcome = match transport {
            Transport::Udp => self.name_server.ask(query).await,
            Transport::Tcp => self.name_server.ask_over_tcp(query).await,
        };
        outcome.inspect_err(|error| tracing::debug!(%error, "the name server did not answer")).ok()
    }

    /// The address that the app would get for a name in Consul's domain. It is `None` where the name server is asked.
    pub async fn address_of(&self, host: &str) -> Option<IpAddr> {
        for kind in [TYPE::A, TYPE::AAAA] {
            let mut query = Packet::new_query(0);
            query.questions.push(Question::new(parse_name(host)?, kind.into(), CLASS::IN.into(), false));
            let answer = self.answer_from_the_catalog(&query.build_bytes_vec().ok()?, Transport::Tcp).await?;
            for record in Packet::parse(&answer).ok()?.answers {
                match record.rdata {
                    RData::A(ipv4) => return Some(IpAddr::V4(ipv4.address.into())),
                    RData::AAAA(ipv6) => return Some(IpAddr::V6(ipv6.address.into())),
                    _ => {}
                }
            }
        }
        None
    }

    /// Gives `None` for a query that is not about a service, and for a service that has no instance or is not known in
    /// time.
    async fn answer_from_the_catalog(&self, query: &[u8], transport: Transport) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let [asked] = &query.questions[..] else { return None };
        let QTYPE::TYPE(kind @ (TYPE::A | TYPE::AAAA | TYPE::SRV | TYPE::CNAME)) = asked.qtype else { return None };
        let consul_name = ConsulName::parse(&asked.qname.to_string(), &self.domain)?;
        let name = asked.qname.clone().into_owned();

        let records = match consul_name {
            ConsulName::Service(lookup) if kind == TYPE::SRV => self.srv_records(&name, self.instances(&lookup).await?),
            ConsulName::Service(lookup) => self.host_records(&name, kind, self.instances(&lookup).await?).await,
            ConsulName::Virtual(service) => address_records(&name, kind, self.virtual_ips(&service).await?),
            ConsulName::Imported(service) => address_records(&name, kind, [self.imported_virtual_ip(&service).await?]),
            ConsulName::Address(address) => address_records(&name, kind, [address]),
        };
        let limit = match transport {
            Transport::Udp => reply::datagram_limit(&query),
            Transport::Tcp => u16::MAX.into(),
        };
        reply::build(&query, records, limit)
    }

    /// They come in random order, as most clients take the first.
    async fn instances(&self, lookup: &ServiceLookup) -> Option<Vec<Instance>> {
        let deadline = Instant::now() + LOOKUP;
        let listed = self.discovery.records(&lookup.service, &lookup.datacenter).known_by(deadline).await?;
        let mut instances = Vec::new();
        for one in listed.iter() {
            let has_tag = lookup.tag.is_empty() || one.tags.iter().any(|tag| tag.eq_ignore_ascii_case(&lookup.tag));
            if has_tag && one.status != Status::Critical {
                let weight = one.weight.try_into().unwrap_or(u16::MAX);
                let datacenter = one.datacenter.clone();
                instances.push(Instance { host: one.host.clone(), port: one.port, weight, datacenter });
            }
        }
        fastrand::shuffle(&mut instances);
        if instances.is_empty() { None } else { Some(instances) }
    }

    async fn virtual_ips(&self, service: &str) -> Option<BTreeSet<IpAddr>> {
        let deadline = Instant::now() + LOOKUP;
        // A service without an instance has its virtual IP only in its chain, and old servers leave it out there.
        let rules = self.discovery.traffic_rules(service, "", Keep::WhileUsed).known_by(deadline).await?;
        let instances = self.discovery.instances(&DiscoveryTarget::whole(service)).known_by(deadline).await?;
        let mut addresses: BTreeSet<IpAddr> =
            instances.listed.endpoints.iter().filter_map(|one| one.virtual_ip).collect();
        if addresses.is_empty() {
            addresses.extend(&rules.virtual_ips);
        }
        if addresses.is_empty() { None } else { Some(addresses) }
    }

    async fn imported_virtual_ip(&self, ImportedService { service, peer }: &ImportedService) -> Option<IpAddr> {
        let mut instances = self.discovery.instances(&DiscoveryTarget::in_peer(service, peer));
        instances.known_by(Instant::now() + LOOKUP).await?.listed.endpoints.iter().find_map(|one| one.virtual_ip)
    }

    fn srv_records(&self, name: &Name<'static>, instances: Vec<Instance>) -> Records {
        let mut records = Records::default();
        let mut listed = HashSet::new();
        let mut resolved = HashSet::new();
        for Instance { host, port, weight, datacenter } in instances {
            let text = match &host {
                Host::Address(address) => dns_name::of_address(*address, &datacenter, &self.domain),
                Host::Name(host_name) => host_name.clone(),
            };
            let Some(target) = parse_name(&text) else { continue };
            if let Host::Address(address) = host
                && resolved.insert(address)
            {
                records.additional.push(address_record(&target, address));
            }
            if listed.insert((text, port)) {
                records.answers.push(record(name, RData::SRV(SRV { priority: PRIORITY, weight, port, target })));
            }
        }
        records
    }

    /// A CNAME cannot stand beside other records. So a host name counts only where no instance has an address.
    async fn host_records(&self, name: &Name<'static>, kind: TYPE, instances: Vec<Instance>) -> Records {
        let addresses = addresses_of(&instances);
        if addresses.is_empty()
            && let Some(host) = instances.iter().find_map(|instance| parse_name(&instance.host.to_string()))
        {
            let mut answers = vec![record(name, RData::CNAME(CNAME(host.clone())))];
            // An app's resolver does not follow a CNAME by itself.
            answers.extend(self.resolve_host(&host, kind).await.unwrap_or_default());
            return Records { answers, additional: Vec::new() };
        }
        address_records(name, kind, addresses)
    }

    async fn resolve_host(&self, host: &Name<'static>, kind: TYPE) -> Option<Vec<ResourceRecord<'static>>> {
        if let Some(ConsulName::Service(lookup)) = ConsulName::parse(&host.to_string(), &self.domain) {
            return Some(address_records(host, kind, addresses_of(&self.instances(&lookup).await?)).answers);
        }
        let mut query = Packet::new_query(fastrand::u16(..));
        query.set_flags(simple_dns::PacketFlag::RECURSION_DESIRED);
        query.questions.push(Question::new(host.clone(), kind.into(), CLASS::IN.into(), false));
        let answer = self.name_server.ask(&query.build_bytes_vec().ok()?).await.ok()?;
        Some(Packet::parse(&answer).ok()?.answers.into_iter().map(ResourceRecord::into_owned).collect())
    }
}

fn parse_name(text: &str) -> Option<Name<'static>> {
    Name::new(text).ok().map(Name::into_owned)
}

/// Each address comes once, though several instances may have it.
fn addresses_of(instances: &[Instance]) -> Vec<IpAddr> {
    let mut seen = HashSet::new();
    let mut addresses = Vec::new();
    for instance in instances {
        if let Host::Address(address) = instance.host
            && seen.insert(address)
        {
            addresses.push(address);
        }
    }
    addresses
}

fn address_records(name: &Name<'static>, kind: TYPE, addresses: impl IntoIterator<Item = IpAddr>) -> Records {
    let is_asked_for = |address: &IpAddr| match address {
        IpAddr::V4(_) => kind == TYPE::A,
        IpAddr::V6(_) => kind == TYPE::AAAA,
    };
    let answers = addresses.into_iter().filter(is_asked_for).map(|address| address_record(name, address));
    Records { answers: answers.collect(), additional: Vec::new() }
}
