//! Faults of the control plane, of Consul and of the API server, one after another under one steady load.

use std::{
    net::{SocketAddr, TcpStream},
    time::{Duration, Instant},
};

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{Site, account, app, site};

const SERVER: &str = "faults-server";
const CHURN: &str = "churn";
const LOAD: &str = "faults-load";
/// Nobody calls this meshed service until Consul has no leader.
const UNCALLED: &str = "uncalled";
/// The Lease's 12 s, with the time that its holder's last renewal and the next try can add.
const LEASE_SECONDS: u64 = 15;

/// When each of the steady pods' entries was created. A deregistration would change that.
fn create_indexes(site: &Site) -> Vec<Value> {
    let consul = site.servers.admin();
    let mut instances = consul.instances(SERVER);
    instances.extend(consul.instances(&format!("{SERVER}-sidecar-proxy")));
    instances.iter().map(|instance| instance["Service"]["CreateIndex"].clone()).collect()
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

    within(90, "kube-proxy follows the API server again", || {
        TcpStream::connect_timeout(&address, Duration::from_millis(500)).is_ok()
    });
}

/// The length of an outage is the test's input, not a wait for a result.
fn last_for(seconds: u64, mut check: impl FnMut()) {
    let end = Instant::now() + Duration::from_secs(seconds);
    while Instant::now() < end {
        check();
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn kill_the_leading_replica(site: &Site, faults: &Namespace) {
    let lease_path = "/apis/coordination.k8s.io/v1/namespaces/moorline/leases/moorline";
    let lease = site.cluster.send("GET", lease_path, &Value::Null).unwrap();
    let leader = text(&lease["spec"]["holderIdentity"]).split('_').next().unwrap();
    let system = site.cluster.namespace("moorline");
    let pod = system.get(&format!("pods/{leader}"));
    let container = text(&pod["status"]["containerStatuses"][0]["containerID"]).trim_start_matches("containerd://");

    site.cluster.shell(&format!("ctr task kill --signal KILL {container}"));
    system.remove(&format!("pods/{leader}"));
    assert_recovers(site, faults, &churn(faults), LEASE_SECONDS, "the leading replica was killed");
}

fn kill_consuls_leader(site: &mut Site, faults: &Namespace) {
    site.servers.kill_leader();
    let gone = churn(faults);
    site.servers.await_leader();
    assert_recovers(site, faults, &gone, 5, "Consul's leader was killed");
}

/// Starts a pod outside the mesh, with a Service, and makes the first call to it.
fn assert_a_new_plain_service_answers(faults: &Namespace, name: &str) {
    let plain = App::new(name).outside_the_mesh();
    faults.apply(&[plain.service()]);
    faults.start(&[&plain]);
    faults.await_answer(LOAD, &format!("http://{name}"));
}

fn take_consul_away(site: &mut Site, faults: &Namespace) {
    site.servers.kill_all_but_one();
    assert_a_new_plain_service_answers(faults, "without-leader");
    assert_has(&faults.await_answer(LOAD, &format!("http://{UNCALLED}")), &["hello from uncalled"]);

    site.servers.kill_all();
    let gone = churn(faults);
    assert_a_new_plain_service_answers(faults, "without-consul");
    last_for(60, || {
        assert!(faults.pods(SERVER).iter().all(|pod| condition(pod, "Ready")["status"] == "True"));
        assert!(faults.pods(CHURN).iter().all(|pod| condition(pod, "Ready")["status"] != "True"));
    });
    site.servers.revive();
    assert_recovers(site, faults, &gone, 5, "Consul was away for a minute");
}

fn take_the_api_server_away(site: &Site, faults: &Namespace) {
    let lab = |verb: &str, programs: &str| {
        site.cluster.shell(&format!("for one in {programs}; do tests/lab/cluster {verb} kube-$one; done"))
    };
    // The other two go with it, as they do where they lose their own elections. Left running, the controller manager
    // would judge the node by a stale cache, and call it not ready.
    lab("kill", "apiserver controller-manager scheduler");
    // This is longer than the Lease, so that no replica leads at the end.
    last_for(20, || assert_eq!(site.servers.admin().health(SERVER), ["passing"; 4]));

    lab("revive", "apiserver");
    soon("the API server is back", || output(&mut faults.kubectl(&["get", "--raw", "/readyz"]), "").code == 0);
    lab("revive", "controller-manager scheduler");
    assert_recovers(site, faults, &churn(faults), 5, "the API server was away");
}

fn tamper_with_the_catalog(site: &Site, faults: &Namespace) {
    let consul = site.servers.admin();
    let proxy = consul.instances(&format!("{SERVER}-sidecar-proxy")).remove(0);
    let node = &proxy["Node"]["Node"];

    let service = &consul.instances(SERVER)[0]["Service"];
    let moved = json!({"ID": service["ID"], "Service": SERVER, "Port": 1, "Meta": service["Meta"]});
    consul.put("catalog/register", &json!({"Node": node, "SkipNodeUpdate": true, "Service": moved}));
    within(5, "a changed service is repaired", || site.catalog_is_right(faults, SERVER));

    let check = &proxy["Checks"][0];
    let mut sick = json!({"CheckID": check["CheckID"], "Name": check["Name"], "ServiceID": check["ServiceID"]});
    sick["Status"] = "critical".into();
    consul.put("catalog/register", &json!({"Node": node, "SkipNodeUpdate": true, "Check": sick}));
    within(5, "a changed check is repaired", || site.catalog_is_right(faults, SERVER));

    consul.put("catalog/deregister", &json!({"Node": node}));
    assert_recovers(site, faults, &churn(faults), 5, "all our entries were removed");
}

#[test]
#[ignore = "needs the lab: make test"]
fn traffic_flows_and_the_catalog_recovers_through_every_fault() {
    let mut site = site();
    let faults = site.namespace("faults");
    let load = site.start_traffic(&faults);
    faults.apply(&[account(CHURN), app(CHURN).service(), app(CHURN).deployment(1)]);
    faults.await_ready(CHURN, 1);
    site.servers.admin().create_intention(LOAD, UNCALLED, "allow");
    faults.apply(&[account(UNCALLED), app(UNCALLED).service()]);
    faults.start(&[&app(UNCALLED)]);
    let created = create_indexes(&site);

    kill_the_leading_replica(&site, &faults);
    kill_consuls_leader(&mut site, &faults);
    take_consul_away(&mut site, &faults);
    take_the_api_server_away(&site, &faults);
    assert_eq!(create_indexes(&site), created);
    tamper_with_the_catalog(&site, &faults);

    faults.assert_lossless(&load, &load);
    await_kube_proxy(&faults);
    site.cluster.send("DELETE", "/api/v1/namespaces/faults", &json!({})).unwrap();
}
