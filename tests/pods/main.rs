//! The chart on a real node, with real pods.

mod conflict;
mod lifecycle;
mod traffic;

use std::sync::LazyLock;

use moorline_tests::*;
use serde_json::json;

/// A namespace whose pods go when its test ends, in a cluster that has the chart.
struct Stage {
    namespace: Namespace,
    consul: Consul,
}

impl Stage {
    fn new(name: &str) -> Self {
        static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
            let cluster = Cluster::lab();
            // Small requests, so that the two cores of a small machine have room for every test's pods.
            let small = json!({"resources": {"requests": {"cpu": "1m"}}});
            cluster.install(&json!({"consul": {"address": "http://consul.default.svc:8500"},
                "connectInject": {"initContainer": small, "sidecarProxy": small}}));
            cluster
        });
        Self { namespace: CLUSTER.namespace(name), consul: Consul::at("http://127.0.0.1:8500", "") }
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
        if !std::thread::panicking() {
            let _ = self.cluster.send("DELETE", &format!("/api/v1/namespaces/{}", self.name), &json!({}));
        }
    }
}
