//! What a transparent proxy leaves alone.

use std::{collections::BTreeSet, fmt};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    injected_pod::{DNS_PORT, OUTBOUND_PORT, PUBLIC_PORT},
    keys,
    user_ids::UserIds,
};
use crate::text::json::is_default;

/// Each exclusion is a rule that every new connection of the pod has to pass.
pub const MAX_EXCLUSIONS: usize = 64;

/// A range of ports or of user ids, with both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span {
    pub low: u32,
    pub high: u32,
}

impl Span {
    /// iptables writes a range of ports with a colon, and one of users with a dash. Either serves for both.
    pub fn parse(text: &str) -> Option<Self> {
        let (low, high) = text.split_once([':', '-']).unwrap_or((text, text));
        let low = low.parse().ok()?;
        let high = high.parse().ok()?;
        (low <= high).then_some(Self { low, high })
    }

    pub fn contains(self, port: u16) -> bool {
        (self.low..=self.high).contains(&port.into())
    }
}

impl From<u16> for Span {
    fn from(port: u16) -> Self {
        Self { low: port.into(), high: port.into() }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.low == self.high { self.low.fmt(formatter) } else { write!(formatter, "{}:{}", self.low, self.high) }
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).ok_or_else(|| format!("{text:?} is no number or range"))
    }
}

/// connect-init and the sidecar read this from their environment, as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Redirect {
    pub inbound_ports: Vec<Span>,
    pub outbound_ports: Vec<Span>,
    pub outbound_networks: Vec<IpNet>,
    pub users: Vec<Span>,
    /// The domain whose names the sidecar answers.
    pub dns_domain: Option<String>,
    /// Whether the pod asks 127.0.0.1 first, as it does with consul-dataplane.
    pub dns_on_loopback: bool,
    /// Whether callers without a certificate are let in.
    pub is_permissive: bool,
    /// Whether the pod has asked for `strict`, which holds even where Consul's `MutualTLSMode` is permissive.
    #[serde(skip_serializing_if = "is_default")]
    pub is_strict: bool,
    pub mesh_destinations_only: bool,
    /// Whether the app sees its callers' own addresses.
    #[serde(skip_serializing_if = "is_default")]
    pub keeps_caller_address: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub user_ids: UserIds,
}

impl Redirect {
    pub fn excludes_inbound(&self, port: u16) -> bool {
        self.inbound_ports.iter().any(|span| span.contains(port))
    }

    /// The annotation that excludes `ports`, beside those that the pod excludes already. It is `None` if they are too many.
    pub fn exclusion_of(&self, ports: &BTreeSet<u16>) -> Option<String> {
        let mut added: Vec<Span> = Vec::new();
        for span in ports.iter().copied().map(Span::from) {
            match added.last_mut() {
                Some(last) if last.high + 1 == span.low => last.high = span.high,
                _ => added.push(span),
            }
        }
        let all: Vec<String> = self.inbound_ports.iter().chain(&added).map(Span::to_string).collect();
        if all.len() > MAX_EXCLUSIONS {
            return None;
        }
        Some(format!("{}: \"{}\"", keys::EXCLUDE_INBOUND_PORTS, all.join(",")))
    }

    pub fn exempts_user(&self, user: i64) -> bool {
        self.users.iter().any(|span| (i64::from(span.low)..=i64::from(span.high)).contains(&user))
    }

    /// These rules, as consul-k8s's CNI plugin reads them.
    pub fn for_cni_plugin(&self) -> Value {
        let mut users = vec![self.user_ids.init.to_string()];
        users.extend(self.users.iter().map(|span| span.to_string().replace(':', "-")));
        let mut config = json!({
                "ProxyUserID": self.user_ids.sidecar.to_string(),
                "ProxyInboundPort": PUBLIC_PORT,
                "ProxyOutboundPort": OUTBOUND_PORT,
                "ExcludeInboundPorts": list_or_null(&self.inbound_ports),
                "ExcludeOutboundPorts": list_or_null(&self.outbound_ports),
                "ExcludeOutboundCIDRs": list_or_null(&self.outbound_networks),
                "ExcludeUIDs": users,
        });
        if self.dns_on_loopback {
            config["ConsulDNSIP"] = "127.0.0.1".into();
            config["ConsulDNSPort"] = DNS_PORT.into();
        }
        config
    }
}

/// consul-k8s writes an empty list as null.
fn list_or_null(items: &[impl ToString]) -> Value {
    if items.is_empty() { Value::Null } else { items.iter().map(ToString::to_string).collect() }
}
