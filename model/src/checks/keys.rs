//! Keys that are misspelt, misplaced or not acted on.

use super::accept;
use crate::{
    config::Config,
    contract::keys::{self, CONSUL_PREFIX},
    finding::{Code, Finding, Place},
    kubernetes::{
        Meta, Service,
        workload::{Kind, Workload},
    },
    registration::sync,
    text::{json::pointer, quoting::quoted, value},
};

/// consul-k8s writes these keys on pods for its own use.
const WRITTEN_BY_CONSUL_K8S: [&str; 5] =
    ["config-checksum", "connect-k8s-version", "consul-k8s-version", "original-pod", "mesh-inject-status"];
/// Kubernetes allows a key 317 bytes, and the cost of comparing one grows with its length.
const MAX_KEY_LENGTH: usize = 320;
/// A key that is at most this many edits from a known one is taken for a typo of it.
const MAX_EDITS: usize = 3;
/// Finding the nearest known key is slow, so an object gets that for only this many of its keys.
const MAX_SUGGESTIONS: usize = 16;

/// One label or one annotation of an object.
#[derive(Clone, Copy)]
struct Pair<'a> {
    key: &'a str,
    text: &'a str,
    is_label: bool,
}

impl<'a> Pair<'a> {
    /// The annotations, and then the labels.
    fn all(meta: &'a Meta) -> impl Iterator<Item = Self> {
        let annotations = meta.annotations.iter().map(|(key, text)| Self { key, text, is_label: false });
        let labels = meta.labels.iter().map(|(key, text)| Self { key, text, is_label: true });
        annotations.chain(labels)
    }

    fn pointer(self) -> String {
        pointer(if self.is_label { "/metadata/labels" } else { "/metadata/annotations" }, self.key)
    }
}

fn is_known(key: &str) -> bool {
    keys::is_read_on_pods(key)
        || key == keys::ACCEPT
        || keys::is_unsupported(key)
        || keys::ON_SERVICES.contains(&key)
        || key.strip_prefix(CONSUL_PREFIX).is_some_and(|name| WRITTEN_BY_CONSUL_K8S.contains(&name))
}

/// Every key that a user may have meant.
fn known_keys() -> Vec<String> {
    let ours =
        [keys::ON_PODS, keys::FOR_DATAPLANE, keys::ON_SERVICES, &keys::katalog::PER_NAME, &keys::katalog::OTHERS];
    let mut known: Vec<String> = ours.concat().into_iter().map(String::from).collect();
    known.push(keys::ACCEPT.into());
    known.extend(keys::UNSUPPORTED.iter().map(|name| format!("{CONSUL_PREFIX}{name}")));
    known
}

fn without_prefix(key: &str) -> &str {
    key.rsplit('/').next().unwrap_or_default()
}

/// Looks for typos in the keys of one object.
#[derive(Default)]
struct Spelling {
    suggestions: usize,
}

impl Spelling {
    /// Finds a key under one of our prefixes that means nothing, or a known name under a prefix that is nearly right.
    fn check(&mut self, key: &str) -> Option<Finding> {
        if is_known(key) || key.len() > MAX_KEY_LENGTH {
            return None;
        }
        let lower = key.to_ascii_lowercase();
        if !["consul", "hashi", "moorline", "katalog"].iter().any(|word| lower.contains(word)) {
            return None;
        }

        let has_our_prefix = keys::has_our_prefix(key);
        let fix = if self.suggestions < MAX_SUGGESTIONS {
            self.suggestions += 1;
            suggest(&lower, has_our_prefix)?
        } else if has_our_prefix {
            "remove it, or correct it; docs/annotations.md lists the keys that work".into()
        } else {
            return None;
        };
        Some(Finding::new(Code::UnknownKey, format!("{} is no known key, so it has no effect", quoted(key)), fix))
    }
}

