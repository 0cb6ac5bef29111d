//! The wording of the findings about a pod's identity.

use std::collections::{BTreeMap, BTreeSet};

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

/// The ports on which the app serves the mesh: the registered ones, and those of its Services for callers in the cluster.
fn main_ports(candidate: &Candidate<'_>) -> BTreeSet<u16> {
    let named_ports = candidate.pod.named_ports();
    let mut ports: BTreeSet<u16> = candidate.settings.ports.iter().copied().collect();
    let services = candidate.unignored_services();
    for service in services.iter().filter(|service| !serves_outsiders(service)) {
        ports.extend(
            service
                .tcp_ports()
                .filter(|port| !is_about_metrics(&port.name))
                .filter_map(|port| port.target(&named_ports)),
        );
    }
    if ports.is_empty() {
        ports.extend(services.iter().filter_map(|service| service.targets(&named_ports).next()));
    }
    ports
}

/// Names the ports that a fix would open, such as `ports 9102 and 8080 (the app's main port)`.
pub fn opened_ports(candidate: &Candidate<'_>, ports: &BTreeSet<u16>) -> String {
    let main_ports = main_ports(candidate);
    let mut listed = Vec::new();
    for (index, port) in ports.iter().enumerate() {
        if main_ports.contains(port) && listed.len() < 2 * MAX_LISTED {
            listed.push(format!("{port} (the app's main port)"));
        } else if index < MAX_LISTED {
            listed.push(port.to_string());
        }
    }
    if listed.len() < ports.len() {
        listed.push(format!("{} more", ports.len() - listed.len()));
    }
    format!("{} {}", if ports.len() == 1 { "port" } else { "ports" }, listed.join(" and "))
}

/// Ignoring a Service does not let its callers in when they have no certificate. This never offers to open the main port.
fn outside_callers(candidate: &Candidate<'_>, services: &[&Service]) -> String {
    let Candidate { pod, settings, .. } = *candidate;
    let Some(redirect) = settings.redirect.as_ref().filter(|redirect| !redirect.is_permissive) else {
        return String::new();
    };
    let named_ports = pod.named_ports();
    let open = settings.open_ports();
    // Each closed port is kept with the first Service that leads to it.
    let mut closed = BTreeMap::new();
    for service in services.iter().filter(|service| serves_outsiders(service)) {
        for port in service.targets(&named_ports).filter(|port| !open.iter().any(|span| span.contains(*port))) {
            closed.entry(port).or_insert(service.name());
        }
    }
    let main_ports = main_ports(candidate);
    let (main, others): (BTreeSet<u16>, BTreeSet<u16>) = closed.keys().partition(|port| main_ports.contains(port));

    let mut text = String::new();
    if let Some(first) = main.first() {
        text += &format!(
            "\ncallers of {} from outside the mesh are refused on {}; send them through a gateway that is in the mesh",
            quoted(closed[first]),
            opened_ports(candidate, &main)
        );
    }
    if let Some(first) = others.first()
        && let Some(exclusion) = redirect.exclusion_of(&others)
    {
        text += &format!(
            "\ncallers of {} from outside the mesh are refused, unless you open {} to every caller, with no mTLS and no \
             intentions:\n  {exclusion}",
            quoted(closed[first]),
            opened_ports(candidate, &others)
        );
    }
    text
}

