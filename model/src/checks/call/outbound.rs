//! The caller's side of a call: the name, the redirect, the Service, the route and the instances.

use std::net::IpAddr;

use super::{CalledService, Explanation, Facts, Outcome, State, Stop, explain_command};
use crate::{
    contract::{
        keys,
        trace::{OutboundAnswer, Routing, Split, Way},
    },
    finding::{Code, Finding},
    text::quoting::{quoted, shell_word},
};

pub(super) fn follow(facts: &Facts, explanation: &mut Explanation) -> Outcome {
    let (address, way) = match &facts.answer {
        OutboundAnswer::Resolved { address, way } => (*address, way),
        OutboundAnswer::NoSuchName(cause) => return no_such_name(facts, cause, explanation),
    };
    let by_whom = if facts.why_not_asked.is_some() { ", by Kubernetes' objects" } else { "" };
    if facts.host.parse() != Ok(address) {
        explanation.add("name", State::Ok, format!("{} is {address}{by_whom}", facts.host));
    }

    redirect(facts, address, way, explanation)?;
    let routing = if let Way::Mesh(routing) = way { Some(&**routing) } else { None };
    if let Some(called) = &facts.service {
        service(facts, called, explanation)?;
    }
    if let Some(routing) = routing {
        route(facts, routing, explanation)?;
    }
    instances(facts, routing, explanation)
}

fn no_such_name(facts: &Facts, cause: &str, explanation: &mut Explanation) -> Outcome {
    let host = &facts.host;
    let fix = match (&facts.service, facts.similar_names.first()) {
        // A headless Service has a name only while it has a ready pod.
        (Some(called), _) if called.service.is_headless() && called.serving_pods().is_empty() => {
            return explanation.broken("name", no_pods(called));
        }
        (Some(called), _) if host.starts_with(&format!("{}.", called.service.name())) || host == called.service.name() => {
            "that Service exists, so check the cluster's DNS and its domain, and that NetworkPolicies let this pod reach port 53"
                .into()
        }
        (Some(called), _) => format!("Service {} has no ready pod with that host name; call one that it has", called.service.metadata.path()),
        (None, Some(_)) => format!("call {}", facts.similar_names.join(" or ")),
        (None, None) if facts.why_not_asked.is_some() && host.contains('.') => {
            explanation.add("name", State::Unknown, format!("{host} is no Service's name, and no sidecar can look it up: {cause}"));
            return Err(Stop);
        }
        (None, None) if host.ends_with(".consul") => {
            format!("register that service, and let the pod ask for Consul's names:\n  {}: \"true\"", keys::CONSUL_DNS)
        }
        (None, None) => "correct the name, or create a Service of that name".into(),
    };
    let message = format!("pod {} finds no address for {host}\n{cause}", facts.caller.pod.metadata.path());
    explanation.broken("name", Finding::new(Code::NameNotFound, message, fix))
}

fn redirect(facts: &Facts, address: IpAddr, way: &Way, explanation: &mut Explanation) -> Outcome {
    const STEP: &str = "redirect";
    let port = facts.port;
    let (state, text) = match (way, &facts.why_not_asked) {
        (Way::Mesh(_), Some(cause)) => {
            (State::Unknown, format!("taken to go through the sidecar, which was not asked: {cause}"))
        }
        (Way::Mesh(routing), None) if routing.is_upstream => {
            (State::Ok, format!("port {port} is the sidecar's listener for the upstream {}", routing.service))
        }
        (Way::Mesh(routing), None) => (State::Ok, format!("the sidecar takes it, as a call to {}", routing.service)),
        (Way::WithinPod(listening), None) if !listening.contains(&port) => {
            let message =
                format!("nothing in this pod listens on port {port}, and none of its upstreams has that port");
            let fix = format!(
                "call the Service by its name, or add to the pod's upstreams:\n  {}: \"SERVICE:{port}\"",
                keys::UPSTREAMS
            );
            return explanation.broken(STEP, Finding::new(Code::NoUpstream, message, fix));
        }
        (Way::WithinPod(_), not_asked) => {
            match not_asked {
                None => explanation.add(
                    STEP,
                    State::Ok,
                    format!("it stays in the pod, where a container listens on port {port}"),
                ),
                Some(_) => explanation.add(
                    STEP,
                    State::Unknown,
                    format!("it stays in the pod, and no upstream has port {port}"),
                ),
            }
            return Err(Stop);
        }
        (Way::Unknown(cause), _) => {
            let message =
                format!("the sidecar refuses calls to {address}, as it cannot tell what stands behind it\n{cause}");
            let fix = format!(
                "see whether it has its discovery stream:\n  {}\n\
                 for a host that is outside the cluster but within its ranges, add the address to the chart value \
                 connectInject.transparentProxy.outsideRanges",
                explain_command(&facts.caller.pod)
            );
            return explanation.broken(STEP, Finding::new(Code::AddressUnknown, message, fix));
        }
        (Way::OutsideMesh { is_allowed: false }, _) => {
            let message = format!("{address} is outside the mesh, and this pod may call only the mesh");
            let fix = format!(
                "put the callee into the mesh, or behind a terminating gateway,\n\
                 or let this pod call that address on every port, with no mTLS:\n  {}: \"{}\"",
                keys::EXCLUDE_OUTBOUND_CIDRS,
                with_excluded_network(facts, address)
            );
            return explanation.broken(STEP, Finding::new(Code::OutsideMeshRefused, message, fix));
        }
        (Way::OutsideMesh { .. }, _) => {
            (State::Ok, "the callee is outside the mesh, so the sidecar passes the call on as it is".into())
        }
        (Way::NotRedirected, _) if !facts.caller.pod.is_meshed() => {
            (State::Ok, "this pod has no sidecar, and calls directly".into())
        }
        (Way::NotRedirected | Way::ExcludedPort | Way::ExcludedNetwork, _) => {
            return past_the_sidecar(facts, way, explanation);
        }
    };
    explanation.add(STEP, state, text);
    Ok(())
}

