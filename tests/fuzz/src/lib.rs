//! The fuzz targets. Each takes any bytes, and panics if a parser does, or breaks a promise. JSON and protobuf are left
//! to the libraries that parse them.

mod locations;
mod records;
mod requests;

use moorline::input::{self, Source};
use moorline_model::{
    checks::{assess, keys as key_checks},
    config::{Config, cluster_dns::ClusterDns},
    consul::{
        catalog::ClusterId,
        dns_name::{self, ConsulName},
        spiffe::SpiffeId,
        version::Version,
    },
    contract::{keys, redirect::Span, service_name::ServiceName},
    finding::Verdict,
    kubernetes::{
        Service,
        workload::{self, Workload},
    },
    text::{quantity::Quantity, quoting},
};
use moorline_webhook::{Injector, Outcome};
use serde_json::{Value, json};

pub fn target(name: &str) -> Option<fn(&[u8])> {
    match name {
        "manifests" => Some(manifests),
        "annotations" => Some(annotations),
        "names" => Some(names),
        "locations" => Some(locations::follow),
        "records" => Some(records::deliver),
        "requests" => Some(requests::judge),
        _ => None,
    }
}

/// A file, from its bytes to the verdict and the patch of each workload in it.
fn manifests(bytes: &[u8]) {
    let Ok(source) = Source::decode("input".into(), bytes) else { return };
    for document in source.documents().flatten() {
        for object in input::objects(&source, document).unwrap_or_default() {
            if let Ok(Some(workload)) = object.workload("shop")
                && let Some(template) = object.value.pointer(workload.kind.template())
            {
                assess::workload(&workload, None, |_| Vec::new(), &Config::default());
                inject(template, &workload);
            }
        }
    }
}

/// Each line is `KEY=VALUE`, and becomes an annotation of both a pod and its Service. A key may lack its prefix.
fn annotations(bytes: &[u8]) {
    let known =
        [keys::ON_PODS, keys::FOR_DATAPLANE, keys::ON_SERVICES, &keys::katalog::PER_NAME, &keys::katalog::OTHERS];
    let known = known.concat();
    let mut annotations = json!({keys::INJECT: "true"});
    for line in String::from_utf8_lossy(bytes).lines() {
        let (key, value) = line.split_once('=').unwrap_or((line, ""));
        let whole_key = known.iter().find(|known| known.rsplit('/').next() == Some(key)).unwrap_or(&key);
        annotations[whole_key] = value.into();
    }

    let metadata = json!({"namespace": "shop", "name": "api", "labels": {"app": "api"}, "annotations": annotations});
    let app = json!({"name": "app", "ports": [{"name": "http", "containerPort": 80}, {"containerPort": 9090}],
        "readinessProbe": {"tcpSocket": {"port": "http"}}});
    let script = &annotations["script"];
    let first = json!({"name": "first", "command": ["sh", "-c", script.as_str().unwrap_or_default()]});
    let raw = json!({"metadata": metadata, "spec": {"containers": [app], "initContainers": [first]}});
    let service = json!({"metadata": metadata, "spec": {"selector": {"app": "api"}, "ports": [{"port": 80}]}});
    let service: Service = workload::read(&service, "").expect("a Service");
    let workload = Workload::of_pod(workload::read_pod(&raw, "").expect("a pod"));

    let config = Config::from_values(json!({"syncCatalog": {"enabled": true}})).expect("values");
    key_checks::on_service(&service, &config);
    let verdict = assess::workload(&workload, None, |_| vec![&service], &config).verdict;
    let is_refused = !inject(&raw, &workload);
    assert!(!is_refused || verdict == Verdict::Invalid, "the webhook refuses a pod that check calls {verdict:?}");
}

/// Says whether the pod is admitted. Its patch must apply, and leave nothing for a second pass to do.
fn inject(template: &Value, workload: &Workload) -> bool {
    let injector = Injector { config: Config::default(), cluster: None };
    let Outcome::Patch(patch) = injector.inject(template, &workload.template, None) else { return false };
    let mut injected = template.clone();
    json_patch::patch(&mut injected, &patch).expect("the patch applies");

    // Volumes from an annotation go into the pod as they are written, and the API server judges them.
    let Ok(mut pod) = workload::read_pod(&injected, "") else { return true };
    pod.metadata.namespace.clone_from(&workload.metadata.namespace);
    assert_eq!(injector.inject(&injected, &pod, None), Outcome::Patch(Default::default()), "a second pass");
    true
}

/// The short texts that come from Consul, from DNS and from a pod's files.
fn names(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Some(ConsulName::Address(address)) = ConsulName::parse(&text, "consul") {
        let name = dns_name::of_address(address, "", "consul");
        assert_eq!(ConsulName::parse(&name, "consul"), Some(ConsulName::Address(address)));
    }
    if let Some(id) = SpiffeId::parse(&text) {
        assert_eq!(SpiffeId::parse(&id.to_string()), Some(id));
    }
    if let Some(span) = Span::parse(&text) {
        assert_eq!(Span::parse(&span.to_string()), Some(span));
    }
    if let Ok(quantity) = Quantity::parse(&text) {
        assert!(!quantity.exceeds(&quantity));
    }
    if let Some(dns) = ClusterDns::read(&text) {
        dns.behind_dataplane("shop");
    }
    assert!(!quoting::quoted(&text).contains('\u{1b}'));
    assert!(text.starts_with(quoting::truncate(&text, text.len() / 2)));
    let _ = (Version::parse(&text), Version::of_image(&text));
    let _ = (ServiceName::parse(&text), ClusterId::parse(&text), ClusterId::from_uid(&text));
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    #[test]
    fn every_kept_input_passes_its_target() {
        let folders = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs")).unwrap();
        for folder in folders.map(Result::unwrap) {
            let target = super::target(folder.file_name().to_str().unwrap()).expect("a folder is named for its target");
            for file in fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
                println!("{}", file.path().display());
                target(&fs::read(file.path()).unwrap());
            }
        }
    }
}
