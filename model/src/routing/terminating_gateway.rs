//! What lies behind terminating gateways.

use std::{collections::BTreeSet, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::protocol::Protocol;
use crate::{consul::spiffe::SpiffeId, text::json::or_default};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TerminatingGatewayEntry {
    #[serde(deserialize_with = "or_default")]
    services: Vec<LinkedService>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct LinkedService {
    name: String,
}

/// The services that any terminating gateway takes calls for.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkedServices {
    /// `*` stands for every service.
    pub names: BTreeSet<String>,
}

impl LinkedServices {
    pub fn of(entries: Vec<TerminatingGatewayEntry>) -> Self {
        let linked = entries.into_iter().flat_map(|entry| entry.services);
        Self { names: linked.map(|service| service.name).collect() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name) || self.names.contains("*")
    }
}

/// What is read of a `service-defaults` entry to find the destinations.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct DestinationEntry {
    name: String,
    protocol: String,
    #[serde(deserialize_with = "or_default")]
    destination: WrittenDestination,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct WrittenDestination {
    #[serde(deserialize_with = "or_default")]
    addresses: Vec<String>,
    port: u16,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Destinations {
    pub listed: Vec<Destination>,
}

/// One address outside the mesh that a `service-defaults` entry has given a service's name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Destination {
    pub name: String,
    /// An IP address or a host name.
    address: String,
    pub port: u16,
    protocol: String,
}

impl Destinations {
    pub fn add(&mut self, entry: DestinationEntry) {
        let DestinationEntry { name, protocol, destination: WrittenDestination { addresses, port } } = entry;
        for address in addresses {
            self.listed.push(Destination { name: name.clone(), address, port, protocol: protocol.clone() });
        }
    }
}

impl Destination {
    pub fn protocol(&self) -> Protocol {
        Protocol::parse(&self.protocol).unwrap_or_default()
    }

    /// Gives `None` for a destination that has a host name.
    pub fn ip_address(&self) -> Option<IpAddr> {
        self.address.parse().ok()
    }

    /// `host` is what an app has named in TLS or in HTTP, without a port.
    pub fn has_host_name(&self, host: &str) -> bool {
        self.address.eq_ignore_ascii_case(host.strip_suffix('.').unwrap_or(host))
    }

    /// The name by which a gateway in the datacenter of `caller` knows this address.
    pub fn sni(&self, caller: &SpiffeId) -> String {
        let service = SpiffeId { service: self.name.clone(), ..caller.clone() };
        format!("destination.{}.{}", self.address.replace(['.', ':'], "-"), service.server_name())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_address_of_an_entry_is_a_destination_with_an_sni_of_its_own() {
        let mut destinations = Destinations::default();
        let written = json!({"Addresses": ["pay.example.com", "192.0.2.7"], "Port": 443});
        for entry in [json!({"Name": "pay", "Destination": written}), json!({"Name": "api", "Protocol": "http"})] {
            destinations.add(serde_json::from_value(entry).unwrap());
        }

        let [by_name, by_address] = &destinations.listed[..] else { panic!("{destinations:?}") };
        assert!(by_name.has_host_name("PAY.example.com.") && !by_name.has_host_name("my.pay.example.com"));
        assert_eq!((by_name.ip_address(), by_address.ip_address()), (None, Some([192, 0, 2, 7].into())));
        let caller = SpiffeId::parse("spiffe://x.consul/ns/default/dc/dc1/svc/web").unwrap();
        assert_eq!(by_address.sni(&caller), "destination.192-0-2-7.pay.default.dc1.internal.x.consul");
    }
}
