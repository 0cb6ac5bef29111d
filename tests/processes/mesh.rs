//! Sidecars and apps, without Kubernetes.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::Command,
    time::Duration,
};

use moorline_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

/// An app that reads to the end, and only then answers with its name and what it read. Gives its port.
pub fn echo(name: &'static str) -> u16 {
    let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            std::thread::spawn(move || {
                let mut received = Vec::new();
                let _ = stream
                    .read_to_end(&mut received)
                    .and_then(|_| stream.write_all(&[name.as_bytes(), b":", &received].concat()));
            });
        }
    });
    port
}

pub fn connect(port: u16) -> std::io::Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(Duration::from_secs(20)))?;
    Ok(stream)
}

/// Sends `message`, half-closes, and gives the answer. Empty for a refusal.
pub fn call(port: u16, message: &str) -> String {
    connect(port).map(|stream| finish(stream, message)).unwrap_or_default()
}

pub fn finish(mut stream: TcpStream, message: &str) -> String {
    let mut answer = String::new();
    let _ = stream.write_all(message.as_bytes()).and_then(|()| stream.shutdown(Shutdown::Write));
    let _ = stream.read_to_string(&mut answer);
    answer
}

/// A passing proxy of `service` on that port. Gives the instance.
pub fn register(consul: &Consul, service: &str, port: u16, mut proxy: Value) -> Value {
    proxy["DestinationServiceName"] = service.into();
    let name = format!("{service}-sidecar-proxy");
    let instance = json!({"Kind": "connect-proxy", "ID": format!("{name}-{port}"), "Service": name,
        "Address": "127.0.0.1", "Port": port, "Proxy": proxy});
    consul.put("catalog/register", &json!({"Node": "test", "Address": "127.0.0.1", "Service": instance}));
    instance
}

pub struct Sidecar {
    pub process: Process,
    /// The public one.
    pub port: u16,
    /// Of its upstream.
    pub local_port: u16,
    _directory: TempDir,
}

impl Sidecar {
    pub fn serving(consul: &Consul, service: &str, app_port: u16) -> Self {
        Self::start(consul, service, json!({"LocalServicePort": app_port}), |_| {})
    }

    pub fn calling(consul: &Consul, service: &str, upstream: &str) -> Self {
        Self::start(
            consul,
            service,
            json!({"Upstreams": [{"DestinationName": upstream, "LocalBindPort": free_port()}]}),
            |_| {},
        )
    }

    pub fn start(consul: &Consul, service: &str, proxy: Value, adjust: impl Fn(&mut Command)) -> Self {
        let this = Self::spawn(consul, service, proxy, adjust);
        this.process.await_log("listeners are up");
        this
    }

    pub fn spawn(consul: &Consul, service: &str, proxy: Value, adjust: impl Fn(&mut Command)) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        let local_port = proxy["Upstreams"][0]["LocalBindPort"].as_u64().unwrap_or(0) as u16;
        std::fs::write(
            directory.path().join("proxies.json"),
            json!([register(consul, service, port, proxy)]).to_string(),
        )
        .unwrap();
        let mut command = binary("moorline-sidecar");
        command.env("CONSUL_HTTP_ADDR", &consul.url).env("MOORLINE_DATA_DIR", directory.path());
        command.env("MOORLINE_LIFECYCLE_PORT", free_port().to_string()).env("MOORLINE_BIND_ADDRESS", "127.0.0.1");
        adjust(&mut command);
        Self { process: Process::start(&mut command), port, local_port, _directory: directory }
    }
}

/// `lab-app serve`, with its port.
pub fn web_server() -> (Process, u16) {
    let port = free_port();
    let process =
        Process::start(Command::new(env!("CARGO_BIN_EXE_lab-app")).args(["serve", &format!("127.0.0.1:{port}")]));
    soon("the app listens", || get(port).is_some());
    (process, port)
}

/// HTTP with no half-close, which Consul's own proxy does not pass on.
pub fn get(port: u16) -> Option<String> {
    ureq::get(format!("http://127.0.0.1:{port}")).call().ok()?.body_mut().read_to_string().ok()
}
