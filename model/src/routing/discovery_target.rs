//! One target of a discovery chain, and the way to its instances.

use super::chain::Target;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DiscoveryTarget {
    pub instances: Target,
    /// Gateways route by this name in the TLS handshake. If it is empty, the service's own is sent.
    pub sni: String,
}

impl DiscoveryTarget {
    /// All the instances of a service in our own datacenter.
    pub fn whole(service: &str) -> Self {
        Self { instances: Target::whole(service), ..Self::default() }
    }
}
