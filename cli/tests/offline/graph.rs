//! `moorline graph`, and the findings about start-up dependencies.

use serde_json::{Value, json};

use crate::{deployment, moorline, report, service};

fn app(name: &str, annotations: &str) -> String {
    deployment(name, annotations) + &service(name, &format!("app: {name}"))
}

fn waiting(name: &str, on: &str) -> String {
    app(name, &format!("moorline.dev/depends-on: '{on}'"))
}

/// The codes of each workload's findings.
fn codes(manifests: &str) -> Vec<Vec<String>> {
    let mut codes = Vec::new();
    for workload in report(manifests)["workloads"].as_array().expect("workloads") {
        let findings = workload["findings"].as_array().expect("findings");
        codes.push(findings.iter().map(|finding| finding["code"].as_str().expect("a code").to_owned()).collect());
    }
    codes
}

#[test]
fn each_format_draws_dependencies_and_upstreams() {
    let db = app("db", "consul.hashicorp.com/connect-service-upstreams: 'web:9000'");
    let manifests = [
        waiting("web", "api>=2, tcp://mail.example.com:25"),
        waiting("api", "http://db.default.svc/ready"),
        db,
        app("idle", ""),
    ]
    .concat();
    let drawn = |format| moorline(&["graph", "-o", format, "-"], &manifests).out;
    assert_eq!(
        drawn("tree"),
        "default/web\n\
         ├─ waits for api>=2: default/api\n\
         │  └─ waits for http://db.default.svc/ready: default/db\n\
         │     └─ calls web: default/web …\n\
         └─ waits for tcp://mail.example.com:25: tcp://mail.example.com:25 (outside)\n\
         \nStart order:\n  1. default/db\n  2. default/api\n  3. default/web\n"
    );
    assert!(
        drawn("dot").contains("  n0 -> n1 [label=\"api>=2\"];\n")
            && drawn("dot").contains("[label=\"web\", style=dashed]")
    );
    assert!(drawn("mermaid").contains("  n0 -->|\"api#62;=2\"| n1\n"));
    let order = &serde_json::from_str::<Value>(&drawn("json")).unwrap()["startOrder"];
    assert_eq!(*order, json!([["Deployment/default/db"], ["Deployment/default/api"], ["Deployment/default/web"]]));
}

#[test]
fn a_cycle_is_an_error_on_its_members_unless_another_provider_breaks_it() {
    let cycle = [waiting("front", "a"), waiting("a", "b"), waiting("b", "tcp://a:80")].concat();
    assert_eq!(codes(&cycle), [&[][..], &["dependency-cycle"], &["dependency-cycle"]]);
    assert!(moorline(&["check", "-"], &cycle).out.contains("default/a -> default/b -> default/a"));
    assert_eq!(["check", "graph"].map(|verb| moorline(&[verb, "-"], &cycle).code), [1, 1]);
    assert_eq!(codes(&waiting("a", "a>=2")), [["dependency-cycle"]]);
    let spare =
        deployment("spare", "katalog-sync.wish.com/service-names: b, consul.hashicorp.com/connect-service: spare");
    assert!(codes(&(cycle + &spare)).concat().is_empty());
}

#[test]
fn a_dependency_inside_the_cluster_that_nothing_provides_is_a_warning() {
    assert_eq!(
        codes(&waiting("a", "ghost, tcp://ghost:1, http://example.com/, tcp://192.0.2.1:1")),
        [["unknown-dependency"; 2]]
    );
}

#[test]
fn a_key_that_only_katalog_sync_read_is_a_warning() {
    let leftovers = ["service-names: a", "sidecar: sync", "sync-interval: 2s", "service-nams: b"]
        .map(|pair| format!("katalog-sync.wish.com/{pair}"));
    assert_eq!(codes(&app("a", &leftovers.join(", "))), [["katalog-leftover", "katalog-leftover", "unknown-key"]]);
}
