//! What `moorline explain --to` asks the sidecars at both ends of a call, and what they answer. Sidecars of any age
//! are asked, so the JSON of both is a stored format.
//!
//! A question is the query of a `GET` on the lifecycle port, as percent-encoded JSON.

use std::net::{IpAddr, SocketAddr};

use http::request::Parts;
use serde::{Deserialize, Serialize};

pub const OUTBOUND_PATH: &str = "/moorline/trace/outbound";
pub const INBOUND_PATH: &str = "/moorline/trace/inbound";
/// A trace sends this prefix, followed by the trust domain, as the TLS server name.
/// The called sidecar then ends the connection after the handshake, and does not dial its app.
pub const SERVER_NAME_PREFIX: &str = "moorline-trace.";
/// Of each leg of a split, this many instances are named and tried.
pub const MAX_INSTANCES: usize = 8;

/// The request that is followed. It is never sent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub method: String,
    /// This includes the query.
    pub path: String,
    pub headers: Vec<(String, String)>,
}

impl Request {
    pub fn head(&self) -> Result<Parts, http::Error> {
        let mut request = http::Request::builder().method(self.method.as_str()).uri(&self.path);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        Ok(request.body(())?.into_parts().0)
    }

    pub fn of(head: &Parts) -> Self {
        let mut headers = Vec::new();
        for (name, value) in &head.headers {
            headers.push((name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned()));
        }
        Self { method: head.method.to_string(), path: head.uri.to_string(), headers }
    }
}

/// Asks the caller's sidecar where it would send a call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OutboundQuestion {
    pub host: String,
    pub port: u16,
    pub request: Request,
    /// The instances whose sidecars know [`SERVER_NAME_PREFIX`]. No other is dialled, as it would dial its app.
    pub shake_hands_with: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OutboundAnswer {
    /// This holds the resolver's error.
    NoSuchName(String),
    Resolved {
        address: IpAddr,
        way: Way,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Way {
    /// The address is the pod's loopback, and no upstream has the port. This holds the ports that something listens on.
    WithinPod(Vec<u16>),
    /// The pod has no transparent proxy.
    NotRedirected,
    ExcludedPort,
    ExcludedNetwork,
    /// The sidecar cannot tell what stands behind the address. This holds why.
    Unknown(String),
    OutsideMesh {
        #[serde(rename = "isAllowed")]
        is_allowed: bool,
    },
    Mesh(Box<Routing>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Routing {
    /// Whether the app has dialled the local port of an upstream that its pod lists.
    pub is_upstream: bool,
    /// The Consul service that is called.
    pub service: String,
    /// Whether the call is for a pod's own address, or for a port that is not the registered one.
    pub skips_traffic_rules: bool,
    /// This is the request as it leaves. It is `None` where the call is carried as TCP.
    pub request: Option<Request>,
    /// The number of the router's route that takes the request, from 1 on. It is `None` for the default route.
    pub route: Option<usize>,
    /// Why the call gets no route.
    pub refusal: Option<String>,
    pub splits: Vec<Split>,
    /// What the traffic rules have that this sidecar cannot do.
    pub unmet: Vec<String>,
}

/// One leg of a splitter, or the whole of a route without one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Split {
    /// This is `service`, or `subset.service`.
    pub name: String,
    /// Its share of the calls, from 0 to 1.
    pub share: f64,
    /// The filter of its subset.
    pub filter: String,
    /// How many instances may take the call.
    pub count: usize,
    pub instances: Vec<Instance>,
    /// Why no instance would take the call.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Instance {
    /// An address, or the host name of an instance outside the cluster.
    pub host: String,
    pub port: u16,
    pub uses_mtls: bool,
    /// This is `None` for an instance that was not dialled.
    pub attempt: Option<Attempt>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Attempt {
    NoConnection(String),
    NoHandshake(String),
    Succeeded,
}

/// Asks the callee's sidecar what it would do with a call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InboundQuestion {
    /// The caller's service. It is `None` for a call without mTLS.
    pub source: Option<String>,
    /// The pod's address, with the port that is dialled.
    pub dialled: SocketAddr,
    pub request: Request,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InboundAnswer {
    pub service: String,
    /// Whether a call without mTLS gets to the app.
    pub takes_plaintext: bool,
    /// This is `None` for a call without mTLS, to which no intention applies.
    pub decision: Option<Decision>,
    /// Where the call would be delivered, in the order in which the sidecar tries.
    pub app_addresses: Vec<SocketAddr>,
    /// The pod's listening sockets. This is `None` where the kernel does not list them.
    pub listening: Option<Vec<SocketAddr>>,
}

/// What the intentions say of one call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Decision {
    /// The intention or permission that decides, or the default policy, in words.
    pub rule: String,
    /// Whether that intention has permissions or a JWT rule.
    pub judges_requests: bool,
    /// Why the call is refused. This is `None` for one that is let in.
    pub denial: Option<String>,
    /// Whether something other than the intentions has refused it, such as the normalisation of its path.
    pub is_refused_otherwise: bool,
    /// Whether only audit mode lets it in.
    pub is_audited: bool,
}
