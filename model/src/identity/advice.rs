//! The wording of the findings about a pod's identity.

use std::collections::BTreeSet;

use super::{Candidate, Identity, MAX_ALIKE_SERVICES};
use crate::{
    contract::keys,
    finding::{Code, Finding, Place},
    kubernetes::{Pod, Service, ServiceType},
    text::quoting::{quoted, shell_word},
};

/// consul-k8s fails with this phrase too, so it is what people search for.
pub const MULTIPLE_SERVICES: &str = "multiple Consul services registered for this pod, and it can only be one";
/// kubectl's default profile copies our containers, but not the labels or annotations that they need.
pub const DEBUG_COPY: &str = "if this is a copy from kubectl debug, make one that runs outside the mesh, with:\n  \
                              --profile=general --keep-init-containers=false";
/// This keeps the whole finding within the 4,096 bytes of a termination message.
pub(crate) const MAX_LISTED: usize = 12;

fn selectors(services: &[&Service]) -> Vec<Place> {
    services.iter().map(|service| Place::object("Service", &service.metadata, "/spec/selector")).collect()
}

fn table(services: &[&Service]) -> String {
    let listed = &services[..services.len().min(MAX_LISTED)];
    let width = listed.iter().map(|service| service.name().len()).max().unwrap_or(0);
    let mut table = String::new();
    for service in listed {
        let ignored = if service.is_ignored() { ", ignored" } else { "" };
        table += &format!("\n  {:width$}  {}{ignored}", service.name(), service.type_name());
    }
    if services.len() > listed.len() {
        table += &format!("\n  and {} more", services.len() - listed.len());
    }
    table
}

fn selected_by(pod: &Pod, services: &[&Service]) -> String {
    let select = if services.len() == 1 { "Service selects" } else { "Services select" };
    let at_least = if services.len() >= MAX_ALIKE_SERVICES { "at least " } else { "" };
    format!("{at_least}{} Kubernetes {select} {}:{}", services.len(), pod.metadata.path(), table(services))
}

pub fn ignore_command(namespace: &str, names: &[&str]) -> String {
    let names: Vec<String> = names.iter().map(|name| shell_word(name)).collect();
    format!("kubectl -n {} label service {} {}=true", shell_word(namespace), names.join(" "), keys::SERVICE_IGNORE)
}

fn ignore_services(pod: &Pod, services: &[&Service]) -> String {
    let names: Vec<&str> = services.iter().map(|service| service.name()).collect();
    let labelled = services.iter().any(|service| service.metadata.labels.contains_key(keys::SERVICE_IGNORE));
    ignore_command(&pod.metadata.namespace, &names) + if labelled { " --overwrite" } else { "" }
}

/// Whether the Service's callers are likely to be outside the mesh, as a load balancer and Prometheus are.
fn serves_outsiders(service: &Service) -> bool {
    let ports = &service.spec.ports;
    let is_exposed = matches!(service.spec.kind, ServiceType::NodePort | ServiceType::LoadBalancer);
    let has_only_metrics_ports = !ports.is_empty() && ports.iter().all(|port| is_about_metrics(&port.name));
    is_exposed || is_about_metrics(service.name()) || has_only_metrics_ports
}

fn is_about_metrics(name: &str) -> bool {
    ["metrics", "exporter", "prometheus", "stats"].iter().any(|word| name.contains(word))
}

/// Ignoring a Service does not let its callers in when they have no certificate.
fn outside_callers(pod: &Pod, services: &[&Service]) -> String {
    let outside: Vec<&&Service> = services.iter().filter(|service| serves_outsiders(service)).collect();
    let named_ports = pod.named_ports();
    let ports: BTreeSet<u16> = outside.iter().flat_map(|service| service.targets(&named_ports)).collect();
    if ports.is_empty() {
        return String::new();
    }
    let ports: Vec<String> = ports.iter().take(MAX_LISTED).map(u16::to_string).collect();
    format!(
        "\ncallers of {} come from outside the mesh; under transparent proxy, also let them in:\n  {}: \"{}\"",
        quoted(outside[0].name()),
        keys::EXCLUDE_INBOUND_PORTS,
        ports.join(",")
    )
}

