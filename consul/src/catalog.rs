//! The catalog and its health checks.

use std::collections::BTreeMap;

use moorline_model::{
    address_index,
    consul::{
        catalog::{Check, ClusterId, Entry, Instance, NewerFields, Status, meta, tagged},
        servers::Feature,
    },
    routing::chain::Target,
    text::json::or_default,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use crate::message::reply::list;
use crate::{
    client::Client,
    error::Error,
    message::{
        item::{Item, readable_items},
        reply::Reply,
        request::Request,
    },
};

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "Node")]
    pub name: String,
    pub address: String,
    pub datacenter: String,
    #[serde(deserialize_with = "or_default")]
    pub meta: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default")]
    pub tagged_addresses: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "ListedServices")]
pub struct NodeServices {
    pub node: Option<Node>,
    /// An entry that cannot be read is here with only its names and its meta. It then differs from any entry that is
    /// wanted, and its node does not look empty.
    pub services: Vec<Instance>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ListedServices {
    node: Option<Node>,
    #[serde(deserialize_with = "or_default")]
    services: Vec<Item<Instance>>,
}

impl From<ListedServices> for NodeServices {
    fn from(listed: ListedServices) -> Self {
        let instance = |item| match item {
            Item::Readable(instance) => instance,
            Item::Unreadable(json) => names_and_meta(&json),
        };
        Self { node: listed.node, services: listed.services.into_iter().map(instance).collect() }
    }
}

fn names_and_meta(entry: &Value) -> Instance {
    let text = |field: &str| entry[field].as_str().unwrap_or_default().to_owned();
    let meta = serde_json::from_value(entry["Meta"].clone()).unwrap_or_default();
    Instance { kind: text("Kind"), id: text("ID"), service: text("Service"), meta, ..Instance::default() }
}

impl NodeServices {
    pub fn request(node: &str) -> Request {
        Request::get("catalog/node-services").segment(node)
    }

    pub fn read(reply: &Reply) -> Result<Self, Error> {
        reply.json::<Option<Self>>().map(Option::unwrap_or_default)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct NodeCheck {
    #[serde(rename = "Node")]
    pub node: String,
    #[serde(flatten)]
    pub check: Check,
}

/// An instance with its node and the checks of both.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Health {
    pub node: Node,
    pub service: Instance,
    #[serde(default, deserialize_with = "or_default")]
    pub checks: Vec<Check>,
}

impl Health {
    /// The proxies, and the native instances, that accept connections for `service`.
    pub fn of_proxies(service: &str, datacenter: &str) -> Request {
        Request::get("health/connect").segment(service).query("dc", datacenter).streamed()
    }

    pub fn of_target(target: &Target) -> Request {
        Self::of_proxies(&target.service, &target.datacenter).query("filter", &target.subset.filter)
    }

    pub fn of_service(service: &str, datacenter: &str) -> Request {
        Request::get("health/service").segment(service).query("dc", datacenter).streamed()
    }

    /// One part of the address index. Its id holds only an address and the cluster's id, so it is safe in a filter.
    pub fn of_address_index(part: address_index::Part, cluster: &ClusterId) -> Request {
        Self::of_service(&part.service(), "").query("filter", format!("Service.ID == \"{}\"", part.id(cluster)))
    }

    pub fn status(&self) -> Status {
        self.checks.iter().map(|check| check.status).max().unwrap_or(Status::Passing)
    }

    /// The instance's weight in its present state.
    pub fn weight(&self) -> u32 {
        let weights = &self.service.weights;
        if self.status() == Status::Warning { weights.warning } else { weights.passing }
    }

    pub fn host(&self) -> &str {
        if self.service.address.is_empty() { &self.node.address } else { &self.service.address }
    }

