//! Warnings that take more than one workload to see.

use crate::{
    contract::keys,
    finding::{Code, Finding, Place},
    kubernetes::{Service, workload::Workload},
    text::{json::pointer, quoting::quoted},
};

/// A word of under six letters may differ by one edit, and a longer one by two.
pub fn is_typo_of(left: &str, right: &str) -> bool {
    let allowed_edits = if left.len().min(right.len()) < 6 { 1 } else { 2 };
    strsim::damerau_levenshtein(&left.to_ascii_lowercase(), &right.to_ascii_lowercase()) <= allowed_edits
}

/// Warns of a Service that selects nothing, and misses this workload by one label.
pub fn near_miss(workload: &Workload, service: &Service, lacks_a_service: bool) -> Option<Finding> {
    let selector = service.selector()?;
    let labels = &workload.template.metadata.labels;
    let missed: Vec<_> = selector.iter().filter(|(key, value)| labels.get(*key) != Some(value)).collect();
    let [(key, wanted)] = missed[..] else { return None };

    let with_same_key = labels.get_key_value(key);
    let with_same_value = labels.iter().find(|(own_key, value)| *value == wanted && !selector.contains_key(*own_key));
    let has_typo_in_value = with_same_key.is_some_and(|(_, value)| is_typo_of(value, wanted));
    let has_typo_in_key = with_same_value.is_some_and(|(own_key, _)| is_typo_of(own_key, key));
    // Any Service with a single label in its selector misses every other workload by one label.
    let has_more_in_common = selector.len() > 1 || with_same_value.is_some();
    let is_meant_for_it = has_typo_in_value
        || has_typo_in_key
        || service.name() == workload.name()
        || (lacks_a_service && has_more_in_common);
    if !is_meant_for_it {
        return None;
    }

    let has;
    let fix;
    if let Some((own_key, value)) = with_same_key.or(with_same_value) {
        has = format!("{own_key}={value}");
        fix = format!("in the Service's selector, write:\n  {own_key}: {}", quoted(value));
    } else {
        has = "no such label".into();
        fix = format!("add to the pod template's labels:\n  {key}: {}", quoted(wanted));
    }
    let message = format!(
        "Service {} misses this pod by one label: it asks for {key}={wanted}, and the pod has {has}",
        service.name()
    );
    let place = Place::object("Service", &service.metadata, &pointer("/spec/selector", key));
    Some(Finding::new(Code::SelectorNearMiss, message, fix).at([place, Place::Pod("/metadata/labels".into())]))
}

/// `others` are the further namespaces whose pods hold `name`.
pub fn shared_name(workload: &Workload, name: &str, others: &[&str]) -> Finding {
    let own = &workload.metadata.namespace;
    let message = format!(
        "the Consul name {} is also used from namespace {}; Consul has one name space, so callers reach the pods of \
         both",
        quoted(name),
        others.join(", ")
    );
    Finding::new(
        Code::SharedName,
        message,
        format!("unless they are one service, name this one apart:\n  {}: {name}-{own}", keys::SERVICE),
    )
}
