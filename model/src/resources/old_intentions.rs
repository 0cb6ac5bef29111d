//! ServiceIntentions on a Consul before 1.9, which has one record for each source and destination in place of an entry.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    entry::{Entry, Mark, Writer},
    kind::Kind,
    resource::{MIGRATE, Resource},
    status::{Outcome, reason},
};
use crate::{
    finding::{Code, Finding},
    text::{json::or_default, quoting::quoted},
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Intention {
    #[serde(rename = "ID")]
    pub id: String,
    pub source_name: String,
    pub destination_name: String,
    pub action: String,
    pub description: String,
    #[serde(deserialize_with = "or_default")]
    pub meta: BTreeMap<String, String>,
    pub modify_index: u64,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Create(Value),
    Update { id: String, body: Value },
    Delete { id: String },
}

/// The entry with all of `intentions`, and with the destination and the meta of `first`.
fn entry_of(first: &Intention, intentions: &[&Intention]) -> Entry {
    let mut sources = Vec::new();
    for Intention { source_name, action, description, .. } in intentions {
        sources.push(json!({"Name": source_name, "Action": action, "Description": description}));
    }
    Entry::read(
        Kind::ServiceIntentions,
        &json!({"Name": first.destination_name, "Sources": sources, "Meta": first.meta}),
    )
}

/// The entry with all the intentions toward one destination, whoever has written them. It has a writer only if each has.
pub fn whole_entry(intentions: &[Intention]) -> Option<Entry> {
    let first = intentions.iter().min_by_key(|intention| !entry_of(intention, &[]).has_no_writer())?;
    Some(entry_of(first, &intentions.iter().collect::<Vec<_>>()))
}

/// The intentions toward one destination, seen by the resource that stands for them, if there is one.
pub struct Toward<'a> {
    pub intentions: &'a [Intention],
    pub resource: Option<&'a Resource>,
    pub writer: &'a Writer,
}

impl Toward<'_> {
    /// Each record is an object of its own, so one that is unmarked and has a source of its own is someone else's.
    fn is_concerned(&self, intention: &Intention) -> bool {
        let is_named = self.resource.is_some_and(|resource| {
            let mut sources = resource.spec["sources"].as_array().into_iter().flatten();
            sources.any(|source| source["name"] == intention.source_name.as_str())
        });
        is_named || self.is_marked(intention)
    }

    fn is_marked(&self, intention: &Intention) -> bool {
        matches!(self.writer.mark_in(&intention.meta), Mark::Ours | Mark::ConsulK8s)
    }

    fn concerned(&self) -> Vec<&Intention> {
        self.intentions.iter().filter(|intention| self.is_concerned(intention)).collect()
    }

    /// The entry that a newer Consul would have for them. It is marked as ours only if all of them are.
    pub fn as_entry(&self) -> Option<Entry> {
        let concerned = self.concerned();
        let least_ours = concerned.iter().min_by_key(|intention| match self.writer.mark_in(&intention.meta) {
            Mark::Others(_) => 0,
            Mark::None => 1,
            Mark::ConsulK8s => 2,
            Mark::Ours => 3,
        })?;
        Some(entry_of(least_ours, &concerned))
    }

    /// Tells of the intentions that others have added beside the resource's.
    pub fn others_beside(&self) -> Option<Finding> {
        let resource = self.resource?;
        let other = self.intentions.iter().find(|intention| !self.is_concerned(intention))?;
        let message = format!(
            "beside {}, Consul has someone else's intention from {}, which is left alone",
            resource.describe(),
            quoted(&other.source_name)
        );
        Some(Finding::new(Code::EntryNotOurs, message, "remove it from Consul, or add it to the resource"))
    }

    /// The refusal of an edit that adds a source for which someone else has an intention. Without an edit, an unmarked
    /// intention is one of ours that was changed behind our back.
    pub fn in_the_way(&self) -> Option<Outcome> {
        let resource = self.resource?;
        if resource.status.is_synced_at(resource.generation) || resource.asks_to_migrate() {
            return None;
        }
        let is_taken_over = |intention: &Intention| {
            let entry = entry_of(intention, &[intention]);
            resource.asks_to_add() && entry.has_no_writer() && entry.is_part_of(resource)
        };
        let other =
            self.concerned().into_iter().find(|intention| !self.is_marked(intention) && !is_taken_over(intention))?;
        let message = format!(
            "{} is not applied, as Consul has someone else's intention from {}",
            resource.describe(),
            quoted(&other.source_name)
        );
        let fix = format!("remove that from Consul, or give the resource the annotation {MIGRATE}: \"true\"");
        Some(Outcome::failed(reason::EXTERNALLY_MANAGED, Finding::new(Code::EntryNotOurs, message, fix)))
    }

    /// The changes that make Consul agree with the resource, or remove our intentions if there is none. They cannot be
    /// made at once, so those that close come first: no call that is denied both before and after passes in between.
    pub fn changes(&self) -> Vec<Change> {
        let mut stored: BTreeMap<&str, &Intention> =
            self.concerned().into_iter().map(|intention| (intention.source_name.as_str(), intention)).collect();
        let mut closing = Vec::new();
        let mut opening = Vec::new();

        for source in self.resource.map(|resource| resource.parts().each("sources")).unwrap_or_default() {
            let destination = self.resource.map_or("", |resource| &resource.entry_name);
            let action = source.text("action");
            let body = json!({
                "SourceName": source.text("name"),
                "DestinationName": destination,
                "SourceType": "consul",
                "Action": action,
                "Description": source.text("description"),
                "Meta": self.writer.meta(),
            });
            let change = match stored.remove(source.text("name")) {
                None => Change::Create(body),
                Some(old) => {
                    let is_right = old.action == action
                        && old.description == source.text("description")
                        && old.destination_name == destination
                        && self.is_marked(old);
                    if is_right {
                        continue;
                    }
                    Change::Update { id: old.id.clone(), body }
                }
            };
            if action == "deny" { closing.push(change) } else { opening.push(change) }
        }
        for surplus in stored.into_values() {
            let change = Change::Delete { id: surplus.id.clone() };
            if surplus.action == "deny" { opening.push(change) } else { closing.push(change) }
        }
        closing.into_iter().chain(opening).collect()
    }
}

/// The refusal of a resource that has more than such records can hold. `servers` names that Consul.
pub fn beyond_the_old_api(resource: &Resource, servers: &str) -> Option<Outcome> {
    let spec = resource.parts();
    let mut newer_fields = vec![spec.field("jwt")];
    for source in spec.each("sources") {
        newer_fields.extend(["permissions", "peer", "samenessGroup"].map(|name| source.field(name)));
    }
    let newer = newer_fields.into_iter().find(|part| !part.value.is_null())?;
    let problem = format!("is more than the intentions of {servers} can hold, so none of the resource is applied");
    let fault = newer.path.fault(problem, "upgrade Consul, or give each source just a name and an action");
    Some(Outcome::failed(reason::CONSUL_ERROR, resource.finding(Code::NotSynced, &fault)))
}
