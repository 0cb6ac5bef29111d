//! Resolvers that fail over to each other's subsets. Consul lets none of them be the first to come or to go, unless one
//! does without its failover for a moment.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    kind::{EntryKey, Kind},
    validate::Part,
};

/// The resolver `key` without its redirect and its failover, if it is on such a cycle. `spec_of` gives the specs of the
/// resolvers that are all coming, or all going.
pub fn broken_at<'a>(key: &EntryKey, spec_of: impl Fn(&EntryKey) -> Option<&'a Value>) -> Option<Value> {
    let own = spec_of(key).filter(|_| key.kind == Kind::ServiceResolver)?;
    let mut to_visit = needs_subsets_of(own);
    to_visit.retain(|other| other != key);
    let mut visited = HashSet::new();
    while let Some(other) = to_visit.pop() {
        if other == *key {
            let mut alone = own.as_object()?.clone();
            alone.retain(|field, _| field != "failover" && field != "redirect");
            return Some(alone.into());
        }
        if let Some(spec) = spec_of(&other)
            && visited.insert(other)
        {
            to_visit.extend(needs_subsets_of(spec));
        }
    }
    None
}

fn needs_subsets_of(spec: &Value) -> Vec<EntryKey> {
    let targets = Part::spec(spec).targets().into_iter();
    let in_other_services = targets.filter(|target| target.has("service") && target.has("serviceSubset"));
    in_other_services.map(|target| EntryKey::new(Kind::ServiceResolver, target.text("service"))).collect()
}
