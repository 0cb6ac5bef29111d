//! A Consul and a replica, so that the sidecars of a benchmark have their discovery stream as they do in a cluster.

use http::Response;
use moorline_consul::connect::{Leaf, Roots};
use moorline_identity::TlsIdentity;
use moorline_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::report::{Target, median, record_beside_the_best};

/// The requests of the load match neither this route nor this permission, so both sidecars try them and go on.
pub const OTHER_ROUTE: &str = "/beta";
pub const DENIED_PATH: &str = "/admin";

pub struct Stage {
    pub consul: Consul,
    rig: Rig,
    /// This answers for permissions in the place of a Consul that is too old for them.
    front: Option<Front>,
    directory: TempDir,
}

/// The way from a caller's app to a callee's, through one kind of proxy.
pub struct Way {
    pub name: String,
    /// The port on which the caller's proxy takes plain TCP.
    pub port: u16,
    /// The proxies of the caller and of each replica of the callee.
    pub processes: Vec<Process>,
}

/// The files with a service's certificate and key, and with the CA.
pub struct Certificate {
    pub with_key: String,
    pub ca: String,
}

/// A service's certificate and the roots, for a caller in the benchmark's own process.
pub struct Keys {
    roots: Roots,
    leaf: Leaf,
}

impl Keys {
    pub fn of(consul: &Consul, service: &str) -> Self {
        let leaf = consul.get(&format!("agent/connect/ca/leaf/{service}"));
        Self {
            roots: serde_json::from_value(consul.get("connect/ca/roots")).unwrap(),
            leaf: Leaf { chain_pem: text(&leaf["CertPEM"]).into(), key_pem: text(&leaf["PrivateKeyPEM"]).into() },
        }
    }

    /// Each one that this gives has TLS sessions of its own.
    pub fn identity(&self) -> TlsIdentity {
        TlsIdentity::new(&self.roots, &self.leaf).unwrap()
    }
}

/// All sidecars call from one address here, and get their certificates at once. In a cluster they do neither.
pub fn consul_without_limits() -> Consul {
    Consul::start_with(&[
        "-serf-wan-port=-1".into(),
        "-hcl=limits { http_max_conns_per_client = 10000 }".into(),
        "-hcl=connect { ca_config { csr_max_per_second = 10000 } }".into(),
    ])
}

fn permissions() -> Value {
    json!([{"Action": "deny", "HTTP": {"PathPrefix": DENIED_PATH}}, {"Action": "allow", "HTTP": {"PathPrefix": "/"}}])
}

fn answer_for_permissions(consul: &Consul) -> Front {
    let matches = json!({"any": [{"SourceName": "*", "Permissions": permissions()}]}).to_string();
    Front::answering(consul, free_port(), move |asked| {
        let reply = Response::builder().header("x-consul-index", "1").body(matches.clone().into()).unwrap();
        asked.target.contains("/intentions/match").then_some(reply)
    })
}

impl Stage {
    pub fn new(name: &str) -> Self {
        let consul = consul_without_limits();
        let front = if consul_is_at_least(1, 9) { None } else { Some(answer_for_permissions(&consul)) };
        Self { rig: Rig::new(name, &consul), consul, front, directory: TempDir::new().unwrap() }
    }

    /// Writes a new file, and gives its path.
    pub fn file(&self, extension: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.directory.path().join(format!("{}.{extension}", fastrand::u64(..)));
        std::fs::write(&path, contents).unwrap();
        path.display().to_string()
    }

    pub fn certificate(&self, service: &str) -> Certificate {
        let leaf = self.consul.get(&format!("agent/connect/ca/leaf/{service}"));
        let roots = self.consul.get("connect/ca/roots");
        Certificate {
            with_key: self.file("pem", [text(&leaf["CertPEM"]), text(&leaf["PrivateKeyPEM"])].join("\n")),
            ca: self.file("pem", text(&roots["Roots"][0]["RootCert"])),
        }
    }

    /// Gives the service a protocol, a router with [`OTHER_ROUTE`], and an intention that denies [`DENIED_PATH`].
    pub fn speak(&self, service: &str, protocol: &str) {
        self.consul.configure("service-defaults", service, json!({"Protocol": protocol}));
        let route = json!({"Match": {"HTTP": {"PathPrefix": OTHER_ROUTE}}, "Destination": {"PrefixRewrite": "/"}});
        self.consul.configure("service-router", service, json!({"Routes": [route]}));
        if self.front.is_none() {
            let sources = json!([{"Name": "*", "Permissions": permissions()}]);
            self.consul.configure("service-intentions", service, json!({"Sources": sources}));
        }
    }

    /// Starts one of our sidecars, and waits until it has its stream.
    pub fn sidecar(&self, service: &str, proxy: Value) -> Sidecar {
        self.sidecar_of(&self.consul.url, service, proxy)
    }

    /// Does the same for a service that has been given its rules with [`Self::speak`].
    pub fn sidecar_with_permissions(&self, service: &str, proxy: Value) -> Sidecar {
        self.sidecar_of(self.front.as_ref().map_or(&self.consul.url, |front| &front.url), service, proxy)
    }

    fn sidecar_of(&self, consul_url: &str, service: &str, proxy: Value) -> Sidecar {
        let sidecar = Sidecar::start(&self.consul, service, proxy, |command| {
            command.env("CONSUL_HTTP_ADDR", consul_url).env("MOORLINE_DISCOVERY", self.rig.server().stream_address());
        });
        soon("the sidecar has its stream", || sidecar.stream() == "up");
        sidecar
    }

    /// Starts a sidecar that calls `service`, whose own sidecars run already.
    pub fn way_to(&self, service: &str, callees: Vec<Sidecar>) -> Way {
        let caller = self.sidecar("caller", calling(&[(service.into(), free_port())]));
        let mut processes = vec![caller.process];
        processes.extend(callees.into_iter().map(|callee| callee.process));
        Way { name: "Moorline".into(), port: caller.local_port, processes }
    }
}

/// The settings of a proxy in front of the app on that port.
pub fn serving(app: u16) -> Value {
    json!({"LocalServicePort": app})
}

/// The settings of a proxy that offers each of these services on its port.
pub fn calling(upstreams: &[(String, u16)]) -> Value {
    let upstream = |(service, port): &(String, u16)| json!({"DestinationName": service, "LocalBindPort": port});
    json!({"Upstreams": upstreams.iter().map(upstream).collect::<Vec<_>>()})
}

/// The figures of one measure: for each way, one from each round. Ours are the first.
pub struct Figures(Vec<Vec<f64>>);

impl Figures {
    pub fn for_each_of(ways: &[Way]) -> Self {
        Self(vec![Vec::new(); ways.len()])
    }

    pub fn add(&mut self, way: usize, figure: f64) {
        self.0[way].push(figure);
    }

    /// The highest median among the peers.
    pub fn top_of_the_peers(&self) -> f64 {
        self.0[1..].iter().map(|rounds| median(rounds)).fold(0.0, f64::max)
    }

    /// A peer that has no figures is left out.
    pub fn record(&self, what: &str, ways: &[Way], target: Target) {
        let mut peers = Vec::new();
        for (way, figures) in ways.iter().zip(&self.0).skip(1) {
            if !figures.is_empty() {
                peers.push((way.name.as_str(), figures.as_slice()));
            }
        }
        record_beside_the_best(what, &self.0[0], &peers, target);
    }
}