/// The value of the annotation for excluded networks, with `address` added.
fn with_excluded_network(facts: &Facts, address: IpAddr) -> String {
    let network = ipnet::IpNet::from(address);
    match facts.caller.pod.metadata.annotation(keys::EXCLUDE_OUTBOUND_CIDRS) {
        Some(others) if !others.trim().is_empty() => format!("{},{network}", others.trim()),
        _ => network.to_string(),
    }
}

/// A call that goes round the sidecar is broken only if the callee asks for a certificate.
fn past_the_sidecar(facts: &Facts, way: &Way, explanation: &mut Explanation) -> Outcome {
    let (cause, fix) = match way {
        Way::ExcludedPort => (
            format!("port {} is excluded from the redirect", facts.port),
            format!("remove that port from {}", keys::EXCLUDE_OUTBOUND_PORTS),
        ),
        Way::ExcludedNetwork => (
            "the address is excluded from the redirect".into(),
            format!("remove its network from {}", keys::EXCLUDE_OUTBOUND_CIDRS),
        ),
        _ => (
            "this pod has no transparent proxy".into(),
            format!(
                "set {}: \"true\",\nor list the service in {}, and call it on localhost",
                keys::TRANSPARENT_PROXY,
                keys::UPSTREAMS
            ),
        ),
    };
    let Some(callee) = facts.callees.iter().find(|callee| callee.misses_mtls()) else {
        explanation.add("redirect", State::Ok, format!("the call goes round the sidecar, as {cause}"));
        return Ok(());
    };
    let message = format!("the call goes round the sidecar, as {cause}, and {} needs mTLS", callee.describe());
    explanation.broken("redirect", Finding::new(Code::NotRedirected, message, fix))
}

fn service(facts: &Facts, called: &CalledService, explanation: &mut Explanation) -> Outcome {
    const STEP: &str = "service";
    let (port, path) = (facts.port, called.service.metadata.path());
    if called.service.is_headless() {
        explanation.add(STEP, State::Ok, format!("{path} is headless, so a pod's own port {port} is called"));
        return Ok(());
    }
    if !called.service.tcp_ports().any(|known| known.port == port) {
        let ports: Vec<String> = called.service.tcp_ports().map(|known| known.port.to_string()).collect();
        let mut fix = format!("add port {port} to the Service");
        if !ports.is_empty() {
            fix = format!("call its port {}, or {fix}", ports.join(" or "));
        }
        return explanation
            .broken(STEP, Finding::new(Code::NoSuchPort, format!("Service {path} has no TCP port {port}"), fix));
    }
    let text = match called.pods.iter().find_map(|pod| called.target(port, pod)) {
        Some(target) => format!("{path} leads its port {port} to its pods' port {target}"),
        None if called.pods.is_empty() => format!("{path} has port {port}"),
        None => {
            let message = format!("Service {path} leads its port {port} to a port's name that none of its pods has");
            let fix = "correct that targetPort, or give the container's port that name";
            return explanation.broken(STEP, Finding::new(Code::NoSuchPort, message, fix));
        }
    };
    explanation.add(STEP, State::Ok, text);
    Ok(())
}