    /// The host and the port for a caller in another datacenter. An instance's own address goes before its node's.
    pub fn wan_address(&self) -> (&str, u16) {
        let mut host = self.service.address.as_str();
        let mut port = self.service.port;
        if let Some(wan) = self.service.tagged_addresses.get(tagged::WAN) {
            host = &wan.address;
            if wan.port != 0 {
                port = wan.port;
            }
        }
        if host.is_empty() {
            host = self.node.tagged_addresses.get(tagged::WAN).unwrap_or(&self.node.address);
        }
        (host, port)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct QueryAnswer {
    pub service: String,
    pub datacenter: String,
    #[serde(deserialize_with = "readable_items")]
    pub nodes: Vec<Health>,
}

impl QueryAnswer {
    /// The proxies that a prepared query finds. It cannot block.
    pub fn request(query: &str) -> Request {
        Request::get("query").segment(query).segment("execute").query("connect", "true")
    }
}

/// Gives `None` if the address index has no such part. A part that cannot be read is an error, so that it is not taken
/// for deleted.
pub fn address_index_part<T: serde::de::DeserializeOwned>(reply: &Reply) -> Result<Option<T>, Error> {
    let listed: Option<Vec<Item<Health>>> = reply.whole()?.json()?;
    let Some(first) = listed.into_iter().flatten().next() else { return Ok(None) };
    match first.readable().and_then(|health| address_index::read(&health.service)) {
        Some(part) => Ok(Some(part)),
        None => Err(Error::Decode("a damaged address index".into())),
    }
}

/// Every service's name, with its tags.
pub type Names = BTreeMap<String, Option<Vec<String>>>;

pub fn names() -> Request {
    Request::get("catalog/services")
}

/// A service as Consul's UI lists it. That is no stable API, so it is asked only for what no other list has.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct Summary {
    pub name: String,
    pub kind: String,
}

impl Summary {
    pub fn request() -> Request {
        Request::get("internal/ui/services").stale()
    }
}

pub fn names_of(cluster: &ClusterId) -> Request {
    on_nodes_of(names(), cluster)
}

fn on_nodes_of(request: Request, cluster: &ClusterId) -> Request {
    request.query("node-meta", format!("{}:{cluster}", meta::CLUSTER))
}

pub fn nodes_of(cluster: &ClusterId) -> Request {
    on_nodes_of(Request::get("catalog/nodes"), cluster)
}

pub fn checks_of(cluster: &ClusterId) -> Request {
    on_nodes_of(Request::get("health/state/any"), cluster)
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Registration<'a> {
    node: &'a str,
    address: &'a str,
    node_meta: BTreeMap<String, String>,
    service: &'a Instance,
    check: &'a Check,
}

pub struct WholeNode {
    pub services: NodeServices,
    pub checks: Vec<Check>,
}

impl Client {
    /// All that a node holds. An answer that ACLs have thinned out is an error.
    pub async fn read_node(&self, node: &str) -> Result<WholeNode, Error> {
        let services = NodeServices::read(self.send(&NodeServices::request(node)).await?.whole()?)?;
        if services.node.is_none() {
            return Ok(WholeNode { services, checks: Vec::new() });
        }
        let checks = list(self.send(&Request::get("health/node").segment(node)).await?.whole()?)?;
        Ok(WholeNode { services, checks })
    }

    pub async fn has_address_book(&self, cluster: &ClusterId) -> Result<bool, Error> {
        let reply = self.send(&Health::of_address_index(address_index::Part::Ranges, cluster)).await?;
        Ok(address_index_part::<address_index::Ranges>(&reply)?.is_some())
    }

    /// The nodes that consul-k8s has made.
    pub async fn others_synthetic_nodes(&self) -> Result<Vec<Node>, Error> {
        let request = Request::get("catalog/nodes").query("node-meta", format!("{}:true", meta::SYNTHETIC));
        let mut nodes: Vec<Node> = list(self.send(&request).await?.whole()?)?;
        nodes.retain(|node| !node.meta.contains_key(meta::CLUSTER));
        Ok(nodes)
    }

    /// Writes the entry, and its node with it. Says which of the newer fields Consul took.
    pub async fn register(&self, entry: &Entry, cluster: &ClusterId) -> Result<NewerFields, Error> {
        let Entry { node, node_address: address, check, .. } = entry;
        let mut fields = NewerFields::of(&*self.servers().await?);
        loop {
            let service = &entry.instance.for_servers(fields);
            let body = Registration { node, address, node_meta: cluster.mark(), service, check };
            let Err(error) = self.send(&Request::put("catalog/register", &body)).await else { return Ok(fields) };
            match error.unknown_field() {
                Some("Locality") if fields.locality => {
                    fields.locality = false;
                    self.note_refused(Feature::Locality).await;
                }
                Some("Mode") if fields.proxy_mode => {
                    fields.proxy_mode = false;
                    self.note_refused(Feature::ProxyMode).await;
                }
                _ => return Err(error),
            }
        }
    }

    pub async fn deregister_service(&self, node: &str, id: &str) -> Result<(), Error> {
        if id.is_empty() {
            return Err(Error::Local("Consul would take an empty id for the whole node".into()));
        }
        match self.send(&Request::put("catalog/deregister", &json!({"Node": node, "ServiceID": id}))).await {
            Err(error) if error.says("Unknown service") => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Removes a node with all that is on it.
    pub async fn deregister_node(&self, node: &str) -> Result<(), Error> {
        self.send(&Request::put("catalog/deregister", &json!({"Node": node}))).await.map(drop)
    }
}
