//! The chart on a real node, with real pods.

mod audit;
mod cni_plugin;
mod conflict;
mod dependencies;
mod destinations;
mod discovery;
mod explain;
mod lifecycle;
mod neighbours;
mod other_ports;
mod redirected_process;
mod services;
mod stream;
mod traffic;
mod transparent;

use std::sync::{LazyLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use moorline_tests::*;
use serde_json::{Value, json};

/// A host in the Services' range, which the chart is told is outside the cluster. Kubernetes gives out such low
/// addresses last.
const DATABASE: &str = "10.96.0.200";

/// What `lab-app serve` answers.
fn hello(pod: &str, port: u16) -> String {
    format!("hello from {pod} port {port}\n")
}

/// A Service that gives its pods no name in Consul.
fn ignored_service(name: &str, app: &str) -> Value {
    let mut service = service(name, app);
    service["metadata"]["labels"][key("service-ignore")] = "true".into();
    service
}

/// A namespace whose pods go when its test ends, in a cluster that has the chart.
struct Stage {
    namespace: Namespace,
    consul: Consul,
    _turn: Turn,
}

/// A test's hold on the node, which lasts until it is dropped.
enum Turn {
    Shared { _guard: RwLockReadGuard<'static, ()> },
    Alone { _guard: RwLockWriteGuard<'static, ()> },
}
static NODE: RwLock<()> = RwLock::new(());

impl Stage {
    fn new(name: &str) -> Self {
        let guard = NODE.read().unwrap_or_else(PoisonError::into_inner);
        Self::with_turn(name, Turn::Shared { _guard: guard })
    }

    /// Waits until no other test runs. It is for a test that would starve the others, some of which hold the product to a
    /// time.
    fn alone(name: &str) -> Self {
        let guard = NODE.write().unwrap_or_else(PoisonError::into_inner);
        Self::with_turn(name, Turn::Alone { _guard: guard })
    }

    fn with_turn(name: &str, turn: Turn) -> Self {
        static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
            let cluster = Cluster::lab();
            // Small requests, so that the two cores of a small machine have room for every test's pods.
            let small = json!({"resources": {"requests": {"cpu": "1m"}}});
            cluster.install(&json!({"consul": {"address": "http://consul.default.svc:8500"},
                "syncCatalog": {"enabled": true, "default": false},
                "connectInject": {"initContainer": small, "sidecarProxy": small, "allowAudit": true,
                    "transparentProxy": {"outsideRanges": [format!("{DATABASE}/32")]}}}));
            cluster
        });
        Self { namespace: CLUSTER.namespace(name), consul: Consul::at("http://127.0.0.1:8500", ""), _turn: turn }
    }

    /// Runs `moorline` in this namespace. `words` are separated by blanks.
    fn moorline(&self, words: &str) -> Output {
        let mut command = binary("moorline");
        output(command.args(words.split(' ')).args(["-n", &self.name]).env("CONSUL_HTTP_ADDR", "127.0.0.1:8500"), "")
    }

    /// The same, for the JSON that it prints.
    #[track_caller]
    fn moorline_json(&self, words: &str) -> Value {
        let printed = self.moorline(&format!("{words} -o json")).printed;
        // Any notes follow the JSON.
        let first = serde_json::Deserializer::from_str(&printed).into_iter().next();
        first.and_then(Result::ok).unwrap_or_else(|| panic!("{printed}"))
    }

    /// Applies a file of `examples/`, with the lab's image.
    fn apply_example(&self, file: &str) -> String {
        self.namespace.cluster.shell(&format!("sed s/busybox:1.37/busybox:lab/ examples/{file} | kubectl apply -f -"))
    }
}

impl std::ops::Deref for Stage {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.delete_unless_failed();
    }
}