fn route(facts: &Facts, routing: &Routing, explanation: &mut Explanation) -> Outcome {
    const STEP: &str = "route";
    if facts.why_not_asked.is_some() {
        explanation.add(
            STEP,
            State::Unknown,
            "its traffic rules are not followed, as only the sidecar knows how it applies them",
        );
        return Ok(());
    }
    let service = &routing.service;
    if let Some(cause) = &routing.refusal {
        let message = format!("the sidecar has no route to {service}: {cause}");
        let fix = format!(
            "correct the config entries or the upstream that this names; this lists what the sidecar cannot do:\n  {}",
            explain_command(&facts.caller.pod)
        );
        return explanation.broken(STEP, Finding::new(Code::NoRoute, message, fix));
    }
    let mut text = match (&routing.request, routing.route) {
        (None, _) if routing.skips_traffic_rules => {
            format!(
                "it is carried as TCP; {service}'s traffic rules apply only to a Service's port that leads to its registered port"
            )
        }
        (None, _) => format!("{service} is carried as TCP"),
        (Some(request), Some(number)) => {
            format!("route {number} of {service}'s router takes it, as {} {}", request.method, request.path)
        }
        (Some(request), None) => format!("{service}'s default route takes {} {}", request.method, request.path),
    };
    for split in &routing.splits {
        if routing.splits.len() > 1 || split.name != *service || !split.filter.is_empty() {
            text += &format!("\n{:.0}% to {}", split.share * 100.0, describe(split));
        }
    }
    for unmet in &routing.unmet {
        text += &format!("\n[needs-dataplane] its traffic rules have {unmet}");
    }
    explanation.add(STEP, if routing.unmet.is_empty() { State::Ok } else { State::Unknown }, text);
    Ok(())
}

fn describe(split: &Split) -> String {
    if split.filter.is_empty() { split.name.clone() } else { format!("{}, where {}", split.name, split.filter) }
}

fn instances(facts: &Facts, routing: Option<&Routing>, explanation: &mut Explanation) -> Outcome {
    const STEP: &str = "instances";
    let has_selector = |called: &&CalledService| called.service.selector().is_some();
    let called = facts.service.as_ref().filter(has_selector);
    let without_pods = called.filter(|called| called.serving_pods().is_empty());

    let mut lines = Vec::new();
    for split in routing.iter().flat_map(|routing| &routing.splits).filter(|split| split.share > 0.0) {
        if split.count == 0 {
            let is_the_service =
                routing.is_some_and(|routing| routing.service == split.name || routing.service.is_empty());
            let finding = match without_pods {
                Some(called) if is_the_service => no_pods(called),
                _ => no_instance(split),
            };
            return explanation.broken(STEP, finding);
        }
        lines.push(format!("{} has {} that can take the call", split.name, split.count));
    }
    if routing.is_none() {
        if let Some(called) = without_pods {
            return explanation.broken(STEP, no_pods(called));
        }
        if facts.callees.is_empty() {
            explanation.add(STEP, State::Unknown, "the address is no pod's, so the call is not followed further");
            return Err(Stop);
        }
    }
    if let Some(called) = called.filter(|called| !called.pods.is_empty()) {
        let ready = called.pods.iter().filter(|pod| pod.has_true_condition("Ready")).count();
        lines.push(format!("{ready} of the Service's {} pod(s) are ready", called.pods.len()));
    }
    let names: Vec<String> = facts.callees.iter().map(|callee| callee.describe()).collect();
    lines.push(format!("following {}", names.join(", ")));
    explanation.add(STEP, State::Ok, lines.join("\n"));
    Ok(())
}

fn no_pods(called: &CalledService) -> Finding {
    let service = &called.service.metadata;
    let Some(first) = called.pods.first() else {
        let selector: Vec<String> =
            called.service.spec.selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let message = format!("Service {} selects no pod: none has the labels {}", service.path(), selector.join(","));
        let fix = format!(
            "start its workload, or correct its selector; this finds a near miss:\n  moorline check --live -n {}",
            shell_word(&service.namespace)
        );
        return Finding::new(Code::NoInstance, message, fix);
    };
    let message = format!("none of the {} pod(s) of Service {} is ready", called.pods.len(), service.path());
    Finding::new(Code::NoInstance, message, format!("see why:\n  {}", explain_command(first)))
}

fn no_instance(split: &Split) -> Finding {
    let mut message =
        format!("{:.0}% of these calls go to {}, which has no passing instance", split.share * 100.0, split.name);
    if let Some(cause) = &split.failure {
        message += &format!("\n{cause}");
    }
    let fix = if split.filter.is_empty() {
        "start a meshed pod of that service, or see with moorline explain why its pods are not ready".into()
    } else {
        format!(
            "start pods that match the subset's filter {}, as with the annotation {}KEY,\nor correct the filter, or send that subset no calls",
            quoted(&split.filter),
            keys::META_PREFIX
        )
    };
    Finding::new(Code::NoInstance, message, fix)
}
