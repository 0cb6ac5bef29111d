//! The links from a pod's injection to its upstreams.

use std::collections::HashSet;

use moorline_cluster::ServiceIndex;
use moorline_consul::{Client, catalog::NodeServices};
use moorline_model::{
    annotations::{own_cni, settings},
    checks::{
        assess,
        call::{Explanation, Step},
        cross_workload, keys,
    },
    config::Config,
    consul::catalog::{Check, Instance, Status, meta},
    contract::{
        self,
        injected_pod::{
            DATAPLANE_CONTAINER, INIT_CONTAINER, REDIRECT_CHECK_CONTAINER, SIDECAR_CONTAINER, WAIT_CONTAINER,
        },
    },
    finding::Finding,
    identity::advice,
    injection::decision::{self, Decision, Skip},
    kubernetes::{
        Meta, Namespace, Pod, Service,
        workload::{Kind, Workload},
    },
    text::quoting::shell_word,
};
use serde_json::Value;

use super::{
    failures,
    link::{Link, State},
    parse, routes, stream,
};
use crate::live::{self, Cluster, tunnel};

/// More near misses than this would bury the verdict.
const MAX_NEAR_MISSES: usize = 3;

fn sidecar_of(pod: &Pod) -> &str {
    let mut names = pod.spec.init_containers.iter().map(|container| container.name.as_str());
    names.find(|name| name.starts_with(DATAPLANE_CONTAINER)).unwrap_or(SIDECAR_CONTAINER)
}

/// A pod's own init containers can call as soon as its sidecar has started, or at once if it has none.
pub fn can_call(pod: &Pod, raw: &Value) -> bool {
    let has_started = pod.has_true_condition("Initialized") || InitStatus::of(pod, raw, sidecar_of(pod)).has_started();
    pod.address().is_some() && !pod.has_ended() && (has_started || !pod.is_meshed())
}

pub struct Chain<'a> {
    cluster: &'a Cluster,
    config: Config,
    /// Why the chart's values are not known, if so.
    config_error: Option<anyhow::Error>,
    pub explanation: Explanation,
}

/// What Consul holds on a pod's node.
struct OnNode {
    consul: Client,
    node: String,
    services: NodeServices,
    checks: Vec<Check>,
}

impl<'a> Chain<'a> {
    pub fn new(cluster: &'a Cluster, config: anyhow::Result<Config>) -> Self {
        let explanation = Explanation::default();
        match config {
            Ok(config) => Self { cluster, config, config_error: None, explanation },
            Err(error) => Self { cluster, config: Config::default(), config_error: Some(error), explanation },
        }
    }

    fn add(&mut self, name: &'static str, Link { state, text }: Link) {
        self.explanation.steps.push(Step { name, state, text });
    }

    fn is_broken(&self) -> bool {
        self.explanation.steps.iter().any(|step| step.state == State::Broken)
    }

    fn show(&mut self, findings: Vec<Finding>) {
        self.explanation.findings.extend(findings);
    }

    /// Follows a workload that has no pod, as far as its template goes.
    pub async fn follow_template(&mut self, workload: &Workload) -> anyhow::Result<()> {
        let namespace = self.namespace().await;
        let findings = self.services(workload, namespace.as_ref()).await?;
        let hint = format!(
            "it has none; unless it is scaled to 0, kubectl -n {} get events shows why any were refused",
            shell_word(&self.cluster.namespace)
        );
        // Only the first broken link is shown as such.
        self.add("pods", if self.is_broken() { Link::unknown(hint) } else { Link::broken(hint) });
        self.show(findings);
        Ok(())
    }

    /// `replicas` are all the pods of its workload, any of which may be the one whose calls fail.
    pub async fn follow_pod(&mut self, raw: &Value, replicas: &[Pod]) -> anyhow::Result<()> {
        let pod: Pod = parse(raw)?;
        let namespace = self.namespace().await;
        let workload = Workload::of_pod(pod.clone());
        self.injection(&workload, namespace.as_ref());
        if self.is_broken() {
            return Ok(());
        }
        let mut findings = self.services(&workload, namespace.as_ref()).await?;
        if !self.is_broken()
            && let Some(consul) = self.start(&pod, raw).await
        {
            findings.extend(self.calls(&pod, namespace.as_ref(), &consul).await);
        }
        if can_call(&pod, raw) {
            let (mut link, failing) = failures::of_pods(self.cluster, replicas, &self.config).await;
            // A refused call may be why the pod is not ready, so it is shown even after a broken link.
            if !self.is_broken() {
                self.add("traffic", link);
            } else if !failing.is_empty() {
                link.state = State::Unknown;
                self.add("traffic", link);
            }
            findings.extend(failing);
        }
        self.show(findings);
        Ok(())
    }

