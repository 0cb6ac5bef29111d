//! What the first release wrote to Consul.

use std::{collections::BTreeMap, net::IpAddr, time::Instant};

use moorline_cluster::{Change, Object};
use moorline_consul::catalog::NodeServices;
use moorline_controller::planner::{Effect, Input, NodeContents, Planner};
use moorline_model::{
    address_index::{self, ForeignEntries, Listing, Page, Part, Ranges, Scope},
    consul::catalog::{Check, Instance, NewerFields, tagged},
    finding::Code,
    kubernetes::Service,
    registration::{
        mesh,
        port_map::{DialPort, PortMap, ProxyPorts},
        startup::{OwnPod, Progress},
    },
};

use crate::{cluster, config, frozen, pod};

const NODE: &str = "node-moorline-first";

fn services_on(node: &str) -> NodeServices {
    frozen(&format!("consul/{node}.services.json"))
}

fn checks_on(node: &str) -> Vec<Check> {
    frozen(&format!("consul/{node}.checks.json"))
}

fn instance_of(service: &str) -> Instance {
    services_on(NODE).services.into_iter().find(|instance| instance.service == service).expect("an instance")
}

fn progress_of(stem: &str) -> Progress {
    let pod = pod(stem);
    let own_pod = OwnPod { uid: pod.metadata.uid, address: Some(pod.status.pod_ip), ..OwnPod::default() };
    own_pod.progress(&services_on(NODE).services)
}

/// Gives the planner all objects of one kind, as a watch's first list does.
fn list<T: Object>(planner: &mut Planner, plural: &str, input: fn(Box<Change<T>>) -> Input) {
    let objects: Vec<T> = frozen(&format!("kubernetes/{plural}.json"));
    let uids = objects.iter().map(|object| object.meta().uid.clone()).collect();
    for object in objects {
        planner.take(input(Change::Put(object).into()), Instant::now());
    }
    planner.take(input(Change::Listed(uids).into()), Instant::now());
}

fn virtual_ips() -> BTreeMap<IpAddr, String> {
    let mut names = BTreeMap::new();
    for node in [NODE, "silent-moorline-first"] {
        for proxy in services_on(node).services {
            if let Some(address) = proxy.tagged_address(tagged::VIRTUAL_IP) {
                names.insert(address.ip(), proxy.proxy.destination_service_name);
            }
        }
    }
    names
}

#[test]
fn a_new_leader_finds_every_entry_and_condition_as_it_would_write_them() {
    let mut planner = Planner::new(config(), cluster());
    list(&mut planner, "pods", Input::Pod);
    list(&mut planner, "services", Input::Service);
    list(&mut planner, "nodes", Input::Node);
    list(&mut planner, "namespaces", Input::Namespace);
    list(&mut planner, "servicecidrs", Input::ServiceRange);
    list(&mut planner, "endpointslices", Input::Slice);
    planner.take(
        Input::ForeignEntries(ForeignEntries { virtual_ips: virtual_ips(), ..ForeignEntries::default() }),
        Instant::now(),
    );

    let mut nodes_read = Vec::new();
    let mut effects = planner.plan(Instant::now());
    while let Some(effect) = effects.pop() {
        match effect {
            Effect::ReadNode { node } => {
                let contents = NodeContents::new(&services_on(&node), &checks_on(&node), &cluster(), NewerFields::ALL);
                nodes_read.push(node.clone());
                planner.take(Input::NodeRead { node, contents: Some(contents) }, Instant::now());
            }
            Effect::Report { subject, finding } => {
                assert_eq!((subject.name.as_str(), finding.code), ("ledger", Code::MultipleServices));
            }
            other => panic!("the planner wants to change what the first release stored: {other:#?}"),
        }
        effects.extend(planner.plan(Instant::now()));
    }

    nodes_read.sort();
    assert_eq!(nodes_read, ["k8s-addresses-moorline-first", "k8s-sync-moorline-first", NODE, "silent-moorline-first"]);
    assert_eq!(planner.counts().pending_writes, 0);
}

