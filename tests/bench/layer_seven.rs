//! A pair of sidecars beside a pair of Envoys, each with the same router and the same intention, for HTTP/1.1 and gRPC.

use std::{convert::Infallible, path::Path, process::Command};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use moorline_tests::*;
use serde_json::{Value, json};
use tokio::{net::TcpListener, runtime::Runtime};

use crate::{
    report::{Target, record},
    sidecar::{Pair, envoy_with, haproxy_app, tls_of, typed, written, wrk},
};

const ROUNDS: usize = 5;
/// This is gRPC's frame for a message of no bytes.
const EMPTY_MESSAGE: &str = "\0\0\0\0\0";

/// The requests of the load match neither this route nor this permission, so both sidecars try them and go on.
const OTHER_ROUTE: &str = "/beta";
const DENIED_PATH: &str = "/admin";

fn our_pair(consul: &Consul, front: &Front, service: &str, protocol: &str, app: u16) -> Pair {
    consul.configure("service-defaults", service, json!({"Protocol": protocol}));
    let route = json!({"Match": {"HTTP": {"PathPrefix": OTHER_ROUTE}}, "Destination": {"PrefixRewrite": "/"}});
    consul.configure("service-router", service, json!({"Routes": [route]}));
    let server = Sidecar::start(consul, service, json!({"LocalServicePort": app}), |command| {
        command.env("CONSUL_HTTP_ADDR", &front.url);
    });
    let caller = Sidecar::calling(consul, "caller", service);
    Pair { port: caller.local_port, processes: [server.process, caller.process] }
}

/// The lab's Consul is too old for permissions, so they are answered in its place.
fn with_permissions(consul: &Consul) -> Front {
    let permissions = json!([
        {"Action": "deny", "HTTP": {"PathPrefix": DENIED_PATH}},
        {"Action": "allow", "HTTP": {"PathPrefix": "/"}},
    ]);
    let matches = json!({"any": [{"SourceName": "caller", "Permissions": permissions}]}).to_string();
    Front::answering(consul, free_port(), move |asked| {
        let reply = Response::builder().header("x-consul-index", "1").body(matches.clone().into()).unwrap();
        asked.target.contains("/intentions/match").then_some(reply)
    })
}

/// The Envoys have the filters that Consul would give them.
fn envoy_pair(consul: &Consul, directory: &Path, service: &str, protocol: &str, app: u16) -> Pair {
    let manager = |mut routes: Vec<Value>, mut filters: Vec<Value>| {
        routes.push(json!({"match": {"prefix": "/"}, "route": {"cluster": "one"}}));
        filters.push(json!({"name": "router", "typed_config": {"@type": typed("filters.http.router.v3.Router")}}));
        json!({"@type": typed("filters.network.http_connection_manager.v3.HttpConnectionManager"), "stat_prefix": "one",
            "route_config": {"virtual_hosts": [{"name": "one", "domains": ["*"], "routes": routes}]}, "http_filters": filters})
    };
    let route = json!({"match": {"prefix": OTHER_ROUTE}, "route": {"cluster": "one", "prefix_rewrite": "/"}});
    let outbound = manager(vec![route], Vec::new());

    let caller = json!({"authenticated": {"principal_name": {"safe_regex": {"regex": "^spiffe://[^/]+/ns/default/dc/[^/]+/svc/caller$"}}}});
    let permission = json!({"not_rule": {"url_path": {"path": {"prefix": DENIED_PATH}}}});
    let rules = json!({"policies": {"caller": {"principals": [caller], "permissions": [permission]}}});
    let rbac = json!({"name": "rbac", "typed_config": {"@type": typed("filters.http.rbac.v3.RBAC"), "rules": rules}});
    let mut inbound = manager(Vec::new(), vec![rbac]);
    inbound["normalize_path"] = true.into();

    let mut cluster = json!({});
    if protocol == "grpc" {
        let options = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
        cluster["typed_extension_protocol_options"][options] = json!({"@type": format!("type.googleapis.com/{options}"),
            "explicit_http_config": {"http2_protocol_options": {}}});
    } else {
        inbound["forward_client_cert_details"] = "APPEND_FORWARD".into();
        inbound["set_current_client_cert_details"] =
            json!({"subject": true, "cert": true, "chain": true, "dns": true, "uri": true});
    }

    let (port, public) = (free_port(), free_port());
    let processes = [
        envoy_with(directory, [public, app], &tls_of(consul, directory, service), true, &inbound, cluster.clone()),
        envoy_with(directory, [port, public], &tls_of(consul, directory, "caller"), false, &outbound, cluster),
    ];
    Pair { port, processes }
}