    async fn namespace(&mut self) -> Option<Meta> {
        if let Some(error) = &self.config_error {
            self.add("values", Link::unknown(format!("taking the chart's defaults, as {error:#}")));
        }
        match self.cluster.get(live::NAMESPACES, None, &self.cluster.namespace).await {
            Ok(namespace) => Some(parse::<Namespace>(&namespace?).ok()?.metadata),
            Err(error) => {
                self.add("namespace", Link::unknown(format!("its labels are left out, as {error:#}")));
                None
            }
        }
    }

    fn injection(&mut self, workload: &Workload, namespace: Option<&Meta>) {
        let pod = &workload.template;
        if pod.is_injected_by_us() {
            self.add("injection", Link::ok(format!("it has {INIT_CONTAINER} and {}", sidecar_of(pod))));
            return;
        }
        let mut text = String::from("not injected");
        let mut findings = Vec::new();
        match decision::decide(pod, namespace, &self.config) {
            Decision::Skip(reason @ Skip::NotAsked) => {
                text += &format!(": {reason}\nthe annotation belongs in the pod template")
            }
            Decision::Skip(reason) => text += &format!(": {reason}"),
            Decision::Refuse(finding) => findings.push(finding),
            Decision::Inject | Decision::Injected => findings.push(advice::not_injected(pod)),
        }
        findings.extend(keys::on_workload(workload, false));
        self.add("injection", Link::broken(text));
        self.show(findings);
    }

    /// Adds the link for the Services that select the workload, and gives its findings.
    async fn services(&mut self, workload: &Workload, namespace: Option<&Meta>) -> anyhow::Result<Vec<Finding>> {
        let listed = self.cluster.list(live::SERVICES, Some(&self.cluster.namespace), "").await?;
        let services = listed.iter().map(parse::<Service>).collect::<anyhow::Result<ServiceIndex>>()?;
        let assessment = assess::workload(workload, namespace, |pod| services.selecting(pod), &self.config);
        let mut findings = assessment.findings;
        let mut text = if assessment.identity.is_empty() {
            format!("verdict {}", assessment.verdict.as_str())
        } else {
            format!("verdict ok, as {}", assessment.identity.join(" and "))
        };

        let pod = &workload.template;
        let selecting = services.selecting(&pod.metadata);
        for service in &selecting {
            text += &format!("\n{} ({}) {}", service.name(), service.type_name(), describe_service(service, pod));
            findings.extend(keys::on_service(service, &self.config));
        }
        if selecting.is_empty() {
            text.push_str("\nno Service selects it");
            findings.extend(self.near_misses(workload, &services).await);
        }
        self.add("Services", Link::ok_if(!findings.iter().any(Finding::is_error), text));
        Ok(findings)
    }

    /// A Service that selects another workload is not meant for this one, even while that one has no pods.
    async fn near_misses(&self, workload: &Workload, services: &ServiceIndex) -> Vec<Finding> {
        let namespace = &self.cluster.namespace;
        let mut in_use = HashSet::new();
        for kind in Kind::ALL {
            for object in self.cluster.list(kind.api(), Some(namespace), "").await.unwrap_or_default() {
                let Ok(other) = Workload::read(kind, &object, namespace) else { continue };
                in_use.extend(other.pods().flat_map(|pod| services.selecting(&pod.metadata)).map(Service::name));
            }
        }
        let idle = services.iter().filter(|service| !in_use.contains(service.name()) && !service.is_ignored());
        idle.filter_map(|service| cross_workload::near_miss(workload, service, false)).take(MAX_NEAR_MISSES).collect()
    }

