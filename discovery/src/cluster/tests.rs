//! What a replica answers, from the objects that its watches have seen.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;

const CLUSTER_IP: &str = "10.96.0.20";

fn parsed<T: DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}

fn meta(namespace: &str, name: &str) -> Value {
    json!({"namespace": namespace, "name": name, "uid": format!("{namespace}/{name}")})
}

fn plain_pod(name: &str, address: &str) -> Value {
    let mut metadata = meta("shop", name);
    metadata["labels"] = json!({"app": name});
    let containers = json!([{"name": "app", "ports": [{"containerPort": 8080}]}]);
    json!({"metadata": metadata, "spec": {"nodeName": "node", "containers": containers},
        "status": {"podIP": address, "podIPs": [{"ip": address}], "phase": "Running"}})
}

/// This is a pod of the first release, as that stored it, which the controller has registered as `api`.
fn meshed_pod(address: &str) -> Value {
    let pods: Vec<Value> =
        serde_json::from_str(include_str!("../../../tests/released/0ab53bc/kubernetes/pods.json")).unwrap();
    let mut pod = pods.into_iter().find(|pod| pod["metadata"]["labels"]["app"] == "api").unwrap();
    pod["metadata"]["namespace"] = "shop".into();
    pod["status"]["podIP"] = address.into();
    pod["status"]["podIPs"] = json!([{"ip": address}]);
    pod
}

fn service(name: &str, selector: Value) -> Value {
    let ports = json!([{"name": "http", "port": 80, "targetPort": 8080}]);
    json!({"metadata": meta("shop", name), "spec": {"selector": selector, "clusterIP": CLUSTER_IP, "ports": ports}})
}

fn slice(service: &str, addresses: &[&str]) -> Value {
    let mut metadata = meta("shop", "slice");
    metadata["labels"] = json!({"kubernetes.io/service-name": service});
    let claim = json!({"kind": "Pod", "namespace": "shop", "name": "someone-else"});
    let endpoints: Vec<Value> = addresses.iter().map(|one| json!({"addresses": [one], "targetRef": claim})).collect();
    json!({"metadata": metadata, "ports": [{"name": "http", "port": 8080}], "endpoints": endpoints})
}

fn put<T: DeserializeOwned>(json: Value) -> Box<Change<T>> {
    Change::Put(parsed(json)).into()
}

fn listed<T>() -> Box<Change<T>> {
    Change::Listed(HashSet::new()).into()
}

fn first_inputs() -> Vec<Input> {
    vec![
        Input::Pod(listed()),
        Input::Service(listed()),
        Input::Slice(listed()),
        Input::Node(listed()),
        Input::ServiceRange(listed()),
        Input::ForeignEntries(ForeignEntries::default()),
        Input::RoutedServices(RoutedServices::default()),
    ]
}

impl Cluster {
    /// Its one node has the pods' range 10.4.0.0/24.
    fn empty() -> Self {
        let mut cluster = Self::new(Config::default());
        cluster.see(first_inputs());
        cluster.see([Input::Node(put(json!({"metadata": meta("", "node"), "spec": {"podCIDRs": ["10.4.0.0/24"]}})))]);
        cluster
    }

    fn see(&mut self, inputs: impl IntoIterator<Item = Input>) -> Changes {
        for input in inputs {
            self.take(input);
        }
        self.update()
    }

    fn ask(&self, key: Value) -> Value {
        serde_json::from_slice(&self.answer(&parsed(key))).unwrap()
    }

    fn stands_for(&self) -> Value {
        self.ask(json!({"address": CLUSTER_IP}))["service"]["main"]["name"].take()
    }

    fn endpoints_of_the_service(&self) -> Value {
        self.ask(json!({"endpoints": {"cluster_ip": format!("{CLUSTER_IP}:80")}}))["endpoints"].take()
    }
}

fn routed(name: &str) -> Input {
    Input::RoutedServices(RoutedServices { names: [name.to_owned()].into(), ..RoutedServices::default() })
}

#[test]
fn nothing_is_known_until_every_list_is_whole() {
    for missing in 0..first_inputs().len() {
        let mut inputs = first_inputs();
        let last = inputs.remove(missing);
        let mut cluster = Cluster::new(Config::default());
        cluster.see(inputs);
        assert!(!cluster.is_complete(), "without input {missing}");
        cluster.see([last]);
        assert!(cluster.is_complete());
    }
}

