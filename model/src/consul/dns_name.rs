//! The names in Consul's domain that the sidecar knows.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::peering::ImportedService;
use crate::contract::service_name::ServiceName;

#[derive(Debug, PartialEq)]
pub enum ConsulName {
    /// `[TAG.]NAME.service[.DATACENTER]`, or `_NAME._TAG.service[.DATACENTER]` as in RFC 2782.
    Service(ServiceLookup),
    /// `NAME.virtual`.
    Virtual(String),
    /// `NAME.virtual.PEER[.peer]`.
    Imported(ImportedService),
    /// `HEX.addr[.DATACENTER]`, which is how an SRV record names an address.
    Address(IpAddr),
}

#[derive(Debug, PartialEq)]
pub struct ServiceLookup {
    pub service: String,
    /// Either may be empty.
    pub tag: String,
    pub datacenter: String,
}

impl ConsulName {
    pub fn parse(name: &str, domain: &str) -> Option<Self> {
        let name = name.to_ascii_lowercase();
        let labels: Vec<&str> = name.strip_suffix(domain)?.strip_suffix('.')?.split('.').collect();
        match labels[..] {
            [ref subject @ .., "service"] => ServiceLookup::parse(subject, "").map(Self::Service),
            [service, "virtual"] => Some(Self::Virtual(ServiceName::parse(service).ok()?.to_string())),
            [service, "virtual", peer] | [service, "virtual", peer, "peer"] => {
                let service = ServiceName::parse(service).ok()?.to_string();
                Some(Self::Imported(ImportedService { service, peer: peer.into() }))
            }
            [hex, "addr"] | [hex, "addr", _] => parse_hex(hex).map(Self::Address),
            [ref subject @ .., "service", datacenter] => ServiceLookup::parse(subject, datacenter).map(Self::Service),
            _ => None,
        }
    }
}

impl ServiceLookup {
    /// `subject` are the labels before `service`.
    fn parse(subject: &[&str], datacenter: &str) -> Option<Self> {
        let (service, tag) = match *subject {
            [service, "_tcp"] => (service.strip_prefix('_')?, String::new()),
            [service, tag] if service.starts_with('_') && tag.starts_with('_') => (&service[1..], tag[1..].into()),
            // A tag may have dots in it.
            [ref tag @ .., service] => (service, tag.join(".")),
            [] => return None,
        };
        Some(Self { service: ServiceName::parse(service).ok()?.to_string(), tag, datacenter: datacenter.into() })
    }
}

fn parse_hex(hex: &str) -> Option<IpAddr> {
    match hex.len() {
        8 => Some(Ipv4Addr::from_bits(u32::from_str_radix(hex, 16).ok()?).into()),
        32 => Some(Ipv6Addr::from_bits(u128::from_str_radix(hex, 16).ok()?).into()),
        _ => None,
    }
}

/// The name that stands for `address` in an SRV record.
pub fn of_address(address: IpAddr, datacenter: &str, domain: &str) -> String {
    let hex = match address {
        IpAddr::V4(address) => format!("{:08x}", address.to_bits()),
        IpAddr::V6(address) => format!("{:032x}", address.to_bits()),
    };
    if datacenter.is_empty() { format!("{hex}.addr.{domain}") } else { format!("{hex}.addr.{datacenter}.{domain}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(tag: &str, service: &str, datacenter: &str) -> Option<ConsulName> {
        let lookup = ServiceLookup { service: service.into(), tag: tag.into(), datacenter: datacenter.into() };
        Some(ConsulName::Service(lookup))
    }

    #[test]
    fn only_names_of_services_in_the_domain_are_ours() {
        let read = |name| ConsulName::parse(name, "consul");
        assert_eq!(read("API.virtual.consul"), Some(ConsulName::Virtual("api".into())));
        for name in ["api.virtual.partner.consul", "api.virtual.partner.peer.consul"] {
            let imported = ImportedService { service: "api".into(), peer: "partner".into() };
            assert_eq!(read(name), Some(ConsulName::Imported(imported)));
        }
        assert_eq!(read("v2.1.api.service.west.consul"), service("v2.1", "api", "west"));
        assert_eq!(read("_api._tcp.service.consul"), service("", "api", ""));
        assert_eq!(read("_api._blue.service.west.consul"), service("blue", "api", "west"));
        for other in ["api.service.myconsul", "api.service.consul.shop.svc.cluster.local", "n1.node.consul", "consul"] {
            assert_eq!(read(other), None, "{other}");
        }
    }

    #[test]
    fn the_target_of_an_srv_record_resolves_to_its_address() {
        for address in ["10.0.0.7", "fd00::7"] {
            let address = address.parse().unwrap();
            let name = of_address(address, "dc1", "consul");
            assert_eq!(ConsulName::parse(&name, "consul"), Some(ConsulName::Address(address)));
        }
    }
}
