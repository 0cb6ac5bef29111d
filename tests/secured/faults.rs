use std::{
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{Site, account, app, site};

const SERVER: &str = "faults-server";
const CHURN: &str = "churn";
/// The Lease's 12 s, with the time that its holder's last renewal and the next try can add.
const LEASE_SECONDS: u64 = 15;

/// When each of the steady pods' entries was created: a deregistration would change that.
fn births(site: &Site) -> Vec<Value> {
    let consul = site.servers.admin();
    [SERVER.into(), format!("{SERVER}-sidecar-proxy")]
        .iter()
        .flat_map(|name: &String| consul.instances(name))
        .map(|one| one["Service"]["CreateIndex"].clone())
        .collect()
}

/// Removes the churning pod, and starts another. Gives the UID of the one that went.
fn churn(faults: &Namespace) -> Value {
    let old = faults.pods(CHURN).remove(0);
    faults.remove(&format!("pods/{}", text(&old["metadata"]["name"])));
    old["metadata"]["uid"].clone()
}

/// The pod that went has left the catalog within the bound, and its successor gets in.
#[track_caller]
fn assert_recovers(site: &Site, faults: &Namespace, gone: &Value, seconds: u64, fault: &str) {
    let is_gone = |name: &str| {
        let held = site.servers.admin().send("GET", &format!("health/service/{name}"), &Value::Null);
        held.is_ok_and(|held| items(&held).iter().all(|one| one["Service"]["Meta"]["pod-uid"] != *gone))
    };
    within(seconds, &format!("the catalog is right after {fault}"), || {
        is_gone(CHURN) && is_gone("churn-sidecar-proxy") && site.catalog_is_right(faults, SERVER)
    });
    faults.await_ready(CHURN, 1);
    assert!(site.catalog_is_right(faults, CHURN));
}

/// After an outage of the API server, kube-proxy backs off for up to a minute before it watches again. Until then its
/// rules lead to pods that have gone, which would fail whichever test comes next.
fn await_kube_proxy(namespace: &Namespace) {
    let service = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": "follows"},
        "spec": {"ports": [{"port": 80}]},
    });
    let toward_the_api_server = json!({
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": "follows", "labels": {"kubernetes.io/service-name": "follows"}},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": 6443}],
        "endpoints": [{"addresses": ["10.10.0.1"]}],
    });
    namespace.apply(&[service, toward_the_api_server]);
    let service = namespace.get("services/follows");
    let address: SocketAddr = format!("{}:80", text(&service["spec"]["clusterIP"])).parse().unwrap();

    let started = Instant::now();
    within(90, "kube-proxy follows the API server again", || {
        TcpStream::connect_timeout(&address, Duration::from_millis(500)).is_ok()
    });
    println!("kube-proxy followed after {:.0?}", started.elapsed());
}

/// The length of an outage is the test's input, not a wait for a result.
fn last_for(seconds: u64, mut check: impl FnMut()) {
    let end = Instant::now() + Duration::from_secs(seconds);
    while Instant::now() < end {
        check();
        std::thread::sleep(Duration::from_secs(1));
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn traffic_flows_and_the_catalog_recovers_through_every_fault() {
    let mut site = site();
    let faults = site.namespace("faults");
    let load = site.start_traffic(&faults);
    faults.apply(&[account(CHURN), app(CHURN).service(), app(CHURN).deployment(1)]);
    faults.await_ready(CHURN, 1);
    let born = births(&site);

    let lease = site
        .cluster
        .send("GET", "/apis/coordination.k8s.io/v1/namespaces/moorline/leases/moorline", &Value::Null)
        .unwrap();
    let leader = text(&lease["spec"]["holderIdentity"]).split('_').next().unwrap().to_owned();
    let system = site.cluster.namespace("moorline");
    let container = system.get(&format!("pods/{leader}"))["status"]["containerStatuses"][0]["containerID"].clone();
    site.cluster
        .shell(&format!("ctr task kill --signal KILL {}", text(&container).trim_start_matches("containerd://")));
    system.remove(&format!("pods/{leader}"));
    assert_recovers(&site, &faults, &churn(&faults), LEASE_SECONDS, "the leading replica was killed");

    site.servers.kill_leader();
    let gone = churn(&faults);
    site.servers.await_leader();
    assert_recovers(&site, &faults, &gone, 5, "Consul's leader was killed");

    site.servers.kill_all();
    let gone = churn(&faults);
    last_for(60, || {
        assert!(faults.pods(SERVER).iter().all(|pod| condition(pod, "Ready")["status"] == "True"));
        assert!(faults.pods(CHURN).iter().all(|pod| condition(pod, "Ready")["status"] != "True"));
    });
    site.servers.revive();
    assert_recovers(&site, &faults, &gone, 5, "Consul was away for a minute");

    // Longer than the Lease, so that no replica leads at the end.
    // The other two go with it, as they do where they lose their own elections. Left running, the controller
    // manager would judge the node by a stale cache, and call it not ready.
    let lab = |verb: &str, programs: &str| {
        site.cluster.shell(&format!("for one in {programs}; do tests/lab/cluster {verb} kube-$one; done"))
    };
    lab("kill", "apiserver controller-manager scheduler");
    last_for(20, || assert_eq!(site.servers.admin().health(SERVER), ["passing"; 4]));
    lab("revive", "apiserver");
    soon("the API server is back", || output(&mut faults.kubectl(&["get", "--raw", "/readyz"]), "").0 == 0);
    lab("revive", "controller-manager scheduler");
    assert_recovers(&site, &faults, &churn(&faults), 5, "the API server was away");
    assert_eq!(births(&site), born);

    let consul = site.servers.admin();
    let entries = consul.instances(&format!("{SERVER}-sidecar-proxy"));
    let node = &entries[0]["Node"]["Node"];
    let mut moved = consul.instances(SERVER)[0]["Service"].clone();
    let mut sick = entries[0]["Checks"][0].clone();
    moved = json!({"ID": moved["ID"], "Service": SERVER, "Port": 1, "Meta": moved["Meta"]});
    sick =
        json!({"CheckID": sick["CheckID"], "Name": sick["Name"], "ServiceID": sick["ServiceID"], "Status": "critical"});
    for (field, changed) in [("Service", moved), ("Check", sick)] {
        consul.put("catalog/register", &json!({"Node": node, "SkipNodeUpdate": true, field: changed}));
        within(5, &format!("a changed {field} is repaired"), || site.catalog_is_right(&faults, SERVER));
    }
    consul.put("catalog/deregister", &json!({"Node": node}));
    assert_recovers(&site, &faults, &churn(&faults), 5, "all our entries were removed");

    faults.assert_lossless(&load, &load);
    await_kube_proxy(&faults);
    site.cluster.send("DELETE", "/api/v1/namespaces/faults", &json!({})).unwrap();
}
