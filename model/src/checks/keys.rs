//! Keys that are misspelt, misplaced or not acted on.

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

/// What consul-k8s writes on pods for its own use.
const THEIR_MARKS: [&str; 4] = ["connect-k8s-version", "consul-k8s-version", "original-pod", "mesh-inject-status"];

fn is_known(key: &str) -> bool {
    keys::is_read_on_pods(key)
        || keys::is_unsupported(key)
        || keys::ON_SERVICES.contains(&key)
        || key.strip_prefix(CONSUL_PREFIX).is_some_and(|name| THEIR_MARKS.contains(&name))
}

/// A key under one of our prefixes that means nothing, or a known name under a prefix that is nearly right.
fn misspelt(key: &str, place: impl FnOnce() -> Place) -> Option<Finding> {
    let lower = Some(key).filter(|key| !is_known(key) && key.len() <= 320)?.to_ascii_lowercase();
    if !["consul", "hashi", "moorline", "katalog"].iter().any(|word| lower.contains(word)) {
        return None;
    }
    let name = |key: &str| key.rsplit('/').next().unwrap_or_default().to_owned();
    let distance = |known: &String| {
        let whole = strsim::damerau_levenshtein(&lower, known);
        if keys::is_relevant(key) { whole.min(strsim::damerau_levenshtein(&name(&lower), &name(known))) } else { whole }
    };
    let ours =
        [keys::ON_PODS, keys::FOR_DATAPLANE, keys::ON_SERVICES, &keys::katalog::PER_NAME, &keys::katalog::OTHERS]
            .into_iter()
            .flatten()
            .map(|key| (*key).to_owned());
    let known = ours.chain(keys::UNSUPPORTED.iter().map(|name| format!("{CONSUL_PREFIX}{name}")));
    let (distance, nearest) = known.map(|known| (distance(&known), known)).min_by_key(|(distance, _)| *distance)?;
    let fix = match distance {
        ..=3 => format!("write:\n  {nearest}"),
        _ if keys::is_relevant(key) => format!("remove it, or correct it; the nearest known key is:\n  {nearest}"),
        _ => return None,
    };
    Some(
        Finding::new(Code::UnknownKey, format!("{} is no known key, so it has no effect", quoted(key)), fix)
            .at([place()]),
    )
}

fn unsupported(key: &str, place: Place) -> Finding {
    let message = format!("{key} is a key of consul-k8s that Moorline does not act on");
    Finding::new(Code::UnsupportedKey, message, "remove it; docs/annotations.md lists the keys that work").at([place])
}

/// Every label and annotation, with its value, the pointer to it and whether it is a label.
fn marks(meta: &Meta) -> impl Iterator<Item = (&str, &str, impl Fn() -> String, bool)> {
    let both = [("/metadata/annotations", &meta.annotations, false), ("/metadata/labels", &meta.labels, true)];
    both.into_iter().flat_map(|(parent, map, is_label)| {
        map.iter().map(move |(key, text)| (key.as_str(), text.as_str(), move || pointer(parent, key), is_label))
    })
}

fn move_to_template(workload: &Workload, key: &str, text: &str) -> String {
    let path = format!("{}/metadata/annotations", workload.kind.template())[1..].replace('/', ".");
    format!("put it under {path}:\n  {key}: {}", quoted(text))
}