pub(crate) fn multiple_services(candidate: &Candidate<'_>, counting: &[&Service]) -> Finding {
    let pod = candidate.pod;
    // Where no choice is obvious, an app's main Service tends to be for the mesh, have a cluster IP and a short name.
    let rank = |service: &&Service| (serves_outsiders(service), service.is_headless(), service.name().len());
    let keep = candidate.obvious_choice(counting).or(counting.iter().copied().min_by_key(rank));
    let keep = keep.map_or("", Service::name);
    let others: Vec<&Service> = counting.iter().copied().filter(|service| service.name() != keep).collect();
    let annotation = format!("in the pod template, with the annotation:\n  {}: {keep}", keys::KUBERNETES_SERVICE);
    let fix = if others.len() <= MAX_LISTED {
        format!(
            "keep {} as this pod's name in Consul, and have the {} ignored:\n  {}\nor choose {annotation}",
            quoted(keep),
            if others.len() == 1 { "other" } else { "others" },
            ignore_services(pod, &others),
        )
    } else {
        format!("choose {annotation}")
    };
    let message = format!("{MULTIPLE_SERVICES}\n{}", selected_by(pod, counting));
    Finding::new(Code::MultipleServices, message, fix + &outside_callers(pod, &others)).at(selectors(counting))
}

fn name_outright(pod: &Pod) -> String {
    let labelled = ["app.kubernetes.io/name", "app"].into_iter().find_map(|key| pod.metadata.label(key));
    let name = match pod.account() {
        "default" => labelled.unwrap_or("NAME"),
        account => account,
    };
    format!("in the pod template, with the annotation:\n  {}: {}", keys::SERVICE, quoted(name))
}

fn stop_ignoring(service: &Service) -> String {
    let meta = &service.metadata;
    let namespace = shell_word(&meta.namespace);
    let name = shell_word(&meta.name);
    let key = keys::SERVICE_IGNORE;
    let mut fix = format!("have {} count again:", quoted(&meta.name));
    if meta.label(key).is_some() {
        fix += &format!("\n  kubectl -n {namespace} label service {name} {key}-");
    }
    if meta.annotation(key).is_some() {
        fix += &format!("\n  kubectl -n {namespace} annotate service {name} {key}-");
    }
    fix
}

pub(crate) fn no_service(candidate: &Candidate<'_>) -> Finding {
    let Candidate { pod, selecting, .. } = *candidate;
    let Some(ignored) = candidate.obvious_choice(selecting).or(selecting.first().copied()) else {
        let message = format!("no Kubernetes Service selects {}, so it has no name in Consul", pod.metadata.path());
        let mut fix = format!(
            "create a Service whose selector matches the pod's labels,\nor, for a worker or a Job, name it {}",
            name_outright(pod)
        );
        let has_lost_its_labels = pod.is_injected_by_us() && pod.metadata.label(keys::MANAGED_BY).is_none();
        if has_lost_its_labels {
            fix += &format!("\n{DEBUG_COPY}");
        }
        return Finding::new(Code::NoService, message, fix).at([Place::Pod("/metadata/labels".into())]);
    };
    let message =
        format!("every Service of this pod is ignored, so it has no name in Consul\n{}", selected_by(pod, selecting));
    let fix = format!("{}\nor name the pod {}", stop_ignoring(ignored), name_outright(pod));
    Finding::new(Code::NoService, message, fix).at(selectors(selecting))
}

pub(crate) fn named_service_missing(candidate: &Candidate<'_>, key: &str, name: &str) -> Finding {
    let Candidate { pod, selecting, .. } = *candidate;
    let counting = candidate.unignored_services();
    let nearest = counting.iter().min_by_key(|service| strsim::levenshtein(service.name(), name));
    let create = format!("create a Service {} whose selector matches the pod's labels", quoted(name));
    let ignored = selecting.iter().find(|service| service.name() == name);
    let reason = if ignored.is_some() { "that Service is ignored" } else { "no Service of that name selects the pod" };
    let fix = if let Some(ignored) = ignored {
        stop_ignoring(ignored)
    } else if key == keys::KUBERNETES_SERVICE
        && let Some(nearest) = nearest
    {
        format!("name one that does:\n  {key}: {}\nor {create}", nearest.name())
    } else {
        create
    };
    let listed = if selecting.is_empty() { String::new() } else { format!("\n{}", selected_by(pod, selecting)) };
    Finding::new(Code::NoService, format!("{key} names {}, but {reason}{listed}", quoted(name)), fix)
        .at([Place::annotation(key)])
}

fn use_account(pod: &Pod, name: &str) -> String {
    format!(
        "run the pod under an account of that name:\n  kubectl -n {} create serviceaccount {}\n\
         and in the pod template's spec:\n  serviceAccountName: {name}",
        shell_word(&pod.metadata.namespace),
        shell_word(name),
    )
}