#[test]
fn connect_init_finds_both_proxies_of_a_multi_port_pod() {
    let Progress::Registered(proxies) = progress_of("gate") else { panic!("the pod is not registered") };
    let names: Vec<&str> = proxies.iter().map(|proxy| proxy.proxy.destination_service_name.as_str()).collect();
    assert_eq!(names, ["gate", "gate-admin"]);
}

#[test]
fn connect_init_reads_the_finding_of_a_blocked_pod() {
    let Progress::Blocked(finding) = progress_of("ledger") else { panic!("the pod is not blocked") };
    assert_eq!(finding.code, Code::MultipleServices);
    assert!(finding.fix.contains("kubectl -n kept label service ledger-peers"), "{finding}");
}

#[test]
fn a_caller_reads_from_a_proxy_which_port_stands_behind_each_of_a_services() {
    let proxy = instance_of("api-sidecar-proxy");
    let port_map = PortMap::read(&proxy, &cluster()).expect("the proxy's moorline_reach is readable");
    let dial_port = |port| port_map.dial_port(ProxyPorts::of(&proxy), "kept/api", port);
    assert_eq!(
        [dial_port(80), dial_port(9000), dial_port(81)],
        [Some(DialPort::Mesh(20000)), Some(DialPort::Redirected(9090)), None]
    );
}

#[test]
fn a_sidecar_finds_pods_services_and_virtual_ips_in_the_address_index() {
    let entries = services_on(&address_index::node_name(&cluster())).services;
    let entry = |part: Part| {
        let is_it = |entry: &&Instance| entry.id == part.id(&cluster()) && entry.service == part.service();
        entries.iter().find(is_it).expect("the address index has this part")
    };
    let listing = |address: IpAddr| {
        let page: Page =
            address_index::read(entry(Part::Page(address_index::page_of(address)))).expect("a readable page");
        page[&address].clone()
    };
    let address_of = |stem| pod(stem).address().expect("an address");

    let ranges: Ranges = address_index::read(entry(Part::Ranges)).expect("readable ranges");
    assert_eq!(ranges.scope(address_of("api")), Scope::Own);
    assert_eq!(ranges.scope([192, 0, 2, 1].into()), Scope::Outside);

    assert_eq!(listing(address_of("cache")), Listing::OutsideMesh);
    assert_eq!(listing(address_of("ledger")), Listing::Closed);
    assert_eq!(listing(address_of("api")).pod_dial_port(9101), Some(("api", DialPort::Plaintext(9101))));

    let services: Vec<Service> = frozen("kubernetes/services.json");
    let api = services.iter().find(|service| service.name() == "api").expect("the Service");
    let Listing::Service(of_api) = listing(api.cluster_ips().next().expect("a cluster IP")) else {
        panic!("the Service is listed as something else")
    };
    assert_eq!(of_api.main.map(|main| main.name), Some("api".into()));

    for (address, name) in virtual_ips() {
        assert_eq!(listing(address), Listing::Virtual(name));
    }
}

#[test]
fn a_sidecar_tells_a_silent_node_from_an_unready_pod() {
    assert!(checks_on("silent-moorline-first").iter().all(mesh::blames_only_the_node));
    assert!(!checks_on(NODE).iter().any(mesh::blames_only_the_node));
}

#[test]
fn the_controller_knows_whose_login_token_it_is() {
    let stub = moorline_tests::Stub::answering(crate::frozen_text("consul/login-tokens.json"));
    let mut settings = moorline_consul::Settings::default();
    settings.set_address(&stub.url).expect("an address");
    let runtime = tokio::runtime::Runtime::new().expect("a runtime");
    let tokens = runtime.block_on(async {
        let consul = moorline_consul::Client::new(settings).expect("a client");
        consul.login_tokens("moorline").await.expect("the tokens are readable")
    });

    let [token] = &tokens[..] else { panic!("{tokens:?}") };
    assert_eq!([&token.cluster, &token.namespace, &token.pod], ["first", "kept", "web"]);
    assert_eq!(token.uid, pod("web").metadata.uid);
}