/// The one of `counting` that should give the workload its name. A Service of a single pod cannot.
fn service_to_keep<'a>(candidate: &Candidate<'a>, counting: &[&'a Service]) -> Option<&'a Service> {
    let shared: Vec<&Service> = counting.iter().copied().filter(|service| !service.is_for_one_pod()).collect();
    // Where no choice is obvious, an app's main Service tends to be for the mesh, have a cluster IP, serve HTTP and have a
    // short name.
    let serves_http =
        |service: &Service| service.tcp_ports().any(|port| ["http", "grpc", "web"].contains(&port.name.as_str()));
    let rank = |service: &&Service| {
        (serves_outsiders(service), service.is_headless(), !serves_http(service), service.name().len())
    };
    candidate.obvious_choice(&shared).or(shared.iter().copied().min_by_key(rank))
}

/// `counting` are the Services of this pod. `of_workload` are those of all the pods of its workload, where they are known.
pub(crate) fn multiple_services<'a>(
    candidate: &Candidate<'a>,
    counting: &[&'a Service],
    of_workload: Option<&[&'a Service]>,
) -> Finding {
    let pod = candidate.pod;
    let keep = service_to_keep(candidate, counting).map(Service::name);
    let mut others = of_workload.unwrap_or(counting).to_vec();
    others.retain(|service| Some(service.name()) != keep);
    // The other pods may have Services of their own, which a command for this pod's would miss.
    let are_all_known = of_workload.is_some() || !others.iter().any(|service| service.is_for_one_pod());
    let can_list_them = are_all_known && others.len() <= MAX_LISTED;

    let mut fix = match keep {
        Some(keep) => {
            let annotation =
                format!("in the pod template, with the annotation:\n  {}: {keep}", keys::KUBERNETES_SERVICE);
            if can_list_them {
                format!(
                    "keep {} as this pod's name in Consul, and have the {} ignored:\n  {}\nor choose {annotation}",
                    quoted(keep),
                    if others.len() == 1 { "other" } else { "others" },
                    ignore_services(pod, &others),
                )
            } else {
                format!("choose {annotation}")
            }
        }
        None => format!("each of these selects a single pod, so name all the pods {}", name_outright(candidate)),
    };
    fix += &outside_callers(candidate, &others);
    let message = format!("{MULTIPLE_SERVICES}\n{}", selected_by(pod, counting));
    Finding::new(Code::MultipleServices, message, fix).at(selectors(counting))
}

/// A name for a pod to which no Service gives one.
fn likely_name(pod: &Pod) -> &str {
    let labelled = ["app.kubernetes.io/name", "app"].into_iter().find_map(|key| pod.metadata.label(key));
    match pod.account() {
        "default" => labelled.unwrap_or("NAME"),
        account => account,
    }
}

/// The name that a pod which may not start gets by the first choice in its fix.
pub fn name_after_the_fix<'a>(candidate: &Candidate<'a>) -> &'a str {
    let Candidate { pod, settings, .. } = *candidate;
    let of_a_service = || Some(service_to_keep(candidate, &candidate.unignored_services())?.name());
    let annotated = settings.names.first().map(|name| &**name).or(settings.kubernetes_service.as_deref());
    annotated.or_else(of_a_service).unwrap_or(likely_name(pod))
}

