//! One custom resource, read into the entry that it wants.

use serde::Deserialize;
use serde_json::Value;

use super::{
    fault::{Fault, Path},
    kind::{EntryKey, Kind},
    shape::{self, Author, Normalized},
    specs,
    status::Status,
    validate::{self, Part},
};
use crate::{
    config::Config,
    contract::keys,
    finding::{Code, Finding, Place},
    kubernetes::Meta,
    text::{json::items, quoting::quoted},
};

/// With this annotation a resource takes over an equal entry that someone else has written.
pub const MIGRATE: &str = "consul.hashicorp.com/migrate-entry";
/// consul-k8s's finalizer. Moorline removes it, and adds none.
pub const FINALIZER: &str = "finalizers.consul.hashicorp.com";

const TOP_LEVEL_FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];

#[derive(Clone, Debug, PartialEq)]
pub struct Resource {
    pub kind: Kind,
    pub metadata: Meta,
    pub generation: i64,
    /// In RFC 3339, which sorts by time.
    pub created: String,
    pub finalizers: Vec<String>,
    /// The name of its entry. It is empty if the resource gives none.
    pub entry_name: String,
    /// The entry's fields, in the normal form.
    pub spec: Value,
    /// Whether it asks consul-k8s to run a gateway for it, or to mount a Secret there.
    pub configures_gateway_pods: bool,
    pub status: Status,
    faults: Vec<Fault>,
}

impl Resource {
    /// Never fails: what is wrong with `object` is among its [`Self::mistakes`].
    pub fn read(kind: Kind, metadata: Meta, object: &Value) -> Self {
        let written = &object["spec"];
        let Normalized { value: spec, mut faults } = shape::normalize(specs::of(kind), written, Author::User);
        for key in object.as_object().into_iter().flat_map(|members| members.keys()) {
            if !TOP_LEVEL_FIELDS.contains(&key.as_str()) {
                faults.push(shape::unknown_field(key, TOP_LEVEL_FIELDS.into_iter(), &Path::default()));
            }
        }
        let entry_name = entry_name(kind, &metadata, written);
        // A misspelt field is also a missing one, and one mistake should draw one finding.
        if faults.is_empty() {
            faults.extend(fault_in_name(kind, &entry_name));
            faults.extend(validate::faults(kind, &entry_name, &spec));
        }

        let has_secret = items(&written["services"]).iter().any(|service| service["secretRef"]["name"].is_string());
        Self {
            kind,
            metadata,
            generation: object["metadata"]["generation"].as_i64().unwrap_or(0),
            created: object["metadata"]["creationTimestamp"].as_str().unwrap_or_default().into(),
            finalizers: Deserialize::deserialize(&object["metadata"]["finalizers"]).unwrap_or_default(),
            entry_name,
            spec,
            configures_gateway_pods: written["deployment"]["enabledDeployment"] == true || has_secret,
            status: Status::deserialize(&object["status"]).unwrap_or_default(),
            faults,
        }
    }

    pub fn key(&self) -> EntryKey {
        EntryKey::new(self.kind, &self.entry_name)
    }

    /// Names it in a message, such as `ServiceRouter shop/api`.
    pub fn describe(&self) -> String {
        format!("{} {}", self.kind.name(), self.metadata.path())
    }

    pub fn place(&self, pointer: &str) -> Place {
        Place::object(self.kind.name(), &self.metadata, pointer)
    }

    /// Where it names its entry.
    pub fn place_of_name(&self) -> Place {
        self.place(if self.kind == Kind::ServiceIntentions { "/spec/destination/name" } else { "/metadata/name" })
    }

