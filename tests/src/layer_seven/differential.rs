//! The cases on which the sidecar is compared with Envoy: config entries, proxies, and requests to send through them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};

use super::http_client::{Answer, HttpClient};
use crate::process::{free_port, repository};

/// A proxy adds or changes these, and an app may depend on them. So it may on the headers that start with `x-case`.
const COMPARED_HEADERS: [&str; 5] =
    ["authorization", "x-forwarded-proto", "x-envoy-original-path", "traceparent", "keep-alive"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cases {
    /// Config entries, in an order in which Consul takes them.
    pub entries: Vec<Value>,
    /// For each app, its service. The app's name is also its `version` in Consul's meta.
    pub apps: BTreeMap<String, String>,
    requests: Vec<Case>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    name: String,
    #[serde(default = "usual_caller")]
    from: String,
    to: String,
    /// The method and the path.
    send: String,
    #[serde(default)]
    headers: Vec<(String, String)>,
    #[serde(default)]
    body_length: usize,
    #[serde(default)]
    http_2: bool,
    /// The request is sent this many more times, on the same connection.
    #[serde(default)]
    repeat: usize,
    /// Only the number of apps that answer is compared, as proxies may differ in which they choose.
    #[serde(default)]
    any_app: bool,
}

fn usual_caller() -> String {
    "web".into()
}

/// For a caller and one of its upstreams, the port on loopback.
pub type Listening = BTreeMap<(String, String), u16>;

impl Cases {
    pub fn read() -> Self {
        let text = std::fs::read_to_string(repository().join("tests/recorded/envoy-cases.yaml")).unwrap();
        serde_saphyr::from_str(&text).unwrap()
    }

    pub fn file_of_answers() -> std::path::PathBuf {
        repository().join("tests/recorded/envoy-answers.json")
    }

    /// Each caller, with its upstreams.
    pub fn callers(&self) -> BTreeMap<&str, BTreeSet<&str>> {
        let mut callers = BTreeMap::<_, BTreeSet<_>>::new();
        for case in &self.requests {
            callers.entry(case.from.as_str()).or_default().insert(case.to.as_str());
        }
        callers
    }

    /// Each service that has apps, with their number.
    pub fn instance_counts(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for service in self.apps.values() {
            *counts.entry(service.as_str()).or_default() += 1;
        }
        counts
    }

    /// `start` gets each caller's name, and the `Proxy` of its registration.
    pub fn start_callers(&self, mut start: impl FnMut(&str, Value)) -> Listening {
        let mut listening = Listening::new();
        for (caller, names) in self.callers() {
            let mut upstreams = Vec::new();
            for name in names {
                let port = free_port();
                upstreams.push(json!({"DestinationName": name, "LocalBindPort": port}));
                listening.insert((caller.into(), name.into()), port);
            }
            start(caller, json!({"Upstreams": upstreams}));
        }
        listening
    }

    /// Sends every request, and gives what has come of each, by its name.
    pub fn observe(&self, listening: &Listening) -> BTreeMap<String, Value> {
        let mut observed = BTreeMap::new();
        for case in &self.requests {
            let outcome = case.observe(listening[&(case.from.clone(), case.to.clone())]);
            assert!(observed.insert(case.name.clone(), outcome).is_none(), "two cases are named {}", case.name);
        }
        observed
    }

    #[track_caller]
    pub fn assert_same(what: &str, observed: &BTreeMap<String, Value>, of_envoy: &BTreeMap<String, Value>) {
        assert!(observed.keys().eq(of_envoy.keys()), "the cases have changed, so record Envoy's answers again");
        let mut differences = String::new();
        for (name, outcome) in observed.iter().filter(|(name, outcome)| of_envoy[*name] != **outcome) {
            differences += &format!("\n{name}\n  here:  {outcome}\n  Envoy: {}", of_envoy[name]);
        }
        assert!(differences.is_empty(), "{what} differ from Envoy:{differences}");
    }
}

impl Case {
    fn observe(&self, port: u16) -> Value {
        let mut client = if self.http_2 { HttpClient::http_2(port) } else { HttpClient::http_1(port) };
        let (method, path) = self.send.split_once(' ').expect("a method and a path");
        let mut outcomes = BTreeMap::new();
        for _ in 0..=self.repeat {
            let id = fastrand::u64(..).to_string();
            let mut headers = vec![("x-id", id.as_str())];
            headers.extend(self.headers.iter().map(|(name, value)| (name.as_str(), value.as_str())));
            let answer = client.send(method, path, &headers, vec![b'x'; self.body_length]);
            let outcome = compared_part(&answer.unwrap_or_else(|error| panic!("{}: {error:#}", self.name)));
            outcomes.insert(outcome.to_string(), outcome);
        }
        if self.any_app { json!({"different answers": outcomes.len()}) } else { outcomes.into_values().collect() }
    }
}

/// Each proxy words its own refusals, and makes up its own ids and keys. All else must be the same.
fn compared_part(answer: &Answer) -> Value {
    let mut part = json!({"status": answer.status});
    for (name, value) in &answer.headers {
        if name.starts_with("x-case") || name == "grpc-status" {
            part["reply"][name] = value.as_str().into();
        }
    }
    if let Some((name, rest)) = answer.header("set-cookie").split_once('=') {
        part["reply"]["set-cookie"] = json!([name, rest.split_once("; ").map(|(_, attributes)| attributes)]);
    }

    let Some(headers) = answer.seen["headers"].as_object() else { return part };
    for field in ["app", "method", "path", "host", "length", "try"] {
        part[field] = answer.seen[field].clone();
    }
    for (name, value) in headers.iter().collect::<BTreeMap<_, _>>() {
        let text = value.as_str().unwrap_or_default();
        let compared = match name.as_str() {
            "x-request-id" => text.len().into(),
            "x-forwarded-client-cert" => text.split(';').map(certificate_field).collect::<Vec<_>>().join(";").into(),
            name if name.starts_with("x-case") || COMPARED_HEADERS.contains(&name) => value.clone(),
            _ => continue,
        };
        part["headers"][name] = compared;
    }
    part
}

/// A field's name, with what is the same in every mesh: a service's name, or the first line of a certificate.
fn certificate_field(field: &str) -> String {
    let (name, value) = field.split_once('=').unwrap_or_default();
    match name {
        "By" | "URI" => format!("{name}={}", value.rsplit('/').next().unwrap_or_default()),
        "Cert" | "Chain" => format!("{name}={}", value.split("%0A").next().unwrap_or_default()),
        "Hash" => format!("{name} of {}", value.len()),
        _ => name.into(),
    }
}
