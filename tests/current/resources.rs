//! The kinds and fields of the custom resources that CI's Consul lacks.

use moorline_model::resources::{self as model, Kind, Resource};
use moorline_tests::*;
use serde_json::{Value, json};

fn read(object: &Value) -> Resource {
    let kind = Kind::named(text(&object["kind"])).unwrap();
    Resource::read(kind, serde_json::from_value(object["metadata"].clone()).unwrap(), object)
}

fn path_of(resource: &Resource) -> String {
    format!("config/{}", resource.key())
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn every_kind_is_written_in_the_worst_order_mended_and_removed() {
    let consul = Consul::start();
    let cluster = Cluster::lab();
    let _rig = Rig::in_cluster(&cluster, "resources", &consul.url, json!({"customResources": {"enabled": true}}));
    let shop = cluster.namespace("every-kind");
    let mut manifests = resources::with_every_field();
    manifests.reverse();
    for manifest in &manifests {
        assert!(!shop.apply(std::slice::from_ref(manifest)).contains("Warning"));
    }
    let all: Vec<Resource> = manifests.iter().map(read).collect();
    for resource in &all {
        shop.await_reason(&format!("{}/{}", resource.kind.plural(), resource.metadata.name), "Synced");
        assert_eq!(consul.get(&path_of(resource))["Meta"]["consul.hashicorp.com/source-datacenter"], "dc1");
    }

    // The mode is a field that no resource can have.
    let mut edited = consul.get("config/service-defaults/api");
    edited["Mode"] = "direct".into();
    consul.put("config", &edited);
    consul.delete("config/exported-services/default");
    within(5, "both are mended", || {
        consul.get("config/service-defaults/api")["Mode"].is_null()
            && !items(&consul.get("config/exported-services")).is_empty()
    });

    shop.delete("namespace every-kind");
    soon("every entry has gone", || {
        Kind::ALL.iter().all(|kind| items(&consul.get(&format!("config/{}", kind.in_consul()))).is_empty())
    });
}

/// For each resource, Consul's refusal while it has nothing else, and the entry as it is stored in the end.
#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn the_record_of_the_entries_is_what_consul_answers() {
    let all: Vec<Resource> = resources::with_every_field().iter().map(read).collect();
    let body = |one: &Resource| model::entry::body(one.kind, &one.entry_name, &one.spec, None);
    let consul = Consul::start();
    let mut answers = json!({});
    for resource in &all {
        match consul.send("PUT", "config", &body(resource)) {
            Ok(_) => consul.delete(&path_of(resource)),
            Err(refusal) => answers[path_of(resource)]["refusal"] = refusal.to_string().into(),
        }
    }
    for resource in &all {
        consul.put("config", &body(resource));
        let mut stored = consul.get(&path_of(resource));
        stored.as_object_mut().unwrap().retain(|field, _| !field.ends_with("Index"));
        answers[path_of(resource)]["stored"] = stored;
    }

    let version = text(&consul.get("agent/self")["Config"]["Version"]).to_owned();
    let file = repository().join(format!("tests/recorded/entries-{version}.json"));
    if std::env::var_os("LAB_RECORD").is_some() {
        std::fs::write(&file, format!("{answers:#}\n")).unwrap();
    }
    let Ok(recorded) = std::fs::read(&file) else {
        return println!("NOT RUN: there is no recording of Consul {version}; see docs/compatibility.md");
    };
    // Which of several chains Consul names in a refusal is left to chance.
    for (path, recorded) in serde_json::from_slice::<Value>(&recorded).unwrap().as_object().unwrap() {
        assert_eq!(answers[path]["stored"], recorded["stored"]);
        assert_eq!(answers[path]["refusal"].is_string(), recorded["refusal"].is_string());
    }
}