pub fn on_workload(workload: &Workload, is_injected: bool) -> Vec<Finding> {
    let template = &workload.template.metadata;
    let is_input = |key: &str| keys::is_read_on_pods(key) && ![keys::STATUS, keys::MANAGED_BY].contains(&key);
    let is_missing = |key: &str| is_input(key) && !template.annotations.contains_key(key);
    let misplaced =
        |message: String, fix: String, place| Some(Finding::new(Code::MisplacedKey, message, fix).at([place]));
    let on_pod = marks(template).filter_map(|(key, text, pointer, is_label)| {
        let place = || Place::Pod(pointer());
        if key == keys::SERVICE_IGNORE {
            let fix = format!(
                "put it on the Service to ignore, or choose the pod's Service with:\n  {}: NAME",
                keys::KUBERNETES_SERVICE
            );
            misplaced(format!("{key} is on a pod, but is read only on Services"), fix, place())
        } else if keys::ON_SERVICES.contains(&key) {
            misplaced(
                format!("{key} is on a pod, but is read only on Services"),
                "put it on the Service".into(),
                place(),
            )
        } else if is_label && is_missing(key) {
            misplaced(
                format!("{key} is a label here, but is read only as an annotation"),
                move_to_template(workload, key, text),
                place(),
            )
        } else if keys::is_unsupported(key) {
            is_injected.then(|| unsupported(key, place()))
        } else {
            misspelt(key, place)
        }
    });
    let around = marks(&workload.metadata).filter(|(key, ..)| workload.kind != Kind::Pod && is_missing(key));
    let around = around.filter_map(|(key, text, pointer, _)| {
        let message = format!("{key} is on the {} itself, where it has no effect on its pods", workload.kind.name());
        misplaced(message, move_to_template(workload, key, text), Place::Workload(pointer()))
    });
    on_pod.chain(around).collect()
}

fn only_on_pods(key: &str, holder: &str, place: Place) -> Finding {
    let message = format!("{key} is on {holder}, but is read only on pods");
    Finding::new(Code::MisplacedKey, message, "put it into the pod template's annotations").at([place])
}

pub fn on_namespace(namespace: &Meta, config: &Config) -> Vec<Finding> {
    let is_selected_by = |key: &str| config.connect_inject.namespace_selector.keys().any(|read| read == key);
    let idle = marks(namespace).filter(|(key, ..)| !keys::ON_NAMESPACES.contains(key) && !is_selected_by(key));
    let findings = idle.filter_map(|(key, _, pointer, _)| {
        let place = || Place::object("Namespace", namespace, &pointer());
        if keys::is_read_on_pods(key) {
            Some(only_on_pods(key, &format!("Namespace {}", namespace.name), place()))
        } else {
            // Any label that is not nearly one of ours may be there for some injector's selector.
            let is_near = |known: &&str| strsim::damerau_levenshtein(key, known) <= 2;
            keys::ON_NAMESPACES.iter().any(is_near).then(|| misspelt(key, place)).flatten()
        }
    });
    findings.collect()
}

pub fn on_service(service: &Service, config: &Config) -> Vec<Finding> {
    let findings = marks(&service.metadata).filter_map(|(key, text, pointer, is_label)| {
        let place = || Place::object("Service", &service.metadata, &pointer());
        let name = service.name();
        match key {
            keys::SERVICE_IGNORE => value::boolean(text).err().map(|expected| {
                let message =
                    format!("{key} is {} on Service {name}, which therefore counts: expected {expected}", quoted(text));
                Finding::new(Code::IneffectiveIgnore, message, format!("write:\n  {key}: \"true\"")).at([place()])
            }),
            keys::CLUSTER => None,
            _ if keys::ON_SERVICES.contains(&key) || key == keys::TAGS || key.starts_with(keys::META_PREFIX) => {
                (is_label && service.metadata.annotation(key).is_none()).then(|| {
                    let message = format!("{key} is a label on Service {name}, but is read only as an annotation");
                    let fix = format!("put it under metadata.annotations:\n  {key}: {}", quoted(text));
                    Finding::new(Code::MisplacedKey, message, fix).at([place()])
                })
            }
            _ if keys::is_read_on_pods(key) => Some(only_on_pods(key, &format!("Service {name}"), place())),
            _ if keys::is_unsupported(key) => Some(unsupported(key, place())),
            _ => misspelt(key, place),
        }
    });
    findings.chain(sync::read(service, config).1).collect()
}

/// For a pod with the layer-4 sidecar.
pub(crate) fn for_dataplane_only(pod: &Meta) -> impl Iterator<Item = Finding> {
    keys::FOR_DATAPLANE.iter().filter(|key| pod.annotations.contains_key(**key)).map(|key| {
        let fix = format!("remove it, or use Envoy:\n  {}: dataplane", keys::SIDECAR);
        Finding::new(Code::UnsupportedKey, format!("{key} has no effect on the layer-4 sidecar"), fix)
            .at([Place::annotation(key)])
    })
}
