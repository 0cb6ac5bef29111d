//! The same config entries and requests, through our sidecars and through Envoys that this Consul configures.

use std::{collections::BTreeMap, process::Command};

use moorline_tests::*;
use serde_json::{Value, json};

use crate::proxies::{Proxy, Running};

/// A sidecar gets the other kinds compiled, as chains and as matching intentions.
const READ_AS_THEY_ARE: [&str; 2] = ["service-defaults", "jwt-provider"];

fn configured_consul(cases: &Cases) -> Consul {
    let consul = Consul::start();
    for entry in &cases.entries {
        consul.put("config", entry);
    }
    consul
}

fn observe(cases: &Cases, callers: Proxy, callees: Proxy) -> BTreeMap<String, Value> {
    let consul = configured_consul(cases);
    let mut running = Running::default();
    for (name, service) in &cases.apps {
        let app = HttpApp::start(name);
        running.start(callees, &consul, service, name, json!({"LocalServicePort": app.port}));
        running.apps.push(app);
    }
    running.await_envoys();
    for (service, count) in cases.instance_counts() {
        soon("the catalog has every callee", || {
            items(&consul.get(&format!("health/connect/{service}"))).len() == count
        });
    }
    let listening = cases.start_callers(|name, proxy| running.start(callers, &consul, name, name, proxy));
    running.await_envoys();
    for port in listening.values() {
        soon("the upstream has its listener", || connect(*port).is_ok());
    }
    cases.observe(&listening)
}

/// What a sidecar reads of the entries, which the Consul of CI is too old to hold.
fn replies_of_consul(cases: &Cases) -> BTreeMap<String, Value> {
    let consul = configured_consul(cases);
    let mut paths = vec!["config/proxy-defaults".to_owned()];
    for entry in cases.entries.iter().filter(|entry| READ_AS_THEY_ARE.contains(&text(&entry["Kind"]))) {
        paths.push(format!("config/{}/{}", text(&entry["Kind"]), text(&entry["Name"])));
    }
    for upstream in cases.callers().into_values().flatten() {
        paths.push(format!("discovery-chain/{upstream}"));
    }
    for service in cases.apps.values() {
        paths.push(format!("connect/intentions/match?by=destination&name={service}"));
    }
    paths.into_iter().map(|path| (path.clone(), consul.get(&path))).collect()
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn our_sidecars_answer_as_envoys_do_also_in_mixed_pairs() {
    let cases = Cases::read();
    let of_envoy = observe(&cases, Proxy::Envoy, Proxy::Envoy);
    if std::env::var_os("LAB_RECORD").is_some() {
        let recording = json!({
            "consul": run(Command::new("consul").arg("version")).lines().next(),
            "envoy": run(Command::new("envoy").arg("--version")).split('/').nth(1),
            "answers": of_envoy,
            "replies of consul": replies_of_consul(&cases),
        });
        std::fs::write(Cases::file_of_answers(), format!("{recording:#}\n")).unwrap();
    }

    for (callers, callees) in
        [(Proxy::Moorline, Proxy::Moorline), (Proxy::Moorline, Proxy::Envoy), (Proxy::Envoy, Proxy::Moorline)]
    {
        let observed = observe(&cases, callers, callees);
        Cases::assert_same(&format!("Calls from {callers:?} to {callees:?}"), &observed, &of_envoy);
    }
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn a_request_that_an_envoy_denies_counts_as_denied_at_its_caller() {
    let consul = Consul::start();
    consul.configure("service-defaults", "api", json!({"Protocol": "http"}));
    let permissions = json!([{"Action": "deny", "HTTP": {"PathPrefix": "/admin"}}]);
    consul.configure("service-intentions", "api", json!({"Sources": [{"Name": "web", "Permissions": permissions}]}));
    let mut running = Running::default();
    let app = HttpApp::start("api");
    running.start(Proxy::Envoy, &consul, "api", "api", json!({"LocalServicePort": app.port}));
    running.await_envoys();

    let web = Sidecar::calling(&consul, "web", "api");
    let get = |path: &str| http_get(&format!("http://127.0.0.1:{}{path}", web.local_port));
    until("a request passes", || get("/shop"));
    assert_eq!(web.traffic()["calls"][0]["total"]["denied"], 0);
    get("/admin");
    assert_eq!(web.traffic()["calls"][0]["total"]["denied"], 1);
}