    /// Follows the pod from its address to its readiness gate. Gives a client if all of that holds and Consul can be read.
    async fn start(&mut self, pod: &Pod, raw: &Value) -> Option<Client> {
        if let Some(link) = why_it_has_no_address(pod) {
            self.add("pod", link);
            return None;
        }
        let consul = self.entries(pod).await;
        if self.is_broken() {
            return None;
        }
        self.containers(pod, raw);
        if self.is_broken() {
            return None;
        }
        self.add("gate", gate(pod));
        if self.is_broken() { None } else { consul }
    }

    async fn read_node(&self, pod: &Pod) -> anyhow::Result<OnNode> {
        let node = super::cluster_of(pod)?.node_name(&pod.spec.node_name);
        let known_config = if self.config_error.is_none() { Some(&self.config) } else { None };
        let consul = tunnel::reach_consul(self.cluster, known_config).await?;
        let held = consul.read_node(&node).await?;
        Ok(OnNode { consul, node, services: held.services, checks: held.checks })
    }

    /// Adds the link for the pod's entries. Gives a client if Consul can be read.
    async fn entries(&mut self, pod: &Pod) -> Option<Client> {
        let OnNode { consul, node, services, checks } = match self.read_node(pod).await {
            Ok(on_node) => on_node,
            Err(error) => {
                self.add("Consul", Link::unknown(format!("not read: {error:#}")));
                return None;
            }
        };
        let own = services.services.iter().filter(|instance| instance.meta(meta::POD_UID) == Some(&pod.metadata.uid));
        let rows: Vec<String> = own.map(|instance| describe_entry(instance, &checks)).collect();
        if !rows.is_empty() {
            self.add("Consul", Link::ok(rows.join("\n")));
        } else if self.config.consul.acls.enabled && services.node.is_none() {
            let text = "it shows nothing; ACLs hide entries unless CONSUL_HTTP_TOKEN may read nodes and services";
            self.add("Consul", Link::unknown(text));
            return None;
        } else {
            let text = format!(
                "node {node} has no entry for this pod\nconnect-init's log: {}\n\
                 the controller's pods: kubectl get pods -A -l app.kubernetes.io/name=moorline",
                logs_command(pod, INIT_CONTAINER)
            );
            self.add("Consul", Link::broken(text));
        }
        Some(consul)
    }

    /// Adds the links for our init containers, in the order in which they start.
    fn containers(&mut self, pod: &Pod, raw: &Value) {
        let status = |name| InitStatus::of(pod, raw, name);
        let init = status(INIT_CONTAINER);
        if !init.has_succeeded() {
            self.add("connect-init", init.broken("it has not finished"));
            return;
        }
        self.add("connect-init", Link::ok("it found exactly this pod's service, and ended"));

        let redirect_check = status(REDIRECT_CHECK_CONTAINER);
        let sidecar = status(sidecar_of(pod));
        let wait = status(WAIT_CONTAINER);
        if own_cni::is_waiting(raw) {
            self.add("redirect", Link::broken(own_cni::no_rules_yet(&pod.spec.node_name).to_string()));
        } else if redirect_check.exists() && !redirect_check.has_succeeded() {
            self.add("redirect", redirect_check.broken("the CNI plugin's rules are not shown to work"));
        } else if !sidecar.has_started() {
            self.add("sidecar", sidecar.broken("it is not up"));
        } else if wait.exists() && !wait.has_succeeded() {
            self.add("dependencies", wait.broken("it still waits for them"));
        }
    }

    /// Adds a link for each upstream and each route. Gives the findings about traffic rules that need Envoy.
    async fn calls(&mut self, pod: &Pod, namespace: Option<&Meta>, consul: &Client) -> Vec<Finding> {
        let settings = settings::read(pod, namespace, &self.config).settings;
        if pod.has_moorline_sidecar() {
            let link = stream::of_pod(self.cluster, consul, pod, &settings).await;
            self.add("stream", link);
        }
        for declared in &settings.upstreams {
            let link =
                routes::of_upstream(consul, pod, &declared.upstream, settings.dataplane.is_some(), &self.config).await;
            self.add("upstream", link);
        }
        if !pod.has_moorline_sidecar() {
            return Vec::new();
        }
        let findings = routes::unmet_demands(consul, pod, &settings).await;
        if let Some(redirect) = &settings.redirect {
            self.add("redirect", Link::ok(routes::exclusions(redirect)));
            match routes::of_services(self.cluster, consul, pod).await {
                Ok(links) => {
                    for link in links {
                        self.add("route", link);
                    }
                }
                Err(error) => self.add("route", Link::unknown(format!("not read: {error:#}"))),
            }
        }
        findings
    }
}

