//! One replica with many services, and with many sidecars.

use std::sync::Arc;

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{
    load::Repeated,
    simulated::{Identity, Simulated, chain_of, instances_of},
};

const SERVICES: usize = 1000;
const SIDECARS: usize = 2000;
/// This is the chart's default `connectInject.resources.limits.memory`, in MiB.
const MEMORY_LIMIT: u64 = 512;

fn name(index: usize) -> String {
    format!("service-{index}")
}

/// Registers an instance as an operator would for a VM. Without a status it has no check.
fn register_on_a_vm(consul: &Consul, service: &str, port: u16, status: Option<&str>) {
    let id = format!("{service}-{port}");
    let proxy = json!({"Kind": "connect-proxy", "ID": id, "Service": format!("{service}-sidecar-proxy"), "Port": port,
        "Proxy": {"DestinationServiceName": service}});
    let mut registration = json!({"Node": "vm", "Address": "127.0.0.1", "Service": proxy});
    if let Some(status) = status {
        registration["Check"] = json!({"CheckID": id, "ServiceID": id, "Name": "alive", "Status": status});
    }
    consul.put("catalog/register", &registration);
}

fn passing(stream: &Simulated, id: usize) -> usize {
    stream.endpoints(id).iter().filter(|endpoint| endpoint["status"] == "passing").count()
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_replica_keeps_a_thousand_services_current_within_160_connections_to_consul() {
    let [home, west] = Consul::federation();
    for index in 0..SERVICES {
        register_on_a_vm(&home, &name(index), 1, None);
    }
    let rig = Arc::new(Rig::new("thousand", &home));
    let app = App::new("shop");
    rig.deploy(&app);
    let (watched, port) = (rig.clone(), home.http_port());
    let connections = Repeated::start(move || watched.server().process.connections_to(port));

    let mut keys: Vec<_> = (0..SERVICES).map(|index| instances_of(&name(index), "")).collect();
    keys.extend((0..SERVICES).map(|index| chain_of(&name(index))));
    let (of_pods, of_west) = (keys.len(), keys.len() + 1);
    keys.extend([instances_of("shop", ""), instances_of("remote", "west")]);
    let identity = Identity::of(&home, "caller");
    let stream = identity.subscribe(rig.server(), &keys);
    soon("every key has its answer", || stream.answer_count() == keys.len());
    assert!((0..SERVICES).all(|id| passing(&stream, id) == 1));

    // Each change follows the last at once, so most find the replica reading everything again.
    register_on_a_vm(&home, &name(999), 2, None);
    within(5, "a VM's new instance without a check", || passing(&stream, 999) == 2);
    home.put("catalog/deregister", &json!({"Node": "vm", "ServiceID": "service-500-1"}));
    within(5, "a VM's last instance goes", || stream.endpoints(500).is_empty());
    register_on_a_vm(&home, &name(7), 1, Some("critical"));
    within(5, "a VM's check fails", || passing(&stream, 7) == 0);
    rig.set_ready("shop-0", false);
    within(1, "a pod turns unready", || passing(&stream, of_pods) == 0);
    home.put("config", &json!({"Kind": "service-resolver", "Name": name(998), "Redirect": {"Service": "spare"}}));
    within(5, "a config entry", || stream.answer(SERVICES + 998).to_string().contains("spare"));
    rig.schedule(&app, "shop-1");
    rig.set_ready("shop-1", true);
    within(1, "a new pod turns ready", || passing(&stream, of_pods) == 1);
    register_on_a_vm(&west, "remote", 1, None);
    within(5, "another datacenter's instance", || passing(&stream, of_west) == 1);
    register_on_a_vm(&west, "remote", 1, Some("critical"));
    within(5, "another datacenter's check", || passing(&stream, of_west) == 0);

    let most = connections.finish().into_iter().max().unwrap();
    println!("at most {most} connections to Consul");
    assert!((1..=160).contains(&most));
    let names = home.get("catalog/services");
    assert!(names.as_object().unwrap().keys().all(|name| !name.contains("moorline")), "an address book was written");
}

#[test]
#[ignore = "needs the lab: make test"]
fn two_thousand_sidecars_fit_the_charts_resources_and_cost_no_review_and_not_the_lease() {
    let consul = Consul::start();
    for index in 0..SERVICES {
        register_on_a_vm(&consul, &name(index), 1, None);
    }
    let rig = Rig::new("fleet", &consul);
    let _rival = rig.replica(free_port());
    let lease = || {
        let path = "/apis/coordination.k8s.io/v1/namespaces/fleet/leases/moorline";
        rig.namespace.cluster.send("GET", path, &Value::Null).unwrap()["spec"].take()
    };
    rig.deploy(&App::new("shop"));
    let first_lease = lease();
    let namespace = rig.namespace.cluster.namespace("fleet");
    let reviews = Repeated::start(move || namespace.admit(&App::new("probe").pod("probe")).err());

    // Each follows the pods of `shop`, and ten of the thousand.
    let identities: Vec<Identity> = (0..20).map(|index| Identity::of(&consul, &format!("caller-{index}"))).collect();
    let mut streams = Vec::new();
    for index in 0..SIDECARS {
        let mut keys = vec![instances_of("shop", "")];
        for service in (index..index + 10).map(|number| name(number % SERVICES)) {
            keys.extend([instances_of(&service, ""), chain_of(&service)]);
        }
        streams.push(identities[index % identities.len()].subscribe(rig.server(), &keys));
    }
    soon("every sidecar has its answers", || streams.iter().all(|stream| stream.answer_count() == 21));
    rig.server().await_metric(&format!("moorline_discovery_streams {SIDECARS}"));

    for is_ready in [false, true, false, true] {
        rig.set_ready("shop-0", is_ready);
        soon("a pod's change reaches every sidecar", || {
            streams.iter().all(|stream| passing(stream, 0) == usize::from(is_ready))
        });
    }

    let refusals: Vec<String> = reviews.finish().into_iter().flatten().collect();
    assert_eq!(refusals, [""; 0]);
    assert!(streams.iter().all(|stream| stream.end().is_none()));
    let last_lease = lease();
    assert_eq!(last_lease["holderIdentity"], first_lease["holderIdentity"]);
    assert_eq!(last_lease["acquireTime"], first_lease["acquireTime"]);
    let peak = rig.server().process.peak_memory();
    println!("at most {peak} MiB");
    assert!(peak < MEMORY_LIMIT);
}
