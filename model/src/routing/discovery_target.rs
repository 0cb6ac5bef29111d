//! One target of a discovery chain, and the way to its instances.

use std::time::Duration;

use super::chain::Target;
use crate::consul::upstream::GatewayMode;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DiscoveryTarget {
    pub instances: Target,
    /// The cluster peer that has the service. This is empty for our own cluster's.
    pub peer: String,
    /// Gateways route by this name in the TLS handshake. If it is empty, the service's own is sent.
    pub sni: String,
    /// What the callee's own entries ask for.
    pub mesh_gateway: Option<GatewayMode>,
    /// Whether it has an `ExternalSNI`, by which no mesh gateway can route.
    pub is_external: bool,
    /// This is `None` unless a resolver has set another than Consul's default.
    pub connect_timeout: Option<Duration>,
}

impl DiscoveryTarget {
    /// All the instances of a service in our own datacenter.
    pub fn whole(service: &str) -> Self {
        Self { instances: Target::whole(service), ..Self::default() }
    }

    pub fn in_peer(service: &str, peer: &str) -> Self {
        Self { peer: peer.into(), ..Self::whole(service) }
    }

    /// Whether no rule has narrowed `service`, or sent its traffic elsewhere.
    pub fn is_whole(&self, service: &str) -> bool {
        self.peer.is_empty() && self.instances.is_whole(service)
    }

    /// The datacenter whose mesh gateways are dialled in place of the instances, if any. An empty one is our own. The
    /// caller's mode goes before the callee's.
    pub fn gateway_datacenter(&self, callers_mode: Option<GatewayMode>) -> Option<&str> {
        let mode = callers_mode.or(self.mesh_gateway)?;
        // What Consul lists as a peer's instances are that peer's gateways already.
        if !self.peer.is_empty() {
            return if mode == GatewayMode::Local { Some("") } else { None };
        }
        if self.instances.datacenter.is_empty() || self.is_external {
            return None;
        }
        match mode {
            GatewayMode::Direct => None,
            GatewayMode::Local => Some(""),
            GatewayMode::Remote => Some(&self.instances.datacenter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_datacenter_is_called_through_gateways_and_the_caller_has_the_last_word() {
        let at_home = DiscoveryTarget { mesh_gateway: Some(GatewayMode::Remote), ..DiscoveryTarget::whole("api") };
        assert_eq!(at_home.gateway_datacenter(Some(GatewayMode::Local)), None);

        let mut in_the_west = at_home;
        in_the_west.instances.datacenter = "west".into();
        assert_eq!(in_the_west.gateway_datacenter(None), Some("west"));
        assert_eq!(in_the_west.gateway_datacenter(Some(GatewayMode::Local)), Some(""));
        assert_eq!(in_the_west.gateway_datacenter(Some(GatewayMode::Direct)), None);
        assert_eq!(DiscoveryTarget { is_external: true, ..in_the_west }.gateway_datacenter(None), None);
    }

    #[test]
    fn only_our_own_gateways_can_stand_before_a_peers() {
        let in_peer = DiscoveryTarget::in_peer("api", "partner");
        assert_eq!(in_peer.gateway_datacenter(Some(GatewayMode::Local)), Some(""));
        assert_eq!(in_peer.gateway_datacenter(Some(GatewayMode::Remote)), None);
    }
}
