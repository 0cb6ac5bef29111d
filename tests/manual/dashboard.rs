//! The chart's Grafana dashboard, against a real Prometheus that scrapes the replicas and the sidecars.

use std::process::Command;

use moorline_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::reader::Reader;

/// Finds pods as most setups of Prometheus do, and Moorline's replicas as the chart's ServiceMonitor does.
fn start_prometheus(reader: &Reader, directory: &TempDir, port: u16) -> Process {
    let pods = json!([{"role": "pod", "kubeconfig_file": reader.cluster.kubeconfig}]);
    let keep = |label: &str, regex: &str| json!({"source_labels": [format!("__meta_kubernetes_pod_{label}")], "regex": regex, "action": "keep"});
    let namespace = json!({"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"});
    let job = |name: &str, port_name: &str| json!({"job_name": name, "kubernetes_sd_configs": pods, "relabel_configs": [keep("container_port_name", port_name), namespace]});
    let settings = json!({"global": {"scrape_interval": "2s"}, "scrape_configs": [job("moorline", "status"), job("sidecars", "prometheus")]});
    std::fs::write(directory.path().join("prometheus.yml"), settings.to_string()).expect("a file");
    Process::start(
        Command::new("prometheus").arg(format!("--web.listen-address=127.0.0.1:{port}")).current_dir(directory),
    )
}

/// Requests that pass, fail and are audited, and callers and callees outside the mesh.
fn start_traffic(reader: &Reader) -> Namespace {
    let namespace = reader.cluster.namespace("observed");
    let app =
        |name: &str| App::new(name).with_spec("serviceAccountName", name.into()).annotated("enable-metrics", "true");
    let stock =
        app("stock").annotated("moorline.dev/intentions", "audit").annotated("moorline.dev/mutual-tls", "permissive");
    let calls = |urls: &str| format!("while sleep 0.2; do for url in {urls}; do wget -qO- http://$url; done; done");
    let clerk =
        app("clerk").annotated("connect-service", "clerk").running(&["sh", "-c", &calls("stock visitor api.shop")]);
    let visitor = App::new("visitor").outside_the_mesh().running(&[
        "sh",
        "-c",
        &format!("lab-app serve 8080 & {}", calls("stock")),
    ]);
    reader.run("kubectl -n observed create serviceaccount stock; kubectl -n observed create serviceaccount clerk");
    namespace.apply(&[
        stock.service(),
        visitor.service(),
        resources::resource("ServiceDefaults", "stock", json!({"protocol": "http"})),
    ]);
    namespace.start(&[&stock, &clerk, &visitor]);
    namespace
}

pub fn assert_every_query_has_data(reader: &Reader) {
    let upgrade = "helm upgrade moorline ./helm -n moorline --values moorline-values.yaml --wait";
    reader.run(&format!("{upgrade} --set metrics.grafanaDashboard.enabled=true,connectInject.allowAudit=true"));
    let stored = reader
        .run(r"kubectl -n moorline get configmap -l grafana_dashboard=1 -o jsonpath='{.items[0].data.moorline\.json}'");
    let dashboard: Value = serde_json::from_str(&stored).expect("the dashboard is JSON");

    let (directory, port) = (TempDir::new().expect("a folder"), free_port());
    let _prometheus = start_prometheus(reader, &directory, port);
    let namespace = start_traffic(reader);
    let values_of = |query: &str| -> Vec<f64> {
        let query = query.replace("$__rate_interval", "1m").replace("$namespace", "observed");
        let mut curl = Command::new("curl");
        curl.args([
            "-s",
            &format!("http://127.0.0.1:{port}/api/v1/query"),
            "--data-urlencode",
            &format!("query={query}"),
        ]);
        let answer: Value = serde_json::from_str(&output(&mut curl, "").printed).unwrap_or_default();
        assert_ne!(answer["status"], "error", "{query}: {answer}");
        items(&answer["data"]["result"]).iter().filter_map(|series| text(&series["value"][1]).parse().ok()).collect()
    };

    let mut count = 0;
    for panel in items(&dashboard["panels"]) {
        for query in items(&panel["targets"]).iter().map(|target| text(&target["expr"])) {
            // Reviews are counted only once a replica has had one, and their rate needs a further one.
            soon(&format!("{} has data: {query}", panel["title"]), || {
                let _ = namespace.admit(&App::new("probe").pod("probe"));
                values_of(query).iter().any(|value| value.is_finite())
            });
            count += 1;
        }
    }
    println!("{count} queries have data");
    assert!(count > 0);

    // The clerk's calls to stock pass by audit mode alone, and those to api are denied.
    let query_of = |title: &str| {
        let panel = items(&dashboard["panels"]).iter().find(|panel| panel["title"] == title).expect("the panel");
        text(&panel["targets"][0]["expr"])
    };
    for title in ["Requests", "Calls that only audit mode lets in", "Callers without mTLS"] {
        soon(&format!("{title} is above 0"), || values_of(query_of(title)).iter().any(|value| *value > 0.0));
    }
    namespace.exec("stock", "touch /tmp/unready");
    soon("the app's errors show", || values_of(query_of("Failed requests")).iter().any(|share| *share > 0.0));

    reader.run(upgrade);
    soon("the withdrawal of audit mode reaches the running pod", || {
        namespace.exec("clerk", "wget -O- http://stock 2>&1 | grep 403").is_some()
    });
    reader.run("kubectl -n observed delete pods --all --grace-period=1");
}
