//! Warnings that take more than one workload to see.

use crate::{
    contract::keys,
    finding::{Code, Finding, Place},
    kubernetes::{Service, workload::Workload},
    text::{json::pointer, quoting::quoted},
};

fn is_typo_of(left: &str, right: &str) -> bool {
    let (left, right) = (left.to_ascii_lowercase(), right.to_ascii_lowercase());
    strsim::damerau_levenshtein(&left, &right) <= if left.len().min(right.len()) < 6 { 1 } else { 2 }
}

/// For a Service that selects nothing, and misses this workload by one label.
pub fn near_miss(workload: &Workload, service: &Service, lacks_a_service: bool) -> Option<Finding> {
    let (selector, labels) = (service.selector()?, &workload.template.metadata.labels);
    let mut missed = selector.iter().filter(|(key, value)| labels.get(*key) != Some(value));
    let (key, wanted) = missed.next().filter(|_| missed.next().is_none())?;
    let same_key = labels.get_key_value(key);
    let same_value = labels.iter().find(|(own, value)| *value == wanted && !selector.contains_key(*own));
    let is_typo = same_key.is_some_and(|(_, value)| is_typo_of(value, wanted))
        || same_value.is_some_and(|(own, _)| is_typo_of(own, key));
    let is_likely = lacks_a_service && (selector.len() > 1 || same_value.is_some());
    if !is_typo && !is_likely && service.name() != workload.name() {
        return None;
    }
    let (has, fix) = match same_key.or(same_value) {
        Some((own, value)) => {
            (format!("{own}={value}"), format!("in the Service's selector, write:\n  {own}: {}", quoted(value)))
        }
        None => ("no such label".into(), format!("add to the pod template's labels:\n  {key}: {}", quoted(wanted))),
    };
    let message = format!(
        "Service {} misses this pod by one label: it asks for {key}={wanted}, and the pod has {has}",
        service.name()
    );
    let place = Place::object("Service", &service.metadata, &pointer("/spec/selector", key));
    Some(Finding::new(Code::SelectorNearMiss, message, fix).at([place, Place::Pod("/metadata/labels".into())]))
}

/// `others`: further namespaces whose pods hold `name`.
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
