//! The chart with real pods and a secured Consul, under faults. The tests take turns, in the order of their modules.

mod access;
mod faults;
mod renewal;
mod servers;
mod uninstall;

use std::{
    collections::BTreeSet,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
};

use moorline_tests::*;
use serde_json::{Value, json};
use servers::Servers;

struct Site {
    cluster: Cluster,
    servers: Servers,
}

fn values() -> Value {
    json!({"consul": Servers::values(), "logJson": true, "purgeOnUninstall": true})
}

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
        self.servers.admin().intend(&load, &server, "allow");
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
        let said = items(&tokens).iter().map(|token| {
            serde_json::from_str::<Value>(text(&token["Description"]).split_once(": ").unwrap().1).unwrap()
        });
        said.filter(|said| text(&said["pod"]).starts_with(&format!("{namespace}/")))
            .map(|said| text(&said["pod-uid"]).into())
            .collect()
    }

    /// Whether Consul lists exactly the app's pods, service and proxy alike, each passing at its address and port.
    fn catalog_is_right(&self, namespace: &Namespace, app: &str) -> bool {
        let consul = self.servers.admin();
        let pods = namespace.pods(app);
        [(app.to_owned(), 8080), (format!("{app}-sidecar-proxy"), 20000)].iter().all(|(name, port)| {
            let wanted: BTreeSet<String> = pods
                .iter()
                .map(|pod| json!([pod["metadata"]["uid"], pod["status"]["podIP"], port, "passing"]).to_string())
                .collect();
            let describe = |one: &Value| {
                json!([
                    one["Service"]["Meta"]["pod-uid"],
                    one["Service"]["Address"],
                    one["Service"]["Port"],
                    one["Checks"][0]["Status"]
                ])
                .to_string()
            };
            consul
                .send("GET", &format!("health/service/{name}"), &Value::Null)
                .is_ok_and(|held| wanted == items(&held).iter().map(describe).collect())
        })
    }
}
