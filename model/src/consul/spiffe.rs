//! The identities in Consul's certificates.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpiffeId {
    pub trust_domain: String,
    pub datacenter: String,
    pub service: String,
}

impl SpiffeId {
    /// Reads a service's URI. Agents, gateways, and services in a Consul Enterprise namespace or partition are no
    /// identity here: they must not pass for the service of the same name.
    pub fn parse(uri: &str) -> Option<Self> {
        let parts: Vec<&str> = uri.strip_prefix("spiffe://")?.split('/').collect();
        let (domain, datacenter, service) = match parts[..] {
            [domain, "ns", "default", "dc", datacenter, "svc", service] => (domain, datacenter, service),
            [domain, "ap", "default", "ns", "default", "dc", datacenter, "svc", service] => {
                (domain, datacenter, service)
            }
            _ => return None,
        };
        let service = percent_encoding::percent_decode_str(service).decode_utf8().ok()?;
        if service.is_empty() {
            return None;
        }
        Some(Self { trust_domain: domain.to_ascii_lowercase(), datacenter: datacenter.into(), service: service.into() })
    }

    /// The server name that Envoy sends, by which gateways route.
    pub fn server_name(&self) -> String {
        format!("{}.default.{}.internal.{}", self.service, self.datacenter, self.trust_domain)
    }
}

pub fn trust_domain_of(uri: &str) -> Option<String> {
    Some(uri.strip_prefix("spiffe://")?.split('/').next()?.to_ascii_lowercase())
}

/// Whether this is a mesh gateway's identity, in whichever trust domain and datacenter.
pub fn is_mesh_gateway(uri: &str) -> bool {
    let parts: Vec<&str> = uri.split('/').collect();
    matches!(parts[..], ["spiffe:", "", _, "gateway", "mesh", "dc", _])
}

impl fmt::Display for SpiffeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "spiffe://{}/ns/default/dc/{}/svc/{}", self.trust_domain, self.datacenter, self.service)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_services_of_the_default_namespace_are_identities() {
        let uri = "spiffe://x.consul/ns/default/dc/dc1/svc/web";
        assert_eq!(SpiffeId::parse(uri).unwrap().to_string(), uri);
        for other in [
            "spiffe://x.consul/ns/team/dc/dc1/svc/web",
            "spiffe://x.consul/ap/eu/ns/default/dc/dc1/svc/web",
            "spiffe://x.consul/agent/client/dc/dc1/id/web",
            "spiffe://x.consul/ns/default/dc/dc1/svc/web/more",
            "https://x.consul/ns/default/dc/dc1/svc/web",
        ] {
            assert_eq!(SpiffeId::parse(other), None, "{other}");
        }
    }
}