    pub(crate) fn parts(&self) -> Part<'_> {
        Part::spec(&self.spec)
    }

    pub fn asks_to_migrate(&self) -> bool {
        self.metadata.annotation(MIGRATE) == Some("true")
    }

    /// With this annotation it takes over intentions that were written by hand, if it keeps all of them.
    pub fn asks_to_add(&self) -> bool {
        self.metadata.annotation(keys::ADD_TO_ENTRY) == Some("true")
    }

    pub fn has_owned_its_entry(&self) -> bool {
        self.status.owned_entry.as_deref() == Some(self.key().name())
    }

    pub fn has_their_finalizer(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == FINALIZER)
    }

    /// Without that, Consul cannot even be asked for the entry.
    pub fn has_valid_entry_name(&self) -> bool {
        fault_in_name(self.kind, &self.entry_name).is_none()
    }

    pub fn is_being_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_valid(&self) -> bool {
        self.faults.is_empty()
    }

    /// What is wrong with it, whatever other resources there are.
    pub fn mistakes(&self) -> impl Iterator<Item = Finding> {
        self.faults.iter().map(|fault| self.finding(Code::InvalidResource, fault))
    }

    pub(crate) fn finding(&self, code: Code, Fault { path, problem, fix }: &Fault) -> Finding {
        let message = format!("in {}, {} {problem}", self.describe(), path.shown);
        Finding::new(code, message, fix).at([self.place(&path.pointer)])
    }

    /// Why its namespace may not write its entry.
    pub fn trespass(&self, config: &Config) -> Option<Finding> {
        let namespace = &self.metadata.namespace;
        let writers = writers_of(&self.key(), config)?;
        if writers.contains(namespace) {
            return None;
        }
        let value = match config.consul.owners_of(&self.entry_name) {
            Some(_) if self.kind.is_of_a_service() => format!("consul.serviceNamespaces.{}", self.entry_name),
            _ => "customResources.operatorNamespaces".into(),
        };
        let message = format!(
            "{} is not applied, as only [{}] may write the entry {}",
            self.describe(),
            writers.join(", "),
            quoted(&self.key().to_string())
        );
        let fix = format!("move it to one of those namespaces, or add {namespace} to the chart value {value}");
        Some(Finding::new(Code::NameNotAllowed, message, fix).at([self.place_of_name()]))
    }

    /// The finding of a resource whose entry is `holder`'s.
    pub fn duplicate_of(&self, holder: &Self) -> Finding {
        let entry = quoted(&self.key().to_string());
        let message = format!(
            "{} is not applied, as {} stands for the same entry, {entry}\nConsul knows nothing of Kubernetes' namespaces",
            self.describe(),
            holder.describe()
        );
        Finding::new(Code::DuplicateEntry, message, "join the two into one resource, and delete the other")
            .at([self.place_of_name(), holder.place_of_name()])
    }

    /// The finding of a manifest that replaces a different one of its own name.
    pub fn written_twice(&self) -> Finding {
        let message = format!("{} is in the input twice, and the second replaces the first whole", self.describe());
        Finding::new(Code::DuplicateEntry, message, "join the two into one resource").at([self.place("/metadata/name")])
    }

    pub fn gateway_pods_are_not_run(&self) -> Option<Finding> {
        if !self.configures_gateway_pods {
            return None;
        }
        let message = format!(
            "{} asks for a gateway's Deployment or Secret, and Moorline writes only its config entry",
            self.describe()
        );
        let fix = "run the gateway yourself, or keep consul-k8s for it; see docs/migrating.md";
        Some(Finding::new(Code::UnsupportedKey, message, fix).at([self.place("/spec/deployment")]))
    }
}

/// The namespaces that alone may write an entry. This is `None` where any may.
pub(super) fn writers_of<'a>(key: &EntryKey, config: &'a Config) -> Option<&'a [String]> {
    if config.consul.service_namespaces.is_empty() {
        return None;
    }
    // Consul reads any name with a `*` that it takes as standing for other services too.
    let is_mesh_wide = !key.kind.is_of_a_service() || key.name().contains('*');
    if is_mesh_wide { Some(&config.custom_resources.operator_namespaces) } else { config.consul.owners_of(key.name()) }
}

fn entry_name(kind: Kind, metadata: &Meta, spec: &Value) -> String {
    let name = match kind {
        Kind::ServiceIntentions => spec["destination"]["name"].as_str().unwrap_or_default(),
        Kind::TerminatingGateway => {
            spec["deployment"]["gatewayName"].as_str().filter(|name| !name.is_empty()).unwrap_or(&metadata.name)
        }
        _ => &metadata.name,
    };
    name.into()
}

fn fault_in_name(kind: Kind, name: &str) -> Option<Fault> {
    /// A resource's own name may be no longer.
    const LONGEST: usize = 253;
    let path = match kind {
        Kind::ServiceIntentions => Path::spec().field("destination").field("name"),
        Kind::TerminatingGateway => Path::spec().field("deployment").field("gatewayName"),
        _ => Path::default().field("metadata").field("name"),
    };
    if let Some(only) = kind.only_name()
        && name != only
    {
        let problem = format!("is {}, but Consul has just one entry of this kind", quoted(name));
        return Some(path.fault(problem, format!("name the resource {only}")));
    }
    if name.is_empty() {
        return Some(path.fault("is missing or empty", "set this field"));
    }
    // Other names could not be told from a path in Consul's URLs.
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
    let is_a_name = name.len() <= LONGEST && name.chars().all(is_allowed) && !name.starts_with('.');
    if !is_a_name && name != "*" {
        let fix = format!("write * alone, or up to {LONGEST} of A-Z, a-z, 0-9, '-', '_' and '.'");
        return Some(path.fault(format!("is {}, which is no service's name", quoted(name)), fix));
    }
    None
}