/// Under ACLs a name also takes an account that is called so.
fn name_outright(Candidate { pod, config, .. }: &Candidate<'_>) -> String {
    let name = likely_name(pod);
    let mut fix = format!("in the pod template, with the annotation:\n  {}: {}", keys::SERVICE, quoted(name));
    if config.consul.acls.enabled && name != pod.account() {
        fix += &format!("\nand {}", use_account(pod, name));
    }
    fix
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
    if selecting.is_empty() {
        let message = format!("no Kubernetes Service selects {}, so it has no name in Consul", pod.metadata.path());
        let mut fix = format!(
            "create a Service whose selector matches the pod's labels,\nor, for a worker or a Job, name it {}",
            name_outright(candidate)
        );
        let has_lost_its_labels = pod.is_injected_by_us() && pod.metadata.label(keys::MANAGED_BY).is_none();
        if has_lost_its_labels {
            fix += &format!("\n{DEBUG_COPY}");
        }
        return Finding::new(Code::NoService, message, fix).at([Place::Pod("/metadata/labels".into())]);
    }
    let message =
        format!("every Service of this pod is ignored, so it has no name in Consul\n{}", selected_by(pod, selecting));
    let mut fix = format!("name the pod {}", name_outright(candidate));
    let may_hold = |service: &&Service| !candidate.config.consul.acls.enabled || service.name() == pod.account();
    if let Some(ignored) = service_to_keep(candidate, selecting).filter(may_hold) {
        fix = format!("{}\nor {fix}", stop_ignoring(ignored));
    }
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

fn mismatch(candidate: &Candidate<'_>, name: &str, detail: &str) -> Finding {
    let pod = candidate.pod;
    let account = pod.account();
    let message = format!(
        "ServiceAccount {} doesn't match Consul service name {}\nunder Consul ACLs a pod can only be the service that \
         its account is named after{detail}",
        quoted(account),
        quoted(name)
    );
    // All of a workload's pods have one account, so that cannot be named after one pod's Service.
    let is_of_one_pod = candidate.selecting.iter().any(|service| service.name() == name && service.is_for_one_pod());
    let mut fix = match (is_of_one_pod, account) {
        (true, _) => format!("name all the pods {}", name_outright(candidate)),
        (false, "default") => use_account(pod, name),
        (false, _) => format!(
            "{}\nor take the account's name, with the annotation:\n  {}: {account}",
            use_account(pod, name),
            keys::SERVICE
        ),
    };
    let names_it_outright = is_of_one_pod || account != "default";
    if names_it_outright && candidate.settings.names.is_empty() {
        fix += &ignore_surplus(candidate, likely_name(pod));
    }
    Finding::new(Code::AccountMismatch, message, fix).at([Place::Pod("/spec/serviceAccountName".into())])
}

pub(crate) fn account_mismatch(candidate: &Candidate<'_>, name: &str) -> Finding {
    if name == "default" {
        let message = "the ServiceAccount \"default\" may not log in to Consul, so no pod can hold that name";
        return Finding::new(Code::AccountMismatch, message, "give the pod's service and its account another name");
    }
    mismatch(candidate, name, "")
}

pub(crate) fn no_service_of_account<'a>(candidate: &Candidate<'a>, counting: &[&'a Service]) -> Finding {
    let likeliest = service_to_keep(candidate, counting).or(counting.first().copied()).map_or("", Service::name);
    mismatch(candidate, likeliest, &format!("\n{}", selected_by(candidate.pod, counting))).at(selectors(counting))
}

pub(crate) fn unusable_name(candidate: &Candidate<'_>, name: &str, expected: &str) -> Finding {
    let pod = candidate.pod;
    let message = format!("{} would be {} in Consul: expected {expected}", pod.metadata.path(), quoted(name));
    Finding::new(Code::InvalidPod, message, format!("choose another name {}", name_outright(candidate)))
}

/// The Services that count for a pod, beyond one for each of the names that `connect-service` gives it.
fn surplus<'a>(candidate: &Candidate<'a>, names: &[&str]) -> Vec<&'a Service> {
    if names.is_empty() || candidate.settings.kubernetes_service.is_some() {
        return Vec::new();
    }
    // A Service for each pod is how a StatefulSet's members are told apart, and is no second name for the app.
    let mut shared = candidate.unignored_services();
    shared.retain(|service| !service.is_for_one_pod());
    let mut surplus = shared.clone();
    for name in names {
        let own = Candidate { selecting: &shared, ..*candidate }.service_of(name, None).map(Service::name);
        surplus.retain(|service| Some(service.name()) != own);
    }
    surplus
}

/// The rest of a fix that gives the pod `name` with `connect-service`.
fn ignore_surplus(candidate: &Candidate<'_>, name: &str) -> String {
    let surplus = surplus(candidate, &[name]);
    if surplus.is_empty() || surplus.len() > MAX_LISTED {
        return String::new();
    }
    format!("\nand have its further Services ignored:\n  {}", ignore_services(candidate.pod, &surplus))
}

/// The warning for a pod that `connect-service` names, while more Services select it than it has names.
pub fn surplus_services(candidate: &Candidate<'_>) -> Option<Finding> {
    let names: Vec<&str> = candidate.settings.names.iter().map(|name| &**name).collect();
    let surplus = surplus(candidate, &names);
    if surplus.is_empty() {
        return None;
    }
    let pod = candidate.pod;
    let message = format!(
        "this pod is {} in Consul, but further Services select it\n{}",
        names.join(", "),
        selected_by(pod, &candidate.unignored_services())
    );
    let fix = format!("if that is intended, have them ignored:\n  {}", ignore_services(pod, &surplus));
    Some(
        Finding::new(Code::SurplusServices, message, fix + &outside_callers(candidate, &surplus))
            .at(selectors(&surplus)),
    )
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
