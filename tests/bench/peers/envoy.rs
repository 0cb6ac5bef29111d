//! Envoy, with the filters that Consul gives it. They come from a file, which spares it xDS and any other process.

use std::process::Command;

use moorline_tests::*;
use serde_json::{Value, json};

use super::with_threads;
use crate::stage::{DENIED_PATH, OTHER_ROUTE, Stage, Way};

const APP: &str = "app";
/// With one key for all of a service's replicas, each can resume the sessions of the others. Consul sets none.
const TICKET_KEY: [u8; 80] = [7; 80];

/// One Envoy that has yet to start.
pub struct Settings<'a> {
    stage: &'a Stage,
    /// The TLS context with its service's certificate.
    tls: Value,
    listeners: Vec<Value>,
    clusters: Vec<Value>,
}

fn typed(extension: &str) -> String {
    format!("type.googleapis.com/envoy.extensions.{extension}")
}

fn address(port: u16) -> Value {
    json!({"socket_address": {"address": "127.0.0.1", "port_value": port}})
}

fn tcp_proxy(cluster: &str) -> Value {
    json!({"@type": typed("filters.network.tcp_proxy.v3.TcpProxy"), "stat_prefix": cluster, "cluster": cluster})
}

fn connection_manager(cluster: &str, mut routes: Vec<Value>, mut filters: Vec<Value>) -> Value {
    routes.push(json!({"match": {"prefix": "/"}, "route": {"cluster": cluster}}));
    filters.push(json!({"name": "router", "typed_config": {"@type": typed("filters.http.router.v3.Router")}}));
    json!({
        "@type": typed("filters.network.http_connection_manager.v3.HttpConnectionManager"),
        "stat_prefix": cluster,
        "route_config": {"virtual_hosts": [{"name": cluster, "domains": ["*"], "routes": routes}]},
        "http_filters": filters,
    })
}

fn with_router(service: &str) -> Value {
    let route = json!({"match": {"prefix": OTHER_ROUTE}, "route": {"cluster": service, "prefix_rewrite": "/"}});
    connection_manager(service, vec![route], Vec::new())
}

fn with_intention(protocol: &str) -> Value {
    let any_service = "^spiffe://[^/]+/ns/default/dc/[^/]+/svc/[^/]+$";
    let caller = json!({"authenticated": {"principal_name": {"safe_regex": {"regex": any_service}}}});
    let permission = json!({"not_rule": {"url_path": {"path": {"prefix": DENIED_PATH}}}});
    let rules = json!({"policies": {"caller": {"principals": [caller], "permissions": [permission]}}});
    let rbac = json!({"name": "rbac", "typed_config": {"@type": typed("filters.http.rbac.v3.RBAC"), "rules": rules}});

    let mut manager = connection_manager(APP, Vec::new(), vec![rbac]);
    manager["normalize_path"] = true.into();
    if protocol == "http" {
        manager["forward_client_cert_details"] = "APPEND_FORWARD".into();
        manager["set_current_client_cert_details"] =
            json!({"subject": true, "cert": true, "chain": true, "dns": true, "uri": true});
    }
    manager
}

fn cluster(name: &str, protocol: &str, ports: &[u16]) -> Value {
    let endpoints: Vec<Value> = ports.iter().map(|port| json!({"endpoint": {"address": address(*port)}})).collect();
    let mut cluster = json!({
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": endpoints}]},
        "circuit_breakers": {"thresholds": [{"max_connections": 4000}]},
    });
    if protocol == "grpc" {
        let options = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
        cluster["typed_extension_protocol_options"][options] = json!({"@type": format!("type.googleapis.com/{options}"),
            "explicit_http_config": {"http2_protocol_options": {}}});
    }
    cluster
}

impl<'a> Settings<'a> {
    pub fn of(stage: &'a Stage, service: &str) -> Self {
        let certificate = stage.certificate(service);
        let file = json!({"filename": certificate.with_key});
        let tls = json!({"tls_certificates": [{"certificate_chain": file, "private_key": file}],
            "validation_context": {"trusted_ca": {"filename": certificate.ca}}});
        Self { stage, tls, listeners: Vec::new(), clusters: Vec::new() }
    }

    /// Has it take calls from the mesh on `port`, for the app on `app`.
    pub fn serve(&mut self, protocol: &str, port: u16, app: u16) {
        let context = json!({
            "@type": typed("transport_sockets.tls.v3.DownstreamTlsContext"),
            "common_tls_context": self.tls,
            "require_client_certificate": true,
            "session_ticket_keys": {"keys": [{"filename": self.stage.file("key", TICKET_KEY)}]},
        });
        let filter = if protocol == "tcp" { tcp_proxy(APP) } else { with_intention(protocol) };
        let chain = json!({"filters": [{"name": "proxy", "typed_config": filter}],
            "transport_socket": {"name": "tls", "typed_config": context}});
        self.listeners.push(json!({"address": address(port), "filter_chains": [chain]}));
        self.clusters.push(cluster(APP, protocol, &[app]));
    }

    /// Has it offer `service` on `port`. `instances` are the ports of that service's sidecars.
    pub fn call(&mut self, service: &str, protocol: &str, port: u16, instances: &[u16]) {
        let filter = if protocol == "tcp" { tcp_proxy(service) } else { with_router(service) };
        let chain = json!({"filters": [{"name": "proxy", "typed_config": filter}]});
        self.listeners.push(json!({"address": address(port), "filter_chains": [chain]}));

        let context =
            json!({"@type": typed("transport_sockets.tls.v3.UpstreamTlsContext"), "common_tls_context": self.tls});
        let mut cluster = cluster(service, protocol, instances);
        cluster["transport_socket"] = json!({"name": "tls", "typed_config": context});
        self.clusters.push(cluster);
    }

    pub fn start(self, threads: usize) -> Process {
        let resources = json!({"static_resources": {"listeners": self.listeners, "clusters": self.clusters}});
        let file = self.stage.file("json", resources.to_string());
        let mut envoy = Command::new("envoy");
        envoy.args(["--concurrency", &threads.to_string(), "--disable-hot-restart", "-l", "error", "-c", &file]);
        Process::start(&mut envoy)
    }
}

pub fn name(threads: usize) -> String {
    with_threads("Envoy", threads)
}

pub fn way(stage: &Stage, threads: usize, service: &str, protocol: &str, replicas: usize, app: u16) -> Way {
    let instances: Vec<u16> = (0..replicas).map(|_| free_port()).collect();
    let mut processes = Vec::new();
    for public in &instances {
        let mut callee = Settings::of(stage, service);
        callee.serve(protocol, *public, app);
        processes.push(callee.start(threads));
    }
    let port = free_port();
    let mut caller = Settings::of(stage, "caller");
    caller.call(service, protocol, port, &instances);
    processes.push(caller.start(threads));
    Way { name: name(threads), port, processes }
}
