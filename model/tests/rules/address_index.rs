//! The address index.

use std::net::IpAddr;

use moorline_model::{
    address_index::{self, ListedPod, Listing, Page, Ranges, Scope, ServiceListing},
    consul::catalog::{ClusterId, MAX_META_PAIRS},
    contract::service_name::ServiceName,
    kubernetes::{Condition, Pod, ReadinessGate},
};

use crate::{pod, service};

fn at(text: &str) -> IpAddr {
    text.parse().expect("an address")
}

#[test]
fn a_service_that_is_moving_into_the_mesh_is_outside_it_only_while_no_meshed_pod_serves() {
    let member = |is_meshed: bool, is_ready| {
        let mut pod = pod(&[("connect-inject-status", if is_meshed { "injected" } else { "" })]);
        pod.status.conditions.push(Condition::new("ContainersReady", is_ready, "", String::new()));
        pod
    };
    let is_outside_the_mesh = |pods: &[Pod]| {
        let selected =
            Vec::from_iter(pods.iter().map(|pod| ListedPod { pod, their_proxies: &[], has_one_service: true }));
        Listing::of_service(&service("orders"), &selected, &[]) == Listing::OutsideMesh
    };
    assert!(is_outside_the_mesh(&[member(false, true), member(true, false)]));
    assert!(!is_outside_the_mesh(&[member(false, true), member(true, true)]));
    let mut gated = member(true, true);
    gated.spec.readiness_gates.push(ReadinessGate { condition_type: "example.com/balancer".into() });
    assert!(is_outside_the_mesh(&[member(false, true), gated]));
    assert!(!is_outside_the_mesh(&[member(false, false), member(true, false)]));
    assert_eq!(
        Listing::of_pod(ListedPod { pod: &member(true, false), their_proxies: &[], has_one_service: true }),
        Listing::Closed
    );
}

#[test]
fn pods_outside_the_known_ranges_bring_a_shared_one() {
    let services = Ranges::spanning(["10.96.0.1", "10.96.200.7", "10.96.3.3"].map(at).into_iter());
    assert_eq!(services, ["10.96.0.0/16".parse().unwrap()]);
    let ranges =
        Ranges::new(services, vec!["10.4.0.0/24".parse().unwrap()], ["10.4.0.7", "172.20.1.1"].map(at).into_iter());
    let scopes = ["10.96.9.9", "10.4.0.8", "172.20.200.1", "10.4.1.1"].map(|text| ranges.scope(at(text)));
    assert_eq!(scopes, [Scope::Own, Scope::Own, Scope::Shared, Scope::Outside]);
}

#[test]
fn the_largest_index_fits_consuls_meta_and_loses_nothing_to_plaintext() {
    let cluster = ClusterId::parse("east").unwrap();
    let scattered = (0..5000_u128).map(|index| IpAddr::V6(((0xfd00 + index * 3) << 100).into()));
    let ranges = Ranges::new(Vec::new(), scattered.clone().map(Into::into).collect(), scattered.clone());
    let entry = address_index::ranges_entry(&ranges, &cluster);
    let read: Ranges = address_index::read(&entry.instance).unwrap();
    assert!(
        entry.instance.meta.len() <= MAX_META_PAIRS && scattered.clone().all(|one| read.scope(one) != Scope::Outside)
    );

    let long = Listing::Service(ServiceListing { path: "x".repeat(2000), ..ServiceListing::default() }.into());
    let page: Page = (0..32).map(|last| (IpAddr::from([10, 0, 0, last]), long.clone())).collect();
    let entry = address_index::page_entry(address_index::page_of(at("10.0.0.0")), page, &cluster);
    let read: Page = address_index::read(&entry.instance).unwrap();
    assert!(entry.instance.meta.len() <= MAX_META_PAIRS && read.len() == 32);
    assert!(read.values().all(|listing| [&long, &Listing::Closed].contains(&listing)));
    assert!(ServiceName::claim(&entry.instance.service.to_uppercase()).is_err());
}

#[test]
fn only_a_pods_own_service_stands_for_its_whole_name() {
    let mut pod = pod(&[]);
    pod.spec.init_containers =
        serde_json::from_str(r#"[{"name": "consul-connect-inject-init"}, {"name": "moorline-sidecar"}]"#).unwrap();
    pod.status.conditions.push(Condition::new(
        "moorline.dev/identity",
        true,
        "",
        r#"[{"name": "db", "port": 7000}]"#.into(),
    ));
    let is_whole = |name, has_one_service| {
        let listing =
            Listing::of_service(&service(name), &[ListedPod { pod: &pod, their_proxies: &[], has_one_service }], &[]);
        matches!(listing, Listing::Service(service) if service.main.is_some())
    };
    assert!(is_whole("db", false) && is_whole("other", true));
    assert!(!is_whole("db-primary", false) && !is_whole("db-ignored", true));
}
