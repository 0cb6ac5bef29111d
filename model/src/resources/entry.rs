//! A config entry as Consul has it: whose it is, and where it differs from a resource.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    fault::Path,
    kind::{EntryKey, Kind},
    resource::Resource,
    shape::{self, Author},
    specs,
};
use crate::consul::catalog::{ClusterId, meta};

/// consul-k8s marks its entries with these two, and takes any for its own that has its datacenter in the second.
const SOURCE: &str = "external-source";
const SOURCE_DATACENTER: &str = "consul.hashicorp.com/source-datacenter";

/// The installation that writes entries.
#[derive(Clone, Debug)]
pub struct Writer {
    pub cluster: ClusterId,
    pub datacenter: String,
}

/// Whom an entry's meta names as its writer.
#[derive(Clone, Debug, PartialEq)]
pub enum Mark {
    Ours,
    /// A consul-k8s in our datacenter.
    ConsulK8s,
    /// This holds the words for that writer.
    Others(String),
    None,
}

impl Writer {
    /// consul-k8s's own meta, so that it can take the entry back, and the cluster, which that meta does not tell.
    pub fn meta(&self) -> Value {
        json!({SOURCE: "kubernetes", SOURCE_DATACENTER: self.datacenter, meta::CLUSTER: self.cluster.to_string()})
    }

    pub fn mark_in(&self, meta: &BTreeMap<String, String>) -> Mark {
        match (meta.get(meta::CLUSTER), meta.get(SOURCE_DATACENTER)) {
            (Some(cluster), _) if *cluster != self.cluster.to_string() => {
                Mark::Others(format!("the Moorline of cluster {}", cluster.escape_debug()))
            }
            (_, Some(datacenter)) if *datacenter != self.datacenter => {
                Mark::Others(format!("a cluster in the datacenter {}", datacenter.escape_debug()))
            }
            (None, None) => Mark::None,
            (None, Some(_)) => Mark::ConsulK8s,
            (Some(_), _) => Mark::Ours,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub kind: Kind,
    pub name: String,
    /// Its `ModifyIndex`, for check-and-set.
    pub index: u64,
    pub meta: BTreeMap<String, String>,
    /// Its fields, in the normal form.
    pub spec: Value,
    /// A field that it has set, and that no resource can have.
    pub other_field: Option<String>,
}

impl Entry {
    pub fn read(kind: Kind, stored: &Value) -> Self {
        let normalized = shape::normalize(specs::of(kind), stored, Author::Consul);
        Self {
            kind,
            // The mesh entry has no name of its own.
            name: stored["Name"].as_str().or(kind.only_name()).unwrap_or_default().into(),
            index: stored["ModifyIndex"].as_u64().unwrap_or(0),
            meta: Deserialize::deserialize(&stored["Meta"]).unwrap_or_default(),
            spec: normalized.value,
            other_field: normalized.faults.into_iter().next().map(|fault| fault.path.shown),
        }
    }

    pub fn key(&self) -> EntryKey {
        EntryKey::new(self.kind, &self.name)
    }

    /// Whether its meta names no installation, as is so for one that was written with Consul's own tools.
    pub fn has_no_writer(&self) -> bool {
        !self.meta.contains_key(meta::CLUSTER) && !self.meta.contains_key(SOURCE_DATACENTER)
    }

    /// Whether these are intentions that `resource` has too, unchanged, beside sources of its own.
    pub fn is_part_of(&self, resource: &Resource) -> bool {
        let (wanted, stored) = (by_source(&resource.spec), by_source(&self.spec));
        let is_kept = |(name, source): (&String, &Value)| wanted["sources"][name] == *source;
        self.kind == Kind::ServiceIntentions
            && self.name == resource.entry_name
            && self.other_field.is_none()
            && wanted["jwt"] == stored["jwt"]
            && stored["sources"].as_object().into_iter().flatten().all(is_kept)
    }

    /// The first field of `resource` that this entry has otherwise.
    pub fn difference_from(&self, resource: &Resource) -> Option<String> {
        if self.name != resource.entry_name {
            return Some("the case of its name".into());
        }
        if self.kind == Kind::ServiceIntentions {
            // Consul sorts the sources by their precedence.
            let path = difference(&by_source(&resource.spec), &by_source(&self.spec), Path::spec())?;
            return Some(path.shown);
        }
        difference(&resource.spec, &self.spec, Path::spec()).map(|path| path.shown)
    }
}

/// The body with which Consul is given an entry. `spec` is in the normal form.
pub fn body(kind: Kind, name: &str, spec: &Value, meta: Option<Value>) -> Value {
    let mut body = spec.clone();
    body["Kind"] = kind.in_consul().into();
    if kind != Kind::Mesh {
        body["Name"] = name.into();
    }
    if let Some(meta) = meta {
        body["Meta"] = meta;
    }
    body
}

/// The intentions with their sources as a map.
fn by_source(spec: &Value) -> Value {
    let mut sources = serde_json::Map::new();
    for source in spec["sources"].as_array().into_iter().flatten() {
        let names = ["peer", "samenessGroup", "name"].iter().filter_map(|field| source[field].as_str());
        sources.insert(names.collect::<Vec<_>>().join("/"), source.clone());
    }
    json!({"sources": sources, "jwt": spec["jwt"]})
}

fn difference(wanted: &Value, stored: &Value, path: Path) -> Option<Path> {
    match (wanted, stored) {
        (Value::Object(left), Value::Object(right)) => {
            let keys: BTreeSet<&String> = left.keys().chain(right.keys()).collect();
            keys.into_iter().find_map(|key| difference(&wanted[key], &stored[key], path.field(key)))
        }
        (Value::Array(left), Value::Array(right)) if left.len() == right.len() => {
            (0..left.len()).find_map(|index| difference(&left[index], &right[index], path.item(index)))
        }
        // In a free-form object, Consul replaces a list of one item with that item.
        (Value::Array(left), _) if left.len() == 1 => difference(&left[0], stored, path),
        (Value::Number(left), Value::Number(right)) if left.as_f64() == right.as_f64() => None,
        _ if wanted == stored => None,
        _ => Some(path),
    }
}
