//! The pods that the first release injected.

use std::collections::BTreeMap;

use moorline_model::{
    annotations::dependencies::Dependencies,
    consul::catalog::Instance,
    contract::{
        injected_pod::env,
        probe::Probe,
        redirect::{Redirect, Span},
        scrape::Scrape,
    },
    identity::Identity,
    injection::decision::{self, Decision},
};
use moorline_tests::{items, text, variables_of};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{config, frozen, pod};

/// The variables of one injected container.
fn variables(stem: &str, container: &str) -> BTreeMap<String, String> {
    let pods: Vec<Value> = frozen("kubernetes/pods.json");
    let pod = pods.iter().find(|pod| text(&pod["metadata"]["name"]).starts_with(stem)).expect("the pod");
    let index = items(&pod["spec"]["initContainers"]).iter().position(|one| one["name"] == container);
    variables_of(pod, index.expect("the container")).map(|(name, value)| (name.into(), value.into())).collect()
}

fn parsed<T: DeserializeOwned>(variables: &BTreeMap<String, String>, name: &str) -> T {
    serde_json::from_str(&variables[name]).unwrap_or_else(|error| panic!("{name}: {error}"))
}

#[test]
fn they_count_as_injected_and_keep_their_redirection() {
    for (stem, is_redirected) in [("api", true), ("web", true), ("seven", true), ("gate", false)] {
        let pod = pod(stem);
        assert_eq!(decision::decide(&pod, None, &config()), Decision::Injected, "{stem}");
        assert_eq!(pod.is_redirected(), is_redirected, "{stem}");
    }
}

#[test]
fn their_condition_gives_their_names_services_and_ports() {
    let Identity { services } = Identity::recorded(&pod("gate")).expect("the condition is readable");
    let read: Vec<_> = services.iter().map(|role| (&*role.name, role.service.as_deref(), role.port)).collect();
    assert_eq!(read, [("gate", Some("gate"), 8080), ("gate-admin", Some("gate-admin"), 9090)]);
}

#[test]
fn a_sidecar_reads_its_variables() {
    let variables = variables("api", "moorline-sidecar");
    for name in [env::CLUSTER, env::CONSUL_ADDRESS, env::CONSUL_GRPC_PORT, env::LEAF_SOURCE, env::DRAIN, env::POD_UID] {
        assert!(!variables[name].is_empty(), "{name}");
    }

    let redirect: Redirect = parsed(&variables, env::REDIRECT);
    assert!(redirect.inbound_ports.contains(&Span { low: 9100, high: 9102 }));
    assert_eq!(redirect.outbound_networks, ["192.0.2.0/24".parse().expect("a network")]);
    assert_eq!(redirect.dns_domain.as_deref(), Some("consul"));

    let probes: Vec<Probe> = parsed(&variables, env::PROBES);
    assert_eq!((probes[0].listener, probes[0].port), (20400, 8080));

    let scrape: Scrape = parsed(&variables, env::METRICS);
    assert_eq!((scrape.own.port, scrape.app.map(|app| app.port)), (20200, Some(8080)));
}

#[test]
fn the_wait_reads_its_dependencies() {
    let dependencies: Dependencies = parsed(&variables("web", "moorline-wait"), env::DEPENDENCIES);
    assert_eq!(Vec::from_iter(dependencies.all.iter().map(ToString::to_string)), ["api"]);
}

#[test]
fn a_sidecar_reads_the_registration_that_connect_init_left() {
    let proxies: Vec<Instance> = frozen("kubernetes/web-proxies.json");
    let upstreams = &proxies[0].proxy.upstreams;
    let ports: Vec<_> = upstreams.iter().map(|one| (one.destination_name.as_str(), one.local_bind_port)).collect();
    assert_eq!(ports, [("api", 7000), ("gate-admin", 7001)]);
}
