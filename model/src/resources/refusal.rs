//! Consul's refusal of an entry, as what its resource waits for, or as the field at fault.

use serde_json::Value;

use super::{
    fault::Path,
    kind::{EntryKey, Kind},
    owned::{MAX_BYTES, Owner},
    resource::Resource,
    status::{Outcome, reason},
};
use crate::{
    finding::{Code, Finding},
    text::quoting::quoted,
};

/// Words by which Consul says that an entry needs another, with what that other is.
const NEEDS: [(&str, &str); 7] = [
    ("does not permit advanced routing", HTTP_PROTOCOL),
    ("incompatible with L7 intentions", HTTP_PROTOCOL),
    ("inconsistent protocols", "one protocol for all the services of its chain, from their ServiceDefaults"),
    ("does not match defined listener protocol", "a ServiceDefaults with its listener's protocol"),
    (NO_SUBSET, "the ServiceResolver that defines a subset"),
    ("JWT Provider does not exist", "a JWTProvider"),
    ("MutualTLSMode=permissive", "a Mesh with allowEnablingPermissiveMutualTLS"),
];
const HTTP_PROTOCOL: &str = "the protocol http, http2 or grpc, from a ServiceDefaults or the ProxyDefaults";
const NO_SUBSET: &str = "does not have a subset named";

pub fn is_for_a_missing_subset(answer: &str) -> bool {
    answer.contains(NO_SUBSET)
}

/// `answer` is Consul's refusal to write the entry of `resource`, and `servers` names that Consul.
pub fn of_write(resource: &Resource, answer: &str, servers: &str) -> Outcome {
    let subject = resource.describe();
    if let Some((_, needed)) = NEEDS.iter().find(|(words, _)| answer.contains(words)) {
        // Defaults need nothing but the mesh entry. Otherwise it is they that other entries need.
        let is_needed_as_it_is =
            matches!(resource.kind, Kind::ServiceDefaults | Kind::ProxyDefaults) && !answer.contains("MutualTLSMode");
        let (message, fix) = if is_needed_as_it_is {
            (
                format!("{subject} waits until no other entry needs the present protocol\n{answer}"),
                "change or remove the router, splitter, resolver or intentions that Consul names; to change the \
                 protocol of several services in one chain, remove what joins them for that time",
            )
        } else {
            (
                format!("{subject} waits for {needed}\n{answer}"),
                "apply or correct that resource; this one follows by itself",
            )
        };
        return Outcome::failed(reason::WAITING, Finding::new(Code::NotSynced, message, fix));
    }

    let field = field_at_fault(answer, &resource.spec);
    let fix = if answer.contains("invalid config entry kind") {
        format!("upgrade Consul: {servers} has no entries of this kind")
    } else if answer.contains("invalid config key") {
        format!("remove the field, or upgrade Consul: {servers} does not know it")
    } else if answer.contains("Permission denied") {
        "give the controller's token the rules that its log names".into()
    } else {
        "correct what Consul's answer is about".into()
    };
    let what = match &field {
        Some(path) => format!("{} of {subject}", path.shown),
        None => subject,
    };
    let place = resource.place(field.as_ref().map_or("/spec", |path| &path.pointer));
    let finding = Finding::new(Code::NotSynced, format!("Consul refuses {what}\n{answer}"), fix).at([place]);
    Outcome::failed(reason::CONSUL_ERROR, finding)
}

/// `field` is one that Consul has taken, and then stored with another value.
pub fn stored_otherwise(resource: &Resource, field: &str) -> Outcome {
    let message = format!("Consul has taken {}, but has something else in {field}", resource.describe());
    let fix = "write that field as `consul config read` shows it";
    Outcome::failed(reason::CONSUL_ERROR, Finding::new(Code::NotSynced, message, fix))
}

pub fn consul_is_away(resource: &Resource) -> Outcome {
    let message = format!("{} waits for Consul, whose entries cannot be read or written now", resource.describe());
    Outcome::failed(reason::CONSUL_ERROR, Finding::new(Code::NotSynced, message, "see the controller's log"))
}

/// Consul's check-and-set has failed.
pub fn overtaken(resource: &Resource) -> Outcome {
    let message = format!("the entry of {} has changed between our read and our write", resource.describe());
    let fix = "this is tried again at once; if it stays, and this is a secondary datacenter, set the chart value \
               customResources.primaryDatacenter";
    Outcome::failed(reason::CONSUL_ERROR, Finding::new(Code::NotSynced, message, fix))
}

pub fn list_is_full(resource: &Resource) -> Outcome {
    let message = format!(
        "{} is not applied, as the list of this installation's entries has reached its {MAX_BYTES} bytes",
        resource.describe()
    );
    Outcome::failed(reason::TOO_MANY, Finding::new(Code::NotSynced, message, "delete resources that are not needed"))
}

/// `answer` is Consul's refusal to delete an entry whose resource is gone.
pub fn of_deletion(key: &EntryKey, owner: &Owner, answer: &str) -> Finding {
    let message = format!(
        "{} {}/{} is deleted, but its entry {} stays for now\n{answer}",
        key.kind.name(),
        owner.namespace,
        owner.name,
        quoted(&key.to_string())
    );
    Finding::new(Code::NotSynced, message, "change or remove what still needs the entry; it then goes by itself")
}

/// Consul names a field in its own way, such as `Route[1]` or `"Routes[0].Destination.retryOn"`.
fn field_at_fault(answer: &str, spec: &Value) -> Option<Path> {
    let words = answer.split(|c: char| !(c.is_ascii_alphanumeric() || matches!(c, '[' | ']' | '.')));
    let quoted_key = answer.split_once("invalid config key \"").and_then(|(_, rest)| rest.split('"').next());
    // Other words of the answer can be like a field's name by chance, but they have no capital.
    let names = words.filter(|word| word.starts_with(|c: char| c.is_ascii_uppercase()));
    quoted_key.into_iter().chain(names).find_map(|name| follow(name, spec))
}

/// The deepest field of `spec` that lies on the way to `name`.
fn follow(name: &str, spec: &Value) -> Option<Path> {
    let mut value = spec;
    let mut path = Path::spec();
    for step in name.split(['.', '[', ']']).filter(|step| !step.is_empty()) {
        if let Ok(index) = step.parse::<usize>()
            && let Some(item) = value.get(index)
        {
            value = item;
            path = path.item(index);
            continue;
        }
        let is_meant = |key: &str| key.eq_ignore_ascii_case(step) || key.eq_ignore_ascii_case(&format!("{step}s"));
        let Some((key, member)) = value.as_object().into_iter().flatten().find(|(key, _)| is_meant(key)) else { break };
        value = member;
        path = path.field(key);
    }
    if path == Path::spec() { None } else { Some(path) }
}
