//! A real Consul, seen through a client that shares no code with ours.

use std::{process::Command, sync::LazyLock, time::Duration};

use serde_json::{Value, json};

use crate::{
    process::{Process, free_port, run},
    text::{items, text},
    wait::{soon, until},
};

/// Whether the lab's Consul, which `LAB_CONSUL` may have chosen, has this version or a later one.
pub fn consul_is_at_least(major: u32, minor: u32) -> bool {
    static VERSION: LazyLock<[u32; 2]> = LazyLock::new(|| {
        let printed = run(Command::new("consul").arg("version"));
        let numbers: Vec<&str> = printed.trim_start_matches("Consul v").split('.').collect();
        [numbers[0].parse().unwrap(), numbers[1].parse().unwrap()]
    });
    *VERSION >= [major, minor]
}

pub const ROOT_TOKEN: &str = "lab-root-token";

/// The `acl` block of a server that denies by default, and knows [`ROOT_TOKEN`].
pub fn acl_settings() -> Value {
    // Consul renamed the first token in 1.11.
    let first_token = if consul_is_at_least(1, 11) { "initial_management" } else { "master" };
    let tokens = json!({first_token: ROOT_TOKEN, "agent": ROOT_TOKEN, "replication": ROOT_TOKEN});
    json!({"enabled": true, "default_policy": "deny", "tokens": tokens})
}

/// [`acl_settings`] as an argument of `consul agent`, whose HCL parser reads JSON too.
fn acl_setting() -> String {
    format!("-hcl={}", json!({"acl": acl_settings()}))
}

/// A successful reply of Consul's HTTP API.
struct Reply {
    body: Value,
    /// The header `X-Consul-Index`.
    index: Option<u64>,
}

pub struct Consul {
    pub url: String,
    pub token: String,
    pub grpc_port: u16,
    server: Option<Process>,
}

impl Consul {
    pub fn at(url: &str, token: &str) -> Self {
        Self { url: url.into(), token: token.into(), grpc_port: 8502, server: None }
    }

    /// A server of the test's own, in memory and on loopback.
    pub fn start() -> Self {
        Self::start_with(&["-serf-wan-port=-1".into()])
    }

    /// A server of the test's own, with ACLs that deny by default. This client has the token that may do everything.
    pub fn start_with_acls() -> Self {
        let mut consul = Self::start_with(&["-serf-wan-port=-1".into(), acl_setting()]);
        consul.token = ROOT_TOKEN.into();
        soon("Consul takes the first token", || consul.send("GET", "acl/tokens", &Value::Null).is_ok());
        consul
    }

    /// The secret of a new token with these rules.
    pub fn token_with(&self, rules: &str) -> String {
        let policy = self.put("acl/policy", &json!({"Name": format!("policy-{}", fastrand::u64(..)), "Rules": rules}));
        text(&self.put("acl/token", &json!({"Policies": [{"ID": policy["ID"]}]}))["SecretID"]).into()
    }

    /// The log of a server that the test started.
    pub fn log(&self) -> String {
        self.server.as_ref().expect("a server of the test's own").log()
    }

    pub fn http_port(&self) -> u16 {
        self.url.rsplit(':').next().and_then(|port| port.parse().ok()).expect("a port")
    }

    /// Kills a server that the test started. Its data was in memory, and is lost.
    pub fn kill(&mut self) {
        self.server.as_mut().expect("a server of the test's own").kill();
    }

    /// Starts the server again on its ports, empty and with a new CA.
    pub fn restart_without_data(&mut self) {
        self.server.as_mut().expect("a server of the test's own").restart();
        self.await_ca();
    }

    fn await_ca(&self) {
        soon("Consul has a CA", || {
            self.send("GET", "connect/ca/roots", &Value::Null).is_ok_and(|ca| !items(&ca["Roots"]).is_empty())
        });
    }

    /// A server with which others can peer.
    pub fn start_as_peer() -> Self {
        Self::start_with(&["-serf-wan-port=-1".into(), format!("-hcl=ports {{ grpc_tls = {} }}", free_port())])
    }

    /// This cluster is to know `other` as `its_name`, and to be known there as `own_name`.
    pub fn peer_with(&self, other: &Self, its_name: &str, own_name: &str) {
        let ask_for_token = || other.send("POST", "peering/token", &json!({"PeerName": own_name})).ok();
        let token = until("the peer gives a token", ask_for_token)["PeeringToken"].take();
        let request = json!({"PeerName": its_name, "PeeringToken": token});
        soon("the peering is established", || self.send("POST", "peering/establish", &request).is_ok());
        soon("the peering is active", || self.get(&format!("peering/{its_name}"))["State"] == "ACTIVE");
    }

    /// Two servers in one mesh: of the primary datacenter `dc1`, and of `west`.
    pub fn federation() -> [Self; 2] {
        Self::federation_with(&[])
    }

    /// A [`Consul::federation`] with ACLs that deny by default in both datacenters.
    pub fn federation_with_acls() -> [Self; 2] {
        let replication = "-hcl=acl { enable_token_replication = true }".into();
        Self::federation_with(&[acl_setting(), replication]).map(|consul| Self { token: ROOT_TOKEN.into(), ..consul })
    }

    fn federation_with(more: &[String]) -> [Self; 2] {
        let first = free_port();
        let second = free_port();
        let start = |datacenter: &str, port: u16| {
            let own = [
                format!("-datacenter={datacenter}"),
                format!("-serf-wan-port={port}"),
                format!("-retry-join-wan=127.0.0.1:{first}"),
                "-hcl=primary_datacenter = \"dc1\"".into(),
            ];
            Self::start_with(&[&own, more].concat())
        };
        [start("dc1", first), start("west", second)]
    }

