//! Holds the sidecar to Envoy's recorded answers. The config entries come as a newer Consul has given them.

use std::collections::BTreeMap;

use http::Response;
use moorline_tests::*;
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab: make test"]
fn our_sidecars_give_the_answers_that_envoys_have_given() {
    let cases = Cases::read();
    let mut recording: Value = serde_json::from_slice(&std::fs::read(Cases::file_of_answers()).unwrap()).unwrap();
    let replies = recording["replies of consul"].take();
    let consul = Consul::start();
    let front = Front::answering(&consul, free_port(), move |asked| {
        let (path, query) = asked.target.strip_prefix("/v1/")?.split_once('?').unwrap_or((&asked.target[4..], ""));
        let name = query.split('&').find(|pair| pair.starts_with("name=")).unwrap_or_default();
        let reply = replies.get(path).or(replies.get(format!("{path}?by=destination&{name}")))?;
        Some(Response::builder().header("x-consul-index", "1").body(reply.to_string().into()).unwrap())
    });

    let mut sidecars = Vec::new();
    let mut start = |service: &str, version: &str, proxy: Value| {
        sidecars.push(Sidecar::of_version(&consul, service, version, proxy, |command| {
            command.env("CONSUL_HTTP_ADDR", &front.url);
        }));
    };
    let mut apps = Vec::new();
    for (name, service) in &cases.apps {
        let app = HttpApp::start(name);
        start(service, name, json!({"LocalServicePort": app.port}));
        apps.push(app);
    }
    let listening = cases.start_callers(|name, proxy| start(name, name, proxy));

    let of_envoy: BTreeMap<String, Value> = serde_json::from_value(recording["answers"].take()).unwrap();
    Cases::assert_same("Our sidecars' answers", &cases.observe(&listening), &of_envoy);
}
