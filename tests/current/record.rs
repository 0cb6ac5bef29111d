//! Records the replies that CI replays. With `LAB_RECORD=true` it writes them; without, it compares.

use std::{collections::BTreeMap, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use moorline_tests::*;
use rcgen::{CertificateParams, DistinguishedName, KeyPair, SanType};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

/// May read the service `api`, and no node.
const NARROW_RULES: &str = r#"service "api" { policy = "read" }"#;

struct Recorder {
    consul: Consul,
    recording: Recording,
    runtime: Runtime,
}

impl Recorder {
    fn exchange(&mut self, name: &str, request: Request<Vec<u8>>, is_grpc: bool) {
        let summary = format!("{} {}", request.method(), request.uri().path_and_query().expect("a path"));
        let client = Client::builder(TokioExecutor::new()).http2_only(is_grpc).build_http();
        let (head, body) = self.runtime.block_on(async {
            let request = request.map(|body| Full::new(Bytes::from(body)));
            let (head, body) = client.request(request).await.expect("Consul answers").into_parts();
            (head, body.collect().await.expect("a whole answer"))
        });

        let mut headers = BTreeMap::new();
        for (name, value) in head.headers.iter().chain(body.trailers().into_iter().flatten()) {
            if name.as_str().starts_with("x-consul-") || name.as_str().starts_with("grpc-") {
                headers.insert(name.to_string(), value.to_str().expect("text").to_owned());
            }
        }
        let bytes = body.to_bytes();
        let body = match serde_json::from_slice(&bytes) {
            _ if is_grpc => Body::Base64(BASE64_STANDARD.encode(&bytes)),
            Ok(json) => Body::Json(json),
            Err(_) => Body::Text(String::from_utf8_lossy(&bytes).into()),
        };
        self.recording
            .0
            .insert(name.into(), Recorded { request: summary, status: head.status.as_u16(), headers, body });
    }

    fn http(&mut self, name: &str, token: &str, method: &str, path: &str, body: Value) {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = Request::builder().method(method).uri(format!("{}/v1/{path}", self.consul.url));
        self.exchange(name, request.header("x-consul-token", token).body(body).expect("a request"), false);
    }

    fn get(&mut self, name: &str, token: &str, path: &str) {
        self.http(name, token, "GET", path, Value::Null);
    }

    fn sign(&mut self, name: &str, token: &str, pem: &str) {
        // One string in field 1, whose length takes two bytes; an empty string is left out.
        let length = [0x0a, pem.len() as u8 | 0x80, (pem.len() >> 7) as u8];
        let message = if pem.is_empty() { Vec::new() } else { [&length, pem.as_bytes()].concat() };
        let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
        let uri =
            format!("http://127.0.0.1:{}/hashicorp.consul.connectca.ConnectCAService/Sign", self.consul.grpc_port);
        let request = Request::post(uri).header("content-type", "application/grpc").header("x-consul-token", token);
        self.exchange(name, request.body(frame).expect("a request"), true);
    }

    fn record_the_catalog(&mut self, narrow: &str) {
        let registration = |id: &str, port: u32, more: Value| {
            let mut service = json!({"Kind": "connect-proxy", "ID": id, "Service": "api-sidecar-proxy", "Port": port,
                "Address": "10.0.0.1", "Proxy": {"DestinationServiceName": "api", "Mode": "transparent"}});
            service.as_object_mut().expect("an object").extend(more.as_object().cloned().unwrap_or_default());
            json!({"Node": "n", "Address": "10.0.0.1", "Service": service})
        };
        let locality = json!({"Locality": {"Region": "eu", "Zone": "eu-1"}});
        self.get("servers", ROOT_TOKEN, "catalog/service/consul");
        self.get("servers-hidden", narrow, "catalog/service/consul");
        self.http("register-mode", ROOT_TOKEN, "PUT", "catalog/register", registration("good", 20000, Value::Null));
        self.http("register-locality", ROOT_TOKEN, "PUT", "catalog/register", registration("good", 20000, locality));
        self.http("register-bad", ROOT_TOKEN, "PUT", "catalog/register", registration("bad", 70000, Value::Null));
        self.get("node-services", ROOT_TOKEN, "catalog/node-services/n");
        self.get("health", ROOT_TOKEN, "health/connect/api");
        self.get("health-filtered", narrow, "health/connect/api");
        self.get("unknown-datacenter", ROOT_TOKEN, "health/connect/api?dc=nowhere");

        let assignment = json!({"Service": "api", "ManualVIPs": ["10.96.0.20"]});
        self.get("chain", ROOT_TOKEN, "discovery-chain/api");
        self.http("assign-denied", narrow, "PUT", "internal/service-virtual-ip", assignment.clone());
        self.http("assign", ROOT_TOKEN, "PUT", "internal/service-virtual-ip", assignment);
        self.get("chain-assigned", ROOT_TOKEN, "discovery-chain/api");
    }

    fn record_acls(&mut self, narrow: &str) {
        let rights = json!([{"Resource": "service", "Segment": "api", "Access": "read"},
            {"Resource": "service", "Segment": "api", "Access": "write"}]);
        self.http("authorize-rights", narrow, "POST", "internal/acl/authorize", rights);
        let gone = "acl/token/00000000-0000-0000-0000-00000000beef";
        self.http("delete-gone-token", ROOT_TOKEN, "DELETE", gone, Value::Null);
        self.get("unknown-token", "no-such-token", "health/connect/api");
    }

    fn record_config_entries(&mut self, narrow: &str) {
        self.get("mesh-absent", narrow, "config/mesh");
        let entries = [
            json!({"Kind": "mesh", "AllowEnablingPermissiveMutualTLS": true,
                "TransparentProxy": {"MeshDestinationsOnly": true}, "TLS": {"Incoming": {"TLSMinVersion": "TLSv1_3"}}}),
            json!({"Kind": "service-defaults", "Name": "open", "MutualTLSMode": "permissive"}),
            json!({"Kind": "service-resolver", "Name": "alias", "Redirect": {"Service": "open"}}),
        ];
        for entry in &entries {
            self.consul.put("config", entry);
        }
        self.get("mesh", narrow, "config/mesh");
        self.get("defaults-absent", ROOT_TOKEN, "config/service-defaults/other");
        self.get("defaults-permissive", ROOT_TOKEN, "config/service-defaults/open");
        self.get("chain-without-instances", ROOT_TOKEN, "discovery-chain/alias");
    }

    fn record_connect(&mut self, narrow: &str) {
        self.consul.put("config", &json!({"Kind": "service-defaults", "Name": "api", "Protocol": "http"}));
        let sources = json!([{"Name": "web", "Action": "allow"}, {"Name": "intruder", "Action": "deny"},
            {"Name": "reader", "Permissions": [{"Action": "allow", "HTTP": {"Methods": ["GET"]}}]}]);
        self.consul.put("config", &json!({"Kind": "service-intentions", "Name": "api", "Sources": sources}));
        self.get("intentions", ROOT_TOKEN, "connect/intentions/match?by=destination&name=api");
        self.get("roots", narrow, "connect/ca/roots");

        let domain = self.consul.get("connect/ca/roots")["TrustDomain"].clone();
        let id = |service: &str| format!("spiffe://{}/ns/default/dc/dc1/svc/{service}", text(&domain));
        let question = json!({"Target": "api", "ClientCertURI": id("nobody")});
        self.http("authorize-stranger", ROOT_TOKEN, "POST", "agent/connect/authorize", question);

        let mut request = CertificateParams::default();
        request.distinguished_name = DistinguishedName::new();
        request.subject_alt_names = vec![SanType::URI(id("api").try_into().expect("ASCII"))];
        let pem = request.serialize_request(&KeyPair::generate().expect("a key")).and_then(|request| request.pem());
        let pem = pem.expect("a request");
        self.sign("sign", ROOT_TOKEN, &pem);
        self.sign("sign-denied", narrow, &pem);
        self.sign("sign-nothing", "", "");
    }
}

/// The fields and the types of a JSON value, without the ids and the times that differ from run to run.
fn shape(json: &Value) -> Value {
    match json {
        Value::Array(items) => items.iter().map(shape).collect(),
        Value::Object(members) => {
            // A server fills in its own node's addresses and meta a moment after its start.
            let is_of_a_node =
                |key: &str| members.contains_key("NodeMeta") && ["NodeMeta", "TaggedAddresses"].contains(&key);
            let lasting = members.iter().filter(|(key, _)| !is_of_a_node(key));
            lasting.map(|(key, member)| (key.clone(), shape(member))).collect()
        }
        Value::String(_) => json!("text"),
        Value::Number(_) => json!(0),
        other => other.clone(),
    }
}

fn essence(recorded: &Recorded) -> Value {
    let body = if let Body::Json(json) = &recorded.body { shape(json) } else { Value::Null };
    let headers: Vec<&String> = recorded.headers.keys().collect();
    json!({"status": recorded.status, "grpc": recorded.headers.get("grpc-status"), "headers": headers, "body": body})
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn the_recorded_replies_are_what_this_consul_answers() {
    let printed = run(Command::new("consul").arg("version"));
    let version = printed.lines().next().unwrap().trim_start_matches("Consul v");
    let is_recording = std::env::var_os("LAB_RECORD").is_some();
    if !is_recording && !Recording::file(version).exists() {
        return println!("NOT RUN: there is no recording of Consul {version}; LAB_RECORD=true makes one");
    }

    let consul = Consul::start_with_acls();
    let narrow = consul.token_with(NARROW_RULES);
    let mut recorder = Recorder { consul, recording: Recording::default(), runtime: Runtime::new().unwrap() };
    recorder.record_the_catalog(&narrow);
    recorder.record_acls(&narrow);
    recorder.record_connect(&narrow);
    if consul_is_at_least(1, 16) {
        recorder.record_config_entries(&narrow);
    }

    if is_recording {
        std::fs::write(Recording::file(version), format!("{:#}\n", json!(recorder.recording))).unwrap();
    }
    let kept = Recording::of(version);
    assert!(kept.0.keys().eq(recorder.recording.0.keys()));
    for (name, now) in &recorder.recording.0 {
        assert_eq!(essence(&kept.0[name]), essence(now), "{name}");
    }
}
