//! The Services to which an Ingress, a route of the Gateway API or the API server sends calls.

use serde::Deserialize;
use serde_json::Value;

use super::{Meta, PortRef};
use crate::text::json::items;

/// The API server calls this port where none is given.
const DEFAULT_PORT: u16 = 443;

pub struct Backend {
    /// The kind and the name of the object that sends the calls.
    pub kind: String,
    pub name: String,
    /// The Service, as `namespace/name`, and its port.
    pub service: String,
    pub port: PortRef,
}

impl Backend {
    /// The API groups of the kinds that have backends.
    pub const GROUPS: [&str; 5] = [
        "networking.k8s.io",
        "gateway.networking.k8s.io",
        "admissionregistration.k8s.io",
        "apiextensions.k8s.io",
        "apiregistration.k8s.io",
    ];

    /// The list is empty for any other kind of object.
    pub fn all_of(kind: &str, meta: &Meta, object: &Value) -> Vec<Self> {
        let spec = &object["spec"];
        let mut references = Vec::new();
        match kind {
            "Ingress" => {
                let paths = items(&spec["rules"]).iter().flat_map(|rule| items(&rule["http"]["paths"]));
                references.extend(paths.map(|path| &path["backend"]["service"]));
                references.push(&spec["defaultBackend"]["service"]);
            }
            "MutatingWebhookConfiguration" | "ValidatingWebhookConfiguration" => {
                references.extend(items(&object["webhooks"]).iter().map(|hook| &hook["clientConfig"]["service"]));
            }
            "HTTPRoute" | "GRPCRoute" | "TLSRoute" | "TCPRoute" => {
                references.extend(items(&spec["rules"]).iter().flat_map(|rule| items(&rule["backendRefs"])));
                references.retain(|reference| reference.get("kind").is_none_or(|kind| kind == "Service"));
            }
            "CustomResourceDefinition" => references.push(&spec["conversion"]["webhook"]["clientConfig"]["service"]),
            "APIService" => references.push(&spec["service"]),
            _ => {}
        }
        references.into_iter().filter_map(|reference| Self::read(kind, meta, reference)).collect()
    }

    fn read(kind: &str, meta: &Meta, reference: &Value) -> Option<Self> {
        let namespace = reference["namespace"].as_str().unwrap_or(&meta.namespace);
        let service = format!("{namespace}/{}", reference["name"].as_str()?);
        // An Ingress has an object with a number or a name, where the others have a number.
        let port = &reference["port"];
        let port = PortRef::deserialize(port.get("number").or(port.get("name")).unwrap_or(port));
        Some(Self {
            kind: kind.into(),
            name: meta.name.clone(),
            service,
            port: port.unwrap_or(PortRef::Number(DEFAULT_PORT)),
        })
    }
}
