//! The CustomResourceDefinitions.

use serde_json::{Map, Value, json};

use super::{
    kind::{GROUP, Kind},
    shape::{Fields, Shape},
    specs,
};

/// With this annotation, Helm leaves an object that an upgrade drops from its release.
pub const KEEP: (&str, &str) = ("helm.sh/resource-policy", "keep");
/// `consul-k8s uninstall` deletes every resource of each definition that has this label.
const CONSUL_K8S_LABEL: (&str, &str) = ("app", "consul");
/// Helm's mark of the release that has installed a definition.
pub const RELEASE_NAMESPACE: &str = "meta.helm.sh/release-namespace";

pub fn of(kind: Kind) -> Value {
    let mut names = json!({
        "kind": kind.name(),
        "listKind": format!("{}List", kind.name()),
        "plural": kind.plural(),
        "singular": kind.name().to_lowercase(),
    });
    if !matches!(kind, Kind::Mesh | Kind::JwtProvider) {
        names["shortNames"] = json!([kind.in_consul()]);
    }
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": kind.definition_name(), "annotations": {KEEP.0: KEEP.1}},
        "spec": {"group": GROUP, "names": names, "scope": "Namespaced", "versions": versions(kind)},
    })
}

/// The merge patch that makes consul-k8s's definition, or another release's, into ours. It is `None` if `installed` is
/// ours already. Helm's own marks stay, so that their release can take it back.
pub fn patch_to_take_over(kind: Kind, installed: &Value) -> Option<Value> {
    let has_their_label = has_consul_k8s_label(installed);
    if installed["spec"]["versions"] == versions(kind) && is_kept(installed) && !has_their_label {
        return None;
    }
    let mut patch = json!({"metadata": {"annotations": {KEEP.0: KEEP.1}}, "spec": {"versions": versions(kind)}});
    if has_their_label {
        patch["metadata"]["labels"] = json!({CONSUL_K8S_LABEL.0: null});
    }
    Some(patch)
}

pub fn has_consul_k8s_label(installed: &Value) -> bool {
    installed["metadata"]["labels"][CONSUL_K8S_LABEL.0] == CONSUL_K8S_LABEL.1
}

fn is_kept(installed: &Value) -> bool {
    installed["metadata"]["annotations"][KEEP.0] == KEEP.1
}

fn versions(kind: Kind) -> Value {
    let synced = r#".status.conditions[?(@.type=="Synced")]"#;
    let schema = json!({
        "type": "object",
        "description": format!("Consul's config entry of the kind {}.", kind.in_consul()),
        "x-kubernetes-preserve-unknown-fields": true,
        "properties": {"spec": object(specs::of(kind)), "status": status()},
    });
    json!([{
        "name": "v1alpha1",
        "served": true,
        "storage": true,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": schema},
        "additionalPrinterColumns": [
            {"name": "Synced", "type": "string", "jsonPath": format!("{synced}.status")},
            {"name": "Last Synced", "type": "date", "jsonPath": ".status.lastSyncedTime"},
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
            {"name": "Reason", "type": "string", "jsonPath": format!("{synced}.reason"), "priority": 1},
            {"name": "Message", "type": "string", "jsonPath": format!("{synced}.message"), "priority": 1},
        ],
    }])
}

/// The API server would drop an unknown field, and a permission without one of its conditions allows more than was
/// meant. So every object keeps such fields, and the controller refuses the resource.
fn object(fields: Fields) -> Value {
    let mut properties = Map::new();
    for (name, shape) in fields {
        properties.insert((*name).into(), schema(*shape));
    }
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties})
}

fn schema(shape: Shape) -> Value {
    match shape {
        Shape::Text | Shape::OneOf(_) | Shape::Protocol | Shape::Method | Shape::Bytes | Shape::Enterprise => {
            json!({"type": "string"})
        }
        Shape::Flag => json!({"type": "boolean"}),
        Shape::Integer | Shape::Limit => json!({"type": "integer"}),
        Shape::Weight => json!({"type": "number"}),
        Shape::Duration => json!({"type": "string"}),
        Shape::DurationOrNanoseconds => json!({"x-kubernetes-int-or-string": true}),
        Shape::FreeForm => json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
        Shape::NotInEntry(inner) | Shape::WithDefault(inner, _) => schema(*inner),
        Shape::List(item) => json!({"type": "array", "items": schema(*item)}),
        Shape::Map(member) => json!({"type": "object", "additionalProperties": schema(*member)}),
        Shape::Object(fields) => object(fields),
    }
}

fn status() -> Value {
    let text = json!({"type": "string"});
    let time = json!({"type": "string", "format": "date-time"});
    let generation = json!({"type": "integer", "format": "int64"});
    let condition = json!({"type": "object", "properties": {
        "type": text,
        "status": text,
        "reason": text,
        "message": text,
        "observedGeneration": generation,
        "lastTransitionTime": time,
    }});
    json!({
        "type": "object",
        // GitOps tools take a resource without this field to be up to date.
        "default": {"observedGeneration": -1},
        "properties": {
            "observedGeneration": generation,
            "conditions": {"type": "array", "items": condition},
            "lastSyncedTime": time,
            "ownedEntry": text,
        },
    })
}
