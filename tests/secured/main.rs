//! The chart with real pods and a secured Consul, under faults. The tests take turns, in the order of their modules.

mod access;
mod faults;
mod renewal;
mod servers;
mod soak;
mod uninstall;

use std::{
    collections::BTreeSet,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

use moorline_tests::*;
use serde_json::{Value, json};
use servers::Servers;

/// The installation that all tests of this suite share.
struct Site {
    cluster: Cluster,
    servers: Servers,
}

fn values() -> Value {
    json!({"consul": Servers::values(), "logJson": true, "purgeOnUninstall": true})
}

/// Waits for the test's turn. The first call installs the chart, and every call revives Consul's servers.
fn site() -> MutexGuard<'static, Site> {
    static SITE: LazyLock<Mutex<Site>> = LazyLock::new(|| {
        let cluster = Cluster::lab();
        cluster.shell("tests/lab/cluster kill consul");
        let servers = Servers::start(&cluster);
        cluster.install(&values());
        Mutex::new(Site { cluster, servers })
    });
    let mut site = SITE.lock().unwrap_or_else(PoisonError::into_inner);
    site.servers.revive();
    site
}

/// An app under the account of its name, with no token of its own.
fn app(name: &str) -> App {
    App::new(name).with_spec("serviceAccountName", name.into()).with_spec("automountServiceAccountToken", false.into())
}

fn account(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
}

impl Site {
    fn namespace(&self, name: &str) -> Namespace {
        let namespace = self.cluster.namespace(name);
        self.servers.give_client_certificate(&self.cluster, name);
        namespace
    }

    /// Two pods of `NAME-server`, and a pod `NAME-load` that keeps calling them. Gives the latter.
    fn start_traffic(&self, namespace: &Namespace) -> String {
        let server = format!("{}-server", namespace.name);
        let load = format!("{}-load", namespace.name);
        self.servers.admin().create_intention(&load, &server, "allow");
        namespace.apply(&[account(&server), account(&load), app(&server).service(), app(&server).deployment(2)]);
        namespace.await_ready(&server, 2);
        let caller = app(&load)
            .annotated("connect-service", &load)
            .annotated("connect-service-upstreams", &format!("{server}:9000"));
        namespace.apply(&[caller.running(&["lab-app", "load", "127.0.0.1:9000"]).pod(&load)]);
        namespace.await_load(&load)
    }

    /// The UIDs of the pods in `namespace` that hold a login token, once for each token.
    fn token_holders(&self, namespace: &str) -> Vec<String> {
        let tokens = self.servers.admin().get("acl/tokens?authmethod=moorline");
        let mut holders = Vec::new();
        for token in items(&tokens) {
            // Consul puts the login's meta into the description, as JSON after a colon.
            let (_, meta) = text(&token["Description"]).split_once(": ").unwrap();
            let meta: Value = serde_json::from_str(meta).unwrap();
            if text(&meta["pod"]).starts_with(&format!("{namespace}/")) {
                holders.push(text(&meta["pod-uid"]).to_owned());
            }
        }
        holders
    }

    /// Whether Consul lists exactly the app's pods, service and proxy alike, each passing at its address and port.
    fn catalog_is_right(&self, namespace: &Namespace, app: &str) -> bool {
        let pods = namespace.pods(app);
        self.lists_just(&pods, app, 8080) && self.lists_just(&pods, &format!("{app}-sidecar-proxy"), 20000)
    }

    /// Whether `service` has one passing instance on `port` for each of `pods`, and no other.
    fn lists_just(&self, pods: &[Value], service: &str, port: u16) -> bool {
        let Ok(instances) = self.servers.admin().send("GET", &format!("health/service/{service}"), &Value::Null) else {
            return false;
        };
        let mut listed = BTreeSet::new();
        for instance in items(&instances) {
            let entry = &instance["Service"];
            let status = &instance["Checks"][0]["Status"];
            listed.insert(json!([entry["Meta"]["pod-uid"], entry["Address"], entry["Port"], status]).to_string());
        }
        let mut wanted = BTreeSet::new();
        for pod in pods {
            wanted.insert(json!([pod["metadata"]["uid"], pod["status"]["podIP"], port, "passing"]).to_string());
        }
        listed == wanted
    }
}
