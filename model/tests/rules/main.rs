//! The rules, from manifests to verdicts and entries.

mod address_index;
mod compatibility;
mod discovery;
mod fixes;
mod hand_over;
mod identity;
mod kube_proxy;
mod network;
mod own_cni;
mod parity;
mod preflight;
mod resources;
mod robustness;
mod traffic;
mod traffic_rules;

use moorline_model::{
    checks::assess::{self, Assessment},
    config::Config,
    kubernetes::{Pod, Service, workload::Workload},
};
use serde_json::{Value, json};

/// `shop/orders-0`, asking for injection. A key without a prefix is consul-k8s's.
fn pod(annotations: &[(&str, &str)]) -> Pod {
    let ports = json!([{"name": "api", "containerPort": 7000}, {"containerPort": 7001}, {"name": "to-ledger",
        "containerPort": 7101}]);
    let mut pod: Pod = serde_json::from_value(json!({
        "metadata": {"namespace": "shop", "name": "orders-0", "uid": "u-1", "labels": {"app": "orders"}},
        "spec": {"nodeName": "worker-3", "containers": [{"name": "orders", "ports": ports}]},
        "status": {"podIP": "10.4.0.7", "hostIP": "10.0.0.3"},
    }))
    .expect("a pod");
    for (key, value) in [("connect-inject", "true")].iter().chain(annotations) {
        let key = if key.contains('/') { (*key).into() } else { format!("consul.hashicorp.com/{key}") };
        pod.metadata.annotations.insert(key, (*value).into());
    }
    pod
}

/// Selects [`pod`]. The name's ending says what kind it is.
fn service(name: &str) -> Service {
    let spec = json!({
        "selector": {"app": "orders"},
        "ports": [{"port": 80, "targetPort": "api"}],
        "clusterIP": if name.ends_with("peers") { "None" } else { "10.96.0.20" },
        "type": if name.ends_with("public") { "LoadBalancer" } else { "ClusterIP" },
    });
    let labels = json!({"consul.hashicorp.com/service-ignore": name.ends_with("ignored").to_string()});
    serde_json::from_value(json!({"metadata": {"namespace": "shop", "name": name, "labels": labels}, "spec": spec}))
        .expect("a Service")
}

fn config(values: Value) -> Config {
    Config::from_values(values).expect("values")
}

fn judge(pod: &Pod, services: &[&str], config: &Config) -> Assessment {
    let services: Vec<Service> = services.iter().map(|name| service(name)).collect();
    assess::workload(&Workload::of_pod(pod.clone()), None, |_| services.iter().collect(), config)
}