    pub fn start_with(arguments: &[String]) -> Self {
        let http = free_port();
        let grpc = free_port();
        let lan = free_port();
        let server = free_port();
        let tls = if consul_is_at_least(1, 14) { ", grpc_tls = -1" } else { "" };
        let ports =
            format!("ports {{ http = {http}, serf_lan = {lan}, server = {server}, dns = -1, grpc = {grpc}{tls} }}");
        let settings = ["-hcl", &ports, "-hcl", "connect { enabled = true }", "-hcl", "disable_update_check = true"];
        let server = Process::start(
            Command::new("consul")
                .args(["agent", "-dev", "-node=consul", "-log-level=warn"])
                .args(settings)
                .args(arguments),
        );
        let url = format!("http://127.0.0.1:{http}");
        let consul = Self { url, token: String::new(), grpc_port: grpc, server: Some(server) };
        consul.await_ca();
        consul
    }

    pub fn send(&self, method: &str, path: &str, body: &Value) -> anyhow::Result<Value> {
        Ok(self.exchange(method, path, body)?.body)
    }

    /// What a blocking query on `path` waits to see move.
    #[track_caller]
    pub fn index(&self, path: &str) -> u64 {
        self.exchange("GET", path, &Value::Null).expect("Consul answers").index.expect("an index")
    }

    fn exchange(&self, method: &str, path: &str, body: &Value) -> anyhow::Result<Reply> {
        let settings = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .timeout_global(Some(Duration::from_secs(10)));
        let request = http::Request::builder()
            .method(method)
            .uri(format!("{}/v1/{path}", self.url))
            .header("x-consul-token", &self.token);
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let mut response = settings.build().new_agent().run(request.body(body)?)?;
        let answer = response.body_mut().read_to_string()?;
        anyhow::ensure!(response.status().is_success(), "{method} {path}: {} {answer}", response.status());
        let index = match response.headers().get("x-consul-index") {
            Some(header) => header.to_str()?.parse().ok(),
            None => None,
        };
        Ok(Reply { body: serde_json::from_str(&answer).unwrap_or_default(), index })
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.send("GET", path, &Value::Null).expect("Consul answers")
    }

    #[track_caller]
    pub fn put(&self, path: &str, body: &Value) -> Value {
        self.send("PUT", path, body).expect("Consul takes the write")
    }

    /// The instances of a service, each with its node and checks.
    pub fn instances(&self, service: &str) -> Vec<Value> {
        items(&self.get(&format!("health/service/{service}"))).to_vec()
    }

    /// The status of each instance of `service`, then of each of its proxies.
    pub fn health(&self, service: &str) -> Vec<String> {
        let mut instances = self.instances(service);
        instances.extend(self.instances(&format!("{service}-sidecar-proxy")));
        instances.iter().map(|instance| text(&instance["Checks"][0]["Status"]).into()).collect()
    }

    #[track_caller]
    pub fn await_health(&self, service: &str, statuses: &[&str]) {
        soon(&format!("{service} and its proxy are {statuses:?}"), || self.health(service) == statuses);
    }

    /// Writes a config entry with these fields.
    #[track_caller]
    pub fn configure(&self, kind: &str, name: &str, mut entry: Value) {
        entry["Kind"] = kind.into();
        entry["Name"] = name.into();
        self.put("config", &entry);
    }

    /// Creates an intention, and gives the path at which to delete it.
    pub fn create_intention(&self, source: &str, destination: &str, action: &str) -> String {
        let body = json!({"SourceName": source, "DestinationName": destination, "Action": action});
        let created = self.send("POST", "connect/intentions", &body).expect("an intention");
        format!("connect/intentions/{}", text(&created["ID"]))
    }

    pub fn delete(&self, path: &str) {
        self.send("DELETE", path, &Value::Null).expect("Consul deletes it");
    }

    /// Gives the CA a new key, and returns once the new root is the active one.
    pub fn rotate_ca(&self) {
        let key = run(Command::new("openssl").args(["ecparam", "-name", "prime256v1", "-genkey", "-noout"]));
        let before = self.get("connect/ca/roots")["ActiveRootID"].clone();
        let mut configuration = self.get("connect/ca/configuration");
        configuration["Config"]["PrivateKey"] = key.into();
        self.put("connect/ca/configuration", &json!({"Provider": "consul", "Config": configuration["Config"]}));
        soon("a new root is active", || self.get("connect/ca/roots")["ActiveRootID"] != before);
    }
}

/// The registration of the proxy of a pod `NAME-0`, as consul-k8s writes it.
pub fn their_proxy(namespace: &str, name: &str, address: &str, port: u16) -> Value {
    let id = format!("{name}-0-{name}-sidecar-proxy");
    let meta = json!({"pod-name": format!("{name}-0"), "k8s-service-name": name, "k8s-namespace": namespace,
        "managed-by": "consul-k8s-endpoints-controller", "synthetic-node": "true"});
    json!({
        "Node": "node-virtual", "Address": address, "NodeMeta": {"synthetic-node": "true"},
        "Service": {"Kind": "connect-proxy", "ID": id, "Service": format!("{name}-sidecar-proxy"), "Address": address,
            "Port": port, "Meta": meta, "Proxy": {"DestinationServiceName": name, "LocalServicePort": 8080}},
        "Check": {"CheckID": format!("{namespace}/{id}"), "ServiceID": id, "Name": "Kubernetes Readiness Check",
            "Type": "kubernetes-readiness", "Status": "passing"},
    })
}