/// The fix for an unknown key in lower case. It is `None` for a key that is not meant for us.
fn suggest(lower: &str, has_our_prefix: bool) -> Option<String> {
    let edits_to = |known: &str| {
        // Each byte of difference in length takes an edit.
        let may_be_near = lower.len().abs_diff(known.len()) <= MAX_EDITS;
        let as_a_whole = if may_be_near { strsim::osa_distance(lower, known) } else { usize::MAX };
        if !has_our_prefix {
            return as_a_whole;
        }
        // The right name may stand under another of our prefixes.
        as_a_whole.min(strsim::osa_distance(without_prefix(lower), without_prefix(known)))
    };
    let nearest = known_keys().into_iter().min_by_key(|known| edits_to(known))?;
    if edits_to(&nearest) <= MAX_EDITS {
        Some(format!("write:\n  {nearest}"))
    } else if has_our_prefix {
        Some(format!("remove it, or correct it; the nearest known key is:\n  {nearest}"))
    } else {
        None
    }
}

fn unsupported(key: &str) -> Finding {
    let message = format!("{key} is a key of consul-k8s that Moorline does not act on");
    Finding::new(Code::UnsupportedKey, message, "remove it; docs/annotations.md lists the keys that work")
}

/// Whether users set `key` as an annotation of a pod, and the workload's template does not have it there.
fn is_missing_from_template(workload: &Workload, key: &str) -> bool {
    let is_written_by_us = key == keys::STATUS || key == keys::MANAGED_BY;
    keys::is_read_on_pods(key) && !is_written_by_us && !workload.template.metadata.annotations.contains_key(key)
}

fn move_to_template(workload: &Workload, pair: Pair<'_>) -> String {
    let pointer = format!("{}/metadata/annotations", workload.kind.template());
    let path = pointer.trim_start_matches('/').replace('/', ".");
    format!("put it under {path}:\n  {}: {}", pair.key, quoted(pair.text))
}

pub fn on_workload(workload: &Workload, is_injected: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut spelling = Spelling::default();
    for pair in Pair::all(&workload.template.metadata) {
        if let Some(finding) = check_on_template(workload, pair, is_injected, &mut spelling) {
            findings.push(finding.at([Place::Pod(pair.pointer())]));
        }
    }
    if workload.kind == Kind::Pod {
        return findings;
    }
    for pair in Pair::all(&workload.metadata) {
        if is_missing_from_template(workload, pair.key) {
            let message =
                format!("{} is on the {} itself, where it has no effect on its pods", pair.key, workload.kind.name());
            let finding = Finding::new(Code::MisplacedKey, message, move_to_template(workload, pair));
            findings.push(finding.at([Place::Workload(pair.pointer())]));
        } else if pair.key == keys::ACCEPT {
            findings.extend(accept::mistake_in(pair.text).map(|found| found.at([Place::Workload(pair.pointer())])));
        }
    }
    findings
}

fn check_on_template(
    workload: &Workload,
    pair: Pair<'_>,
    is_injected: bool,
    spelling: &mut Spelling,
) -> Option<Finding> {
    let key = pair.key;
    if key == keys::ACCEPT {
        accept::mistake_in(pair.text)
    } else if keys::ON_SERVICES.contains(&key) {
        let fix = if key == keys::SERVICE_IGNORE {
            format!(
                "put it on the Service to ignore, or choose the pod's Service with:\n  {}: NAME",
                keys::KUBERNETES_SERVICE
            )
        } else {
            "put it on the Service".into()
        };
        Some(Finding::new(Code::MisplacedKey, format!("{key} is on a pod, but is read only on Services"), fix))
    } else if pair.is_label && is_missing_from_template(workload, key) {
        let message = format!("{key} is a label here, but is read only as an annotation");
        Some(Finding::new(Code::MisplacedKey, message, move_to_template(workload, pair)))
    } else if keys::is_unsupported(key) {
        // On a pod that we leave alone, it may be meant for consul-k8s.
        if is_injected { Some(unsupported(key)) } else { None }
    } else {
        spelling.check(key)
    }
}