fn mismatch(pod: &Pod, name: &str, detail: &str) -> Finding {
    let account = pod.account();
    let message = format!(
        "ServiceAccount {} doesn't match Consul service name {}\nunder Consul ACLs a pod can only be the service that \
         its account is named after{detail}",
        quoted(account),
        quoted(name)
    );
    let mut fix = use_account(pod, name);
    if account != "default" {
        fix += &format!("\nor take the account's name, with the annotation:\n  {}: {account}", keys::SERVICE);
    }
    Finding::new(Code::AccountMismatch, message, fix).at([Place::Pod("/spec/serviceAccountName".into())])
}

pub(crate) fn account_mismatch(pod: &Pod, name: &str) -> Finding {
    if name == "default" {
        let message = "the ServiceAccount \"default\" may not log in to Consul, so no pod can hold that name";
        return Finding::new(Code::AccountMismatch, message, "give the pod's service and its account another name");
    }
    mismatch(pod, name, "")
}

pub(crate) fn no_service_of_account(candidate: &Candidate<'_>, counting: &[&Service]) -> Finding {
    let likeliest = candidate.obvious_choice(counting).or(counting.first().copied()).map_or("", Service::name);
    mismatch(candidate.pod, likeliest, &format!("\n{}", selected_by(candidate.pod, counting))).at(selectors(counting))
}

pub(crate) fn unusable_name(pod: &Pod, name: &str, expected: &str) -> Finding {
    let message = format!("{} would be {} in Consul: expected {expected}", pod.metadata.path(), quoted(name));
    Finding::new(Code::InvalidPod, message, format!("choose another name {}", name_outright(pod)))
}

/// The warning for a pod that `connect-service` names, while more Services select it than it has names.
pub fn surplus_services(candidate: &Candidate<'_>, identity: &Identity) -> Option<Finding> {
    if candidate.settings.names.is_empty() || candidate.settings.kubernetes_service.is_some() {
        return None;
    }
    let mut surplus = candidate.unignored_services();
    for own in &identity.services {
        if let Some(own_service) = candidate.service_of(&own.name, own.service.as_deref()) {
            surplus.retain(|service| service.name() != own_service.name());
        }
    }
    if surplus.is_empty() {
        return None;
    }
    let pod = candidate.pod;
    let names = identity.names().join(", ");
    let message = format!(
        "this pod is {names} in Consul, but further Services select it\n{}",
        selected_by(pod, &candidate.unignored_services())
    );
    let fix = format!("if that is intended, have them ignored:\n  {}", ignore_services(pod, &surplus));
    Some(Finding::new(Code::SurplusServices, message, fix + &outside_callers(pod, &surplus)).at(selectors(&surplus)))
}

pub fn successors_will_fail(identity: &Identity, cause: &Finding) -> Finding {
    let names = identity.names().join(", ");
    let message =
        format!("this pod stays {names} in Consul, but a pod that replaces it will not start:\n{}", cause.message);
    Finding::new(Code::SuccessorsWillFail, message, &cause.fix)
}

pub fn delete_command(namespace: &str, pod: &str) -> String {
    format!("kubectl -n {} delete pod {}", shell_word(namespace), shell_word(pod))
}

pub fn service_ignored(pod: &Pod, service: &Service) -> Finding {
    let message =
        format!("this pod's Service {} is now ignored, so the pod was removed from Consul", quoted(service.name()));
    let delete = delete_command(&pod.metadata.namespace, &pod.metadata.name);
    let fix =
        format!("recreate the pod, so that it takes another identity:\n  {delete}\nor {}", stop_ignoring(service));
    Finding::new(Code::ServiceIgnored, message, fix)
}

pub fn started_without_port(pod: &Pod) -> Finding {
    let message = "this pod declares no port and started before its Service, so the mesh cannot deliver to it";
    let delete = delete_command(&pod.metadata.namespace, &pod.metadata.name);
    Finding::new(Code::NoPort, message, format!("declare a containerPort, or recreate the pod:\n  {delete}"))
}

pub fn not_injected(pod: &Pod) -> Finding {
    let message = "this pod should be in the mesh but has no sidecar: it was created before Moorline was installed, \
     or while its webhook was off";
    let fix = format!("recreate it:\n  {}", delete_command(&pod.metadata.namespace, &pod.metadata.name));
    Finding::new(Code::NotInjected, message, fix)
}

pub fn namespace_excluded(skip: crate::injection::decision::Skip) -> Finding {
    let message = format!("this pod asks for injection and does not get it: {skip}");
    Finding::new(
        Code::NamespaceExcluded,
        message,
        "move it to a namespace that is in the mesh, or change the chart's values",
    )
    .at([Place::annotation(keys::INJECT)])
}