#[test]
fn a_slice_gives_addresses_but_the_pods_at_those_give_the_identities() {
    let mut cluster = Cluster::empty();
    cluster.see([
        Input::Pod(put(meshed_pod("10.4.0.1"))),
        Input::Pod(put(plain_pod("kiosk", "10.4.0.2"))),
        Input::Service(put(service("mixed", json!({})))),
        Input::Slice(put(slice("mixed", &["10.4.0.1", "10.4.0.2", "10.4.0.3", "192.0.2.9"]))),
    ]);

    // 10.4.0.3 is in the pods' range and unknown, so it is not guessed to be plain.
    let expected = json!([
        {"host": "10.4.0.1", "port": {"mesh": 20000}, "pod": {"service": "api", "first_address": "10.4.0.1"}},
        {"host": "10.4.0.2", "port": {"plaintext": 8080}, "pod": null},
        {"host": "192.0.2.9", "port": {"plaintext": 8080}, "pod": null},
    ]);
    assert_eq!(cluster.endpoints_of_the_service(), expected);
}

#[test]
fn a_service_turns_meshed_when_a_meshed_pod_takes_an_address_in_its_slice() {
    let mut cluster = Cluster::empty();
    cluster.see([Input::Service(put(service("manual", json!({})))), Input::Slice(put(slice("manual", &["10.4.0.1"])))]);
    assert_eq!(cluster.ask(json!({"address": CLUSTER_IP})), "plain");
    assert_eq!(cluster.endpoints_of_the_service(), json!([]));

    let changes = cluster.see([Input::Pod(put(meshed_pod("10.4.0.1")))]);

    assert!(changes.addresses.contains(&CLUSTER_IP.parse().unwrap()) && changes.consul_services.contains("api"));
    assert_eq!(cluster.endpoints_of_the_service()[0]["pod"]["service"], "api");
}

#[test]
fn a_service_that_has_lost_its_pods_still_stands_for_their_name() {
    let mut cluster = Cluster::empty();
    let pod = meshed_pod("10.4.0.1");
    cluster.see([Input::Service(put(service("api", json!({"app": "api"})))), Input::Pod(put(pod.clone()))]);
    assert_eq!(cluster.stands_for(), "api");

    cluster.see([Input::Pod(Change::Gone(parsed(pod)).into())]);

    assert_eq!(cluster.stands_for(), "api");
    assert_eq!(cluster.ask(json!({"address": "10.4.0.1"})), Value::Null);
}

#[test]
fn a_service_that_never_had_pods_stands_for_its_name_only_if_that_has_traffic_rules() {
    let mut cluster = Cluster::empty();
    cluster.see([Input::Service(put(service("api", json!({"app": "api"}))))]);
    assert_eq!(cluster.ask(json!({"address": CLUSTER_IP})), "plain");

    let changes = cluster.see([routed("api")]);

    assert!(changes.addresses.contains(&CLUSTER_IP.parse().unwrap()));
    assert_eq!(cluster.stands_for(), "api");
}

#[test]
fn a_plain_service_stays_plain_without_its_pods_whatever_consul_has_under_its_name() {
    let mut cluster = Cluster::empty();
    let pod = plain_pod("kiosk", "10.4.0.2");
    cluster.see([routed("kiosk"), Input::Service(put(service("kiosk", json!({"app": "kiosk"}))))]);
    cluster.see([Input::Pod(put(pod.clone()))]);
    cluster.see([Input::Pod(Change::Gone(parsed(pod)).into())]);

    assert_eq!(cluster.ask(json!({"address": CLUSTER_IP})), "plain");
}

#[test]
fn an_external_address_that_two_services_claim_stands_for_neither() {
    let claiming = |name: &str, cluster_ip: &str| {
        let mut service = service(name, json!({"app": "api"}));
        service["metadata"]["labels"] = json!({"consul.hashicorp.com/service-ignore": "true"});
        service["spec"]["clusterIP"] = cluster_ip.into();
        service["spec"]["externalIPs"] = json!(["192.0.2.7"]);
        Input::Service(put(service))
    };
    let mut cluster = Cluster::empty();
    cluster.see([Input::Pod(put(meshed_pod("10.4.0.1"))), claiming("first", "10.96.0.21")]);
    assert_eq!(cluster.ask(json!({"external_address": "192.0.2.7:80"})), "10.96.0.21:80");

    assert!(cluster.see([claiming("second", "10.96.0.22")]).ranges);

    assert_eq!(cluster.ask(json!({"external_address": "192.0.2.7:80"})), Value::Null);
}