fn only_on_pods(key: &str, holder: &str) -> Finding {
    let message = format!("{key} is on {holder}, but is read only on pods");
    Finding::new(Code::MisplacedKey, message, "put it into the pod template's annotations")
}

pub fn on_namespace(namespace: &Meta, config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut spelling = Spelling::default();
    for pair in Pair::all(namespace) {
        if let Some(finding) = check_on_namespace(namespace, pair.key, config, &mut spelling) {
            findings.push(finding.at([Place::object("Namespace", namespace, &pair.pointer())]));
        }
    }
    findings
}

fn check_on_namespace(namespace: &Meta, key: &str, config: &Config, spelling: &mut Spelling) -> Option<Finding> {
    let is_in_selector = config.connect_inject.namespace_selector.keys().any(|selected| selected == key);
    if keys::ON_NAMESPACES.contains(&key) || is_in_selector {
        return None;
    }
    if keys::is_read_on_pods(key) {
        return Some(only_on_pods(key, &format!("Namespace {}", namespace.name)));
    }
    // Any label that is not nearly one of ours may be there for some injector's selector.
    let is_nearly_ours = keys::ON_NAMESPACES.iter().any(|known| strsim::osa_distance(key, known) <= 2);
    if is_nearly_ours { spelling.check(key) } else { None }
}

pub fn on_service(service: &Service, config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut spelling = Spelling::default();
    for pair in Pair::all(&service.metadata) {
        if let Some(finding) = check_on_service(service, pair, &mut spelling) {
            findings.push(finding.at([Place::object("Service", &service.metadata, &pair.pointer())]));
        }
    }
    findings.extend(sync::read(service, config).findings);
    findings.retain(|finding| !accept::is_accepted(finding, None, |_, _, _| Some(&service.metadata)));
    findings
}

fn check_on_service(
    service: &Service,
    Pair { key, text, is_label }: Pair<'_>,
    spelling: &mut Spelling,
) -> Option<Finding> {
    let name = service.name();
    let is_read_here = keys::ON_SERVICES.contains(&key) || key == keys::TAGS || key.starts_with(keys::META_PREFIX);
    if key == keys::SERVICE_IGNORE {
        let expected = value::boolean(text).err()?;
        let message =
            format!("{key} is {} on Service {name}, which therefore counts: expected {expected}", quoted(text));
        Some(Finding::new(Code::IneffectiveIgnore, message, format!("write:\n  {key}: \"true\"")))
    } else if key == keys::ACCEPT {
        accept::mistake_in(text)
    } else if key == keys::CLUSTER {
        // Catalog sync marks the Services that it creates with this.
        None
    } else if is_read_here {
        if !is_label || service.metadata.annotation(key).is_some() {
            return None;
        }
        let message = format!("{key} is a label on Service {name}, but is read only as an annotation");
        let fix = format!("put it under metadata.annotations:\n  {key}: {}", quoted(text));
        Some(Finding::new(Code::MisplacedKey, message, fix))
    } else if keys::is_read_on_pods(key) {
        Some(only_on_pods(key, &format!("Service {name}")))
    } else if keys::is_unsupported(key) {
        Some(unsupported(key))
    } else {
        spelling.check(key)
    }
}

/// Warns of Envoy's annotations on a pod with Moorline's sidecar.
pub(crate) fn for_dataplane_only(pod: &Meta) -> Vec<Finding> {
    let mut findings = Vec::new();
    for key in keys::FOR_DATAPLANE {
        if pod.annotation(key).is_some() {
            let message = format!("{key} has no effect on Moorline's sidecar");
            let fix = format!("remove it, or use Envoy:\n  {}: dataplane", keys::SIDECAR);
            findings.push(Finding::new(Code::UnsupportedKey, message, fix).at([Place::annotation(key)]));
        }
    }
    findings
}