/// Says whether a Service that selects the pod counts for its identity.
fn describe_service(service: &Service, pod: &Pod) -> String {
    let chosen = pod.metadata.annotation(contract::keys::KUBERNETES_SERVICE).unwrap_or_default().trim();
    if service.is_ignored() {
        format!("does not count: it has {}", contract::keys::SERVICE_IGNORE)
    } else if !chosen.is_empty() && chosen != service.name() {
        format!("does not count: {} names {chosen}", contract::keys::KUBERNETES_SERVICE)
    } else {
        "counts".into()
    }
}

fn why_it_has_no_address(pod: &Pod) -> Option<Link> {
    if pod.has_ended() {
        return Some(Link::ok(format!("it has ended ({}), so Consul no longer lists it", pod.status.phase)));
    }
    if pod.address().is_some() {
        return None;
    }
    let cause = match pod.condition("PodScheduled") {
        Some(scheduled) if !scheduled.is_true() => &scheduled.message,
        _ => "the kubelet has not set up its network",
    };
    Some(Link::broken(format!("it has no address yet, and is registered only then: {cause}")))
}

fn describe_entry(instance: &Instance, checks: &[Check]) -> String {
    let worst = checks.iter().filter(|check| check.service_id == instance.id).max_by_key(|check| check.status);
    let (status, output) = match worst {
        Some(check) => (check.status, check.output.as_str()),
        None => (Status::Critical, "no check"),
    };
    let status = format!("{status:?}").to_lowercase();
    format!("{} at {} port {}: {status} ({output})", instance.service, instance.address, instance.port)
}

fn gate(pod: &Pod) -> Link {
    if let Some(ready) = pod.condition("ContainersReady")
        && !ready.is_true()
    {
        return Link::broken(format!("Consul lists a pod as passing only when it is ready: {}", ready.message));
    }
    if !pod.has_gate(contract::keys::REGISTERED) {
        return Link::ok("switched off");
    }
    match pod.condition(contract::keys::REGISTERED) {
        Some(gate) => Link::ok_if(gate.is_true(), format!("{} is {}: {}", gate.kind, gate.status, gate.message)),
        None => Link::broken("the controller has not set it"),
    }
}

fn logs_command(pod: &Pod, container: &str) -> String {
    format!("kubectl -n {} logs {} -c {container}", shell_word(&pod.metadata.namespace), shell_word(&pod.metadata.name))
}

/// What the kubelet says of one init container.
struct InitStatus<'a> {
    pod: &'a Pod,
    name: &'a str,
    /// This is null for a container that the pod does not have.
    status: &'a Value,
}

impl<'a> InitStatus<'a> {
    fn of(pod: &'a Pod, raw: &'a Value, name: &'a str) -> Self {
        let statuses = raw["status"]["initContainerStatuses"].as_array();
        let status = statuses.and_then(|all| all.iter().find(|status| status["name"] == name));
        Self { pod, name, status: status.unwrap_or(&Value::Null) }
    }

    fn exists(&self) -> bool {
        !self.status.is_null()
    }

    fn has_started(&self) -> bool {
        self.status["started"] == true
    }

    fn has_succeeded(&self) -> bool {
        self.status["state"]["terminated"]["exitCode"] == 0
    }

    /// A broken link, with the container's last words and the command for its log.
    fn broken(&self, what: &str) -> Link {
        let places = [
            "/state/terminated/message",
            "/lastState/terminated/message",
            "/state/waiting/message",
            "/state/waiting/reason",
        ];
        let mut text = what.to_owned();
        if let Some(said) = places.iter().find_map(|pointer| self.status.pointer(pointer)?.as_str()) {
            text += &format!("; it last said:\n{}", said.trim_end());
        }
        Link::broken(format!("{text}\nits log: {}", logs_command(self.pod, self.name)))
    }
}
