//! HTTP and gRPC through pairs of sidecars. `envoy` holds what Envoy does alike, and these tests what it does not, or
//! what takes more than one request.

mod bad_input;
mod balancing;
mod exposed;
mod jwt;
mod permissions;
mod pools;
mod protocols;
mod stock_clients;

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
};

use http::Response;
use moorline_tests::*;
use serde_json::{Value, json};

/// A Consul whose default protocol is `http`. What the Consul of CI is too old to hold is answered in its place.
struct Mesh {
    consul: Consul,
    front: Front,
    /// Each is the reply to every request whose target contains its key.
    replies: Arc<Mutex<BTreeMap<String, Value>>>,
}

/// A sidecar, with the port of its metrics.
struct Proxy {
    sidecar: Sidecar,
    metrics_port: u16,
}

impl Mesh {
    fn start() -> Self {
        let consul = Consul::start();
        consul.configure("proxy-defaults", "global", json!({"Config": {"protocol": "http"}}));
        let replies = Arc::<Mutex<BTreeMap<String, Value>>>::default();
        let shared = replies.clone();
        let front = Front::answering(&consul, free_port(), move |asked| {
            let replies = shared.lock().unwrap();
            let (_, reply) = replies.iter().find(|(part, _)| asked.target.contains(*part))?;
            Some(Response::builder().header("x-consul-index", "1").body(reply.to_string().into()).unwrap())
        });
        Self { consul, front, replies }
    }

    /// Writes an entry that needs Consul 1.16. With an older one, only the sidecars that start later are sure to see it.
    fn configure_newer(&self, kind: &str, name: &str, entry: Value) {
        if consul_is_at_least(1, 16) {
            return self.consul.configure(kind, name, entry);
        }
        let (part, reply) = match kind {
            // A sidecar reads this one from the list of its kind.
            "proxy-defaults" => (format!("/config/{kind}"), json!([entry])),
            _ => (format!("/config/{kind}/{name}"), entry),
        };
        self.replies.lock().unwrap().insert(part, reply);
    }

    /// Makes this the only intention toward `api`, which is for `web`.
    fn intend(&self, mut intention: Value) {
        if consul_is_at_least(1, 16) {
            intention["Name"] = "web".into();
            return self.consul.configure("service-intentions", "api", json!({"Sources": [intention]}));
        }
        intention["SourceName"] = "web".into();
        self.replies.lock().unwrap().insert("by=destination&name=api".into(), json!({"api": [intention]}));
        // Any change to the list of intentions has the sidecar ask again.
        self.consul.create_intention(&format!("other-{}", fastrand::u32(..)), "other", "deny");
    }

    fn proxy(&self, service: &str, version: &str, proxy: Value, protocol: &str) -> Proxy {
        let metrics_port = free_port();
        let sidecar = Sidecar::of_version(&self.consul, service, version, proxy, |command| {
            command.env("CONSUL_HTTP_ADDR", &self.front.url).env("MOORLINE_PROTOCOL", protocol);
            command.env("MOORLINE_METRICS", json!({"own": {"port": metrics_port, "path": "/"}}).to_string());
            command.env("MOORLINE_DRAIN_SECONDS", "600");
        });
        Proxy { sidecar, metrics_port }
    }

    /// A sidecar of `api`, in front of the app on that port.
    fn callee(&self, app_port: u16) -> Proxy {
        self.callee_in_mode(app_port, "consul")
    }

    fn callee_in_mode(&self, app_port: u16, protocol: &str) -> Proxy {
        self.proxy("api", "any", json!({"LocalServicePort": app_port}), protocol)
    }

    /// An instance of `api` whose app answers with `version`.
    fn instance(&self, version: &str) -> (HttpApp, Proxy) {
        let app = HttpApp::start(version);
        let proxy = self.proxy("api", version, json!({"LocalServicePort": app.port}), "consul");
        (app, proxy)
    }

    /// A sidecar of `web`, which calls `api`.
    fn caller(&self) -> Proxy {
        self.caller_in_mode("consul")
    }

    /// With `tcp` the callee's sidecar gets the test's bytes as they are.
    fn caller_in_mode(&self, protocol: &str) -> Proxy {
        self.proxy(
            "web",
            "any",
            json!({"Upstreams": [{"DestinationName": "api", "LocalBindPort": free_port()}]}),
            protocol,
        )
    }
}

impl Proxy {
    fn local_port(&self) -> u16 {
        self.sidecar.local_port
    }

    fn http_1(&self) -> HttpClient {
        HttpClient::http_1(self.local_port())
    }

    fn http_2(&self) -> HttpClient {
        HttpClient::http_2(self.local_port())
    }

    /// A connection on which `text` has been sent.
    fn send(&self, text: &str) -> TcpStream {
        let mut stream = connect(self.local_port()).unwrap();
        // The sidecar may refuse before it has read all.
        let _ = stream.write_all(text.as_bytes());
        stream
    }

    #[track_caller]
    fn await_metric(&self, line: &str) {
        soon(line, || get(self.metrics_port).is_some_and(|text| text.contains(&format!("moorline_sidecar_{line}\n"))));
    }
}

/// An app that hands each connection to `serve`. Gives its port.
fn raw_app(serve: impl Fn(TcpStream) + Clone + Send + 'static) -> u16 {
    let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            std::thread::spawn(move || serve(stream));
        }
    });
    port
}

/// Reads until `end` has come, or the connection has ended.
fn read_until(stream: &mut TcpStream, end: &str) -> String {
    let mut text = Vec::new();
    let mut byte = [0];
    while !text.ends_with(end.as_bytes()) && stream.read(&mut byte).is_ok_and(|count| count == 1) {
        text.push(byte[0]);
    }
    String::from_utf8_lossy(&text).into()
}

fn read_head(stream: &mut TcpStream) -> String {
    read_until(stream, "\r\n\r\n")
}

/// Whether the other end closes or resets the connection, before a read times out.
fn ends(stream: &mut TcpStream) -> bool {
    match stream.read_to_end(&mut Vec::new()) {
        Ok(_) => true,
        Err(error) => error.kind() == std::io::ErrorKind::ConnectionReset,
    }
}