/// Answers every call with an empty message, and gives its port.
fn grpc_app(runtime: &Runtime) -> u16 {
    let answer = async |request: Request<Incoming>| {
        request.into_body().collect().await?;
        let trailers = HeaderMap::from_iter([("grpc-status".parse()?, HeaderValue::from(0))]);
        let body = Full::new(Bytes::from(EMPTY_MESSAGE)).with_trailers(async { Some(Ok::<_, Infallible>(trailers)) });
        anyhow::Ok(Response::builder().header("content-type", "application/grpc").body(body)?)
    };
    let port = free_port();
    let listener = runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service_fn(answer)),
            );
        }
    });
    port
}

fn grpc_calls_a_second(port: u16, message_file: &str) -> f64 {
    let mut h2load = Command::new("h2load");
    h2load.args([
        "-c4",
        "-m8",
        "-D5",
        "-H",
        "content-type: application/grpc",
        "-H",
        "te: trailers",
        "-d",
        message_file,
    ]);
    let printed = run(h2load.arg(format!("http://127.0.0.1:{port}/bench.Echo/Call")));
    assert_has(&printed, &[" 0 failed, 0 errored", " 0 4xx, 0 5xx"]);
    // A refusal is a 200 in gRPC too, but has no message.
    assert!(!printed.contains("(0) data"), "{printed}");
    let (before, _) = printed.split_once(" req/s").unwrap();
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

fn await_rules(pair: &Pair, open: fn(u16) -> HttpClient) {
    soon("the pair listens", || connect(pair.port).is_ok());
    soon("the pair carries a request", || open(pair.port).get("/").status == 200);
    assert_eq!(open(pair.port).get(DENIED_PATH).status, 403);
}

pub fn measure() {
    let consul = Consul::start();
    let front = with_permissions(&consul);
    let directory = tempfile::TempDir::new().unwrap();
    let directory = directory.path();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let web = free_port();
    let _web = haproxy_app(directory, web);
    let [webs, grpcs] =
        [("web", "http", web), ("calls", "grpc", grpc_app(&runtime))].map(|(service, protocol, app)| {
            [our_pair(&consul, &front, service, protocol, app), envoy_pair(&consul, directory, service, protocol, app)]
        });
    webs.iter().for_each(|pair| await_rules(pair, HttpClient::http_1));
    grpcs.iter().for_each(|pair| await_rules(pair, HttpClient::http_2));

    let message_file = written(directory, "message", EMPTY_MESSAGE);
    let [mut requests, mut p99, mut calls] = <[[Vec<f64>; 2]; 3]>::default();
    for _ in 0..ROUNDS {
        for proxy in 0..2 {
            let round = wrk(webs[proxy].port, &["-c32", "-d5s"]);
            requests[proxy].push(round.per_second);
            p99[proxy].push(round.p99_milliseconds);
            calls[proxy].push(grpc_calls_a_second(grpcs[proxy].port, &message_file));
        }
    }
    let memory = webs.each_ref().map(|pair| vec![pair.memory()]);

    for (what, [ours, of_envoy], target) in [
        ("Layer 7, HTTP/1.1 requests a second", requests, Target::AtLeast(1.0)),
        ("Layer 7, their p99, ms", p99, Target::None),
        ("Layer 7, gRPC calls a second", calls, Target::AtLeast(1.0)),
        ("Layer 7, sidecar after the load, MiB", memory, Target::None),
    ] {
        record(what, &ours, "Envoy", &of_envoy, target);
    }
}
