//! Workloads behave in the mesh as they do without it. Each test runs its workload on both sides, and compares what it
//! has seen. Where the two must differ, it holds the warning and its fix.

#![allow(clippy::unwrap_used)]

mod callers;
mod cluster;
mod kubelet;
mod names;
mod nodes;
mod start;

use std::{fmt::Debug, sync::LazyLock};

use moorline_tests::*;
use serde_json::json;

/// The chart runs on the node's network and on other ports than usual, which no other suite covers.
static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
    let cluster = Cluster::lab();
    // Small requests, so that the two cores of a small machine have room for every test's pods.
    let small = json!({"resources": {"requests": {"cpu": "1m"}}});
    cluster.install(&json!({"consul": {"address": "http://consul.default.svc:8500"},
        "webhook": {"hostNetwork": true, "port": 9443, "statusPort": 9080},
        "connectInject": {"replicas": 1, "initContainer": small, "sidecarProxy": small}}));
    cluster
});

/// A namespace whose pods are all in the mesh, or all outside it. They go when it is dropped.
struct Side {
    namespace: Namespace,
    is_meshed: bool,
}

impl Side {
    fn meshed(name: &str) -> Self {
        Self { namespace: CLUSTER.namespace(&format!("{name}-meshed")), is_meshed: true }
    }

    fn plain(name: &str) -> Self {
        Self { namespace: CLUSTER.namespace(&format!("{name}-plain")), is_meshed: false }
    }

    /// An app that needs no Service, and stops at once.
    fn app(&self, name: &str) -> App {
        let app = App::worker(name).with_spec("terminationGracePeriodSeconds", 1.into());
        if self.is_meshed { app } else { app.outside_the_mesh() }
    }
}

/// Runs `observe` without the mesh and with it, side by side. Both must see what is `expected`.
#[track_caller]
fn compare<T: PartialEq + Debug + Send>(name: &str, expected: T, observe: impl Fn(&Side) -> T + Sync) {
    let (plain, meshed) = std::thread::scope(|scope| {
        let plain = scope.spawn(|| observe(&Side::plain(name)));
        let meshed = observe(&Side::meshed(name));
        (plain.join().unwrap(), meshed)
    });
    assert_eq!(plain, expected, "without the mesh");
    assert_eq!(meshed, expected, "in the mesh");
}

impl std::ops::Deref for Side {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        self.delete_unless_failed();
    }
}
