//! consul-k8s's custom resources that ask for more than the layer-4 sidecar does.

use serde_json::Value;

use crate::{
    finding::{Code, Finding, Place},
    k8s::Meta,
    value::quoted,
};

/// The kinds of `consul.hashicorp.com/v1alpha1` that are looked at, with their resources.
pub const KINDS: [(&str, &str); 4] = [
    ("ServiceRouter", "servicerouters"),
    ("ServiceSplitter", "servicesplitters"),
    ("ServiceResolver", "serviceresolvers"),
    ("ServiceIntentions", "serviceintentions"),
];

/// The Consul service that the resource is about, and the warning for that service's pods.
pub fn demand(kind: &str, meta: &Meta, object: &Value) -> Option<(String, Finding)> {
    let spec = &object["spec"];
    let is_set = |value: &Value| !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty());
    let (service, pointer, effect) = match kind {
        "ServiceRouter" => (meta.name.as_str(), "/spec".into(), "its routes are not followed"),
        "ServiceSplitter" => (meta.name.as_str(), "/spec".into(), "its split is not followed"),
        "ServiceResolver" if ["defaultSubset", "redirect", "failover"].iter().any(|key| is_set(&spec[key])) => {
            (meta.name.as_str(), "/spec".into(), "its subsets, redirect and failover are not followed")
        }
        "ServiceIntentions" => {
            let source = spec["sources"].as_array()?.iter().position(|source| is_set(&source["permissions"]));
            let pointer = source
                .map(|index| format!("/spec/sources/{index}/permissions"))
                .or(is_set(&spec["jwt"]).then(|| "/spec/jwt".into()))?;
            (spec["destination"]["name"].as_str()?, pointer, "callers under HTTP permissions or JWT rules are denied")
        }
        _ => return None,
    };
    let message =
        format!("{kind} {} needs Envoy, and {} has the layer-4 sidecar: {effect}", meta.name, quoted(service));
    let fix = match kind {
        "ServiceIntentions" => "decide by caller alone, in place of the permissions:\n  action: allow",
        _ => "remove the resource, or leave this service's callers with consul-k8s and Envoy",
    };
    Some((service.into(), Finding::new(Code::NeedsDataplane, message, fix).at([Place::object(kind, meta, &pointer)])))
}
