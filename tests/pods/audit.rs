//! The way to default deny: audit mode, the graph of calls, and the intentions that are made of it.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::Stage;

fn edge(stage: &Stage, from: &str, to: &str) -> Value {
    let graph = stage.moorline_json("graph --live --traffic");
    let is_it = |edge: &&Value| text(&edge["from"]).starts_with(from) && text(&edge["to"]).starts_with(to);
    items(&graph["edges"]).iter().find(is_it).unwrap_or_else(|| panic!("no {from} to {to} in {graph:#}")).clone()
}

#[test]
#[ignore = "needs the lab: make test"]
fn audit_mode_shows_what_default_deny_would_refuse_and_the_graph_gives_the_intentions() {
    let stage = Stage::new("audited");
    let (archive, scribe, vandal) = (App::new("archive"), App::worker("scribe"), App::worker("vandal"));
    let passer_by = App::new("passer-by").outside_the_mesh();
    stage.apply(&[archive.service(), archive.deployment(2), passer_by.service()]);
    stage.start(&[&scribe, &vandal, &passer_by]);
    let archives = stage.await_ready("archive", 2);
    let urls: Vec<String> = archives.iter().map(|pod| format!("http://{}:8080", stage.address(pod))).collect();
    let answering = |caller: &str| urls.iter().filter(|url| stage.fetch(caller, url).is_some()).count();

    stage.consul.create_intention("vandal", "archive", "deny");
    stage.consul.create_intention("absent", "archive", "allow");
    stage.consul.create_intention("*", "archive", "deny");
    soon("every caller is refused", || answering("scribe") == 0);

    // The label reaches pods that run already.
    stage.cluster.shell("kubectl label namespace audited moorline.dev/intentions=audit");
    soon("audit mode lets the caller in", || answering("scribe") == 2);
    assert_eq!((answering("vandal"), answering("passer-by")), (0, 0));
    assert_has(&stage.log(&archives[0], "moorline-sidecar"), &["audit mode let in a call", "scribe"]);
    assert_has(&stage.moorline("explain scribe --to archive").printed, &["warning[would-be-denied]", "name: scribe"]);
    assert!(!stage.moorline("check --live").printed.contains("cannot-audit"));

    let before = edge(&stage, "scribe", "archive");
    assert_eq!(stage.who_answers("scribe", "http://archive").len(), 2);
    stage.await_answer("scribe", "http://passer-by");
    let after = edge(&stage, "scribe", "archive");
    let added = |field: &str| after[field].as_u64().unwrap() - before[field].as_u64().unwrap();
    assert_eq!(["connections", "audited", "denied", "errors"].map(added), [20, 20, 0, 0]);
    assert!(after["rate"].as_f64() > Some(0.0) && after["mtls"] == true, "{after}");

    let refused = edge(&stage, "vandal", "archive");
    assert_eq!([&refused["denied"], &refused["errors"]], [2, 0]);
    let plaintext = edge(&stage, "pod audited/passer-by", "archive");
    assert_eq!([&plaintext["denied"], &plaintext["mtls"]], [&json!(2), &json!(false)]);
    assert_eq!(edge(&stage, "scribe", "Service audited/passer-by")["mtls"], false);
    for format in ["tree", "dot", "mermaid"] {
        let drawn = stage.moorline(&format!("graph --live --traffic -o {format}")).printed;
        assert_has(&drawn, &["scribe", "2 denied", "would be denied", "no mTLS", "4 sidecar(s) have counted since"]);
    }

    let printed = stage.moorline("graph --live --traffic -o intentions").printed;
    let (manifest, warnings) = printed.split_once("warning: ").expect("the pods are young");
    assert_has(warnings, &["less than a day"]);
    let resource: Value = serde_saphyr::from_str(manifest).unwrap();
    let mut sources: Vec<String> = items(&resource["spec"]["sources"])
        .iter()
        .map(|source| format!("{} {}", text(&source["action"]), text(&source["name"])))
        .collect();
    sources.sort();
    assert_eq!(sources, ["allow absent", "allow scribe", "deny *", "deny vandal"]);

    // A pod's own annotation goes before its namespace's label.
    stage.cluster.shell(&format!("kubectl -n audited annotate pod {} moorline.dev/intentions=enforce", archives[0]));
    soon("one pod enforces again", || answering("scribe") == 1);
    stage.cluster.shell("kubectl label namespace audited moorline.dev/intentions-");
    soon("both enforce again", || answering("scribe") == 0);
}
