//! The links from a pod's injection to its upstreams.

use std::fmt::Write;

use moorline_consul::Client;
use moorline_model::{
    annotations::settings,
    checks::{assess, cross_workload, keys},
    config::Config,
    consul::catalog::{Status, meta},
    contract::{
        self,
        injected_pod::{
            DATAPLANE_CONTAINER, INIT_CONTAINER, REDIRECT_CHECK_CONTAINER, SIDECAR_CONTAINER, WAIT_CONTAINER,
        },
    },
    finding::Finding,
    identity::advice,
    injection::decision::{self, Decision, Skip},
    kubernetes::{Meta, Namespace, Pod, Service, workload::Workload},
    text::quoting::shell_word,
};
use serde_json::Value;

use super::{parse, routes};
use crate::{
    live::{self, Cluster, tunnel},
    output::{self, Report, printable},
};

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Holds,
    Unknown,
    Broken,
}

fn sidecar_of(pod: &Pod) -> &str {
    let mut names = pod.spec.init_containers.iter().map(|container| container.name.as_str());
    names.find(|name| name.starts_with(DATAPLANE_CONTAINER)).unwrap_or(SIDECAR_CONTAINER)
}

pub struct Chain<'a> {
    cluster: &'a Cluster,
    config: Config,
    /// Why the chart's values are not known, if so.
    config_error: Option<anyhow::Error>,
    pub report: Report,
}

impl<'a> Chain<'a> {
    pub fn new(cluster: &'a Cluster, config: anyhow::Result<Config>) -> Self {
        let (config, config_error) =
            config.map_or_else(|error| (Config::default(), Some(error)), |config| (config, None));
        Self { cluster, config, config_error, report: Report::default() }
    }

    pub fn say(&mut self, text: &str) {
        let _ = writeln!(self.report.text, "{}", printable(text));
    }

    /// Says whether to go on.
    fn link(&mut self, state: State, name: &str, text: &str) -> bool {
        let (mark, colour) = match state {
            State::Holds => ("ok    ", 32),
            State::Unknown => ("?     ", 33),
            State::Broken => ("BROKEN", 31),
        };
        let mark = if output::wants_colour() { format!("\x1b[{colour}m{mark}\x1b[0m") } else { mark.into() };
        let _ = writeln!(
            self.report.text,
            "  {mark} {name:12} {}",
            printable(text.trim_end()).replace('\n', &format!("\n{:22}", ""))
        );
        self.report.has_errors |= state == State::Broken;
        state != State::Broken
    }

    fn judged(&mut self, holds: bool, name: &str, text: &str) -> bool {
        self.link(if holds { State::Holds } else { State::Broken }, name, text)
    }

    fn show(&mut self, findings: &[Finding]) {
        findings.iter().for_each(|finding| self.say(&format!("\n{finding}")));
    }

    async fn namespace(&mut self) -> Option<Meta> {
        if let Some(error) =
            self.config_error.as_ref().map(|error| format!("taking the chart's defaults, as {error:#}"))
        {
            self.link(State::Unknown, "values", &error);
        }
        match self.cluster.get(live::NAMESPACES, None, &self.cluster.namespace).await {
            Ok(namespace) => parse::<Namespace>(&namespace?).ok().map(|namespace| namespace.metadata),
            Err(error) => {
                self.link(State::Unknown, "namespace", &format!("its labels are left out, as {error:#}"));
                None
            }
        }
    }

    pub async fn follow_template(&mut self, workload: &Workload) -> anyhow::Result<()> {
        self.say(&format!("{} {}", workload.kind.name(), workload.metadata.path()));
        let namespace = self.namespace().await;
        let (may_start, findings) = self.services(workload, namespace.as_ref()).await?;
        let hint = format!(
            "it has none; kubectl -n {} get events shows why any were refused",
            shell_word(&self.cluster.namespace)
        );
        self.link(if may_start { State::Broken } else { State::Unknown }, "pods", &hint);
        self.show(&findings);
        Ok(())
    }

    pub async fn follow_pod(&mut self, raw: &Value) -> anyhow::Result<()> {
        let pod: Pod = parse(raw)?;
        self.say(&format!("Pod {}", pod.metadata.path()));
        let namespace = self.namespace().await;
        let workload = Workload::of_pod(pod.clone());
        if !self.injection(&workload, namespace.as_ref()) {
            return Ok(());
        }
        let (may_start, mut findings) = self.services(&workload, namespace.as_ref()).await?;
        if may_start && self.placement(&pod) {
            let consul = self.consul(&pod).await;
            if !self.report.has_errors
                && self.containers(&pod, raw)
                && self.gate(&pod)
                && let Some(consul) = consul
            {
                let (settings, _) = settings::read(&pod, namespace.as_ref(), &self.config);
                for declared in &settings.upstreams {
                    let (state, text) =
                        routes::of_upstream(&consul, &declared.upstream, settings.dataplane.is_some()).await;
                    self.link(state, "upstream", &text);
                }
                if pod.has_layer_four_sidecar() {
                    findings.extend(routes::beyond_layer_four(&consul, &pod).await);
                }
                if let Some(redirect) = settings.redirect.as_ref().filter(|_| pod.has_layer_four_sidecar()) {
                    self.judged(true, "redirect", &routes::exclusions(redirect));
                    let read = routes::of_services(self.cluster, &consul, &pod).await;
                    for (state, text) in
                        read.unwrap_or_else(|error| vec![(State::Unknown, format!("not read: {error:#}"))])
                    {
                        self.link(state, "route", &text);
                    }
                }
            }
        }
        self.show(&findings);
        Ok(())
    }

    fn injection(&mut self, workload: &Workload, namespace: Option<&Meta>) -> bool {
        let pod = &workload.template;
        if pod.is_injected_by_us() {
            return self.judged(true, "injection", &format!("it has {INIT_CONTAINER} and {}", sidecar_of(pod)));
        }
        let (reason, mut findings) = match decision::decide(pod, namespace, &self.config) {
            Decision::Skip(Skip::NotAsked) => {
                (format!("not injected: {}\nthe annotation belongs in the pod template", Skip::NotAsked), Vec::new())
            }
            Decision::Skip(reason) => (format!("not injected: {reason}"), Vec::new()),
            Decision::Refuse(finding) => ("not injected".into(), vec![finding]),
            Decision::Inject | Decision::Injected => ("not injected".into(), vec![advice::not_injected(pod)]),
        };
        findings.extend(keys::on_workload(workload, false));
        self.judged(false, "injection", &reason);
        self.show(&findings);
        false
    }

    async fn services(
        &mut self,
        workload: &Workload,
        namespace: Option<&Meta>,
    ) -> anyhow::Result<(bool, Vec<Finding>)> {
        let listed = self.cluster.list(live::SERVICES, Some(&self.cluster.namespace), "").await?;
        let index = listed.iter().map(parse::<Service>).collect::<anyhow::Result<moorline_cluster::ServiceIndex>>()?;
        let mut assessment = assess::workload(workload, namespace, |pod| index.selecting(pod), &self.config);
        let pod = &workload.template;
        let selecting = index.selecting(&pod.metadata);
        let picked =
            pod.metadata.annotation(contract::keys::KUBERNETES_SERVICE).map(str::trim).filter(|name| !name.is_empty());
        let mut text = match assessment.identity.join(" and ") {
            names if names.is_empty() => format!("verdict {}", assessment.verdict.as_str()),
            names => format!("verdict ok, as {names}"),
        };
        for service in &selecting {
            let standing = match picked {
                _ if service.is_ignored() => format!("does not count: it has {}", contract::keys::SERVICE_IGNORE),
                Some(picked) if picked != service.name() => {
                    format!("does not count: {} names {picked}", contract::keys::KUBERNETES_SERVICE)
                }
                _ => "counts".into(),
            };
            let _ = write!(text, "\n{} ({}) {standing}", service.name(), service.type_name());
            assessment.findings.extend(keys::on_service(service, &self.config));
        }
        if selecting.is_empty() {
            text.push_str("\nno Service selects it");
            assessment
                .findings
                .extend(index.iter().filter_map(|service| cross_workload::near_miss(workload, service, false)).take(3));
        }
        Ok((self.judged(!assessment.findings.iter().any(Finding::is_error), "Services", &text), assessment.findings))
    }

    fn placement(&mut self, pod: &Pod) -> bool {
        if pod.has_ended() {
            self.judged(true, "pod", &format!("it has ended ({}), so Consul no longer lists it", pod.status.phase));
            return false;
        }
        let unscheduled = pod.condition("PodScheduled").filter(|condition| !condition.holds());
        let detail = unscheduled.map_or("the kubelet has not set up its network", |condition| &condition.message);
        pod.address().is_some()
            || self.judged(false, "pod", &format!("it has no address yet, and is registered only then: {detail}"))
    }

    /// Gives the client, if Consul can be read.
    async fn consul(&mut self, pod: &Pod) -> Option<Client> {
        let read = async {
            let cluster = super::cluster_of(pod)?;
            let consul =
                tunnel::reach_consul(self.cluster, self.config_error.is_none().then_some(&self.config)).await?;
            let node = cluster.node_name(&pod.spec.node_name);
            anyhow::Ok((consul.read_node(&node).await?, node, consul))
        };
        let ((held, checks), node, consul) = match read.await {
            Ok(read) => read,
            Err(error) => {
                self.link(State::Unknown, "Consul", &format!("not read: {error:#}"));
                return None;
            }
        };
        let own = held.services.iter().filter(|instance| instance.meta(meta::POD_UID) == Some(&pod.metadata.uid));
        let rows = own.map(|instance| {
            let check = checks.iter().filter(|check| check.service_id == instance.id).max_by_key(|check| check.status);
            let (status, output) = check.map_or((Status::Critical, "no check"), |check| (check.status, &check.output));
            format!(
                "{} at {} port {}: {} ({output})",
                instance.service,
                instance.address,
                instance.port,
                format!("{status:?}").to_lowercase()
            )
        });
        match rows.collect::<Vec<_>>().join("\n") {
            rows if !rows.is_empty() => self.judged(true, "Consul", &rows),
            _ if self.config.consul.acls.enabled && held.node.is_none() => {
                self.link(
                    State::Unknown,
                    "Consul",
                    "it shows nothing; ACLs hide entries unless CONSUL_HTTP_TOKEN may read nodes and services",
                );
                return None;
            }
            _ => {
                let lead = format!(
                    "kubectl -n {} logs {} -c {INIT_CONTAINER}",
                    shell_word(&pod.metadata.namespace),
                    shell_word(&pod.metadata.name)
                );
                let controller = "kubectl get pods -A -l app.kubernetes.io/name=moorline";
                self.judged(
                    false,
                    "Consul",
                    &format!(
                        "node {node} has no entry for this pod\nconnect-init's log: {lead}\n\
                         the controller's pods: {controller}"
                    ),
                )
            }
        };
        Some(consul)
    }

    fn containers(&mut self, pod: &Pod, raw: &Value) -> bool {
        let statuses = raw["status"]["initContainerStatuses"].as_array();
        let status = |name: &str| {
            statuses.and_then(|all| all.iter().find(|status| status["name"] == name)).unwrap_or(&Value::Null)
        };
        let last_words = |name: &str| {
            let status = status(name);
            let said = [
                "/state/terminated/message",
                "/lastState/terminated/message",
                "/state/waiting/message",
                "/state/waiting/reason",
            ];
            let said = said
                .iter()
                .find_map(|pointer| status.pointer(pointer)?.as_str())
                .map(|text| format!("; it last said:\n{}", text.trim_end()));
            let (namespace, pod) = (shell_word(&pod.metadata.namespace), shell_word(&pod.metadata.name));
            format!("{}\nits log: kubectl -n {namespace} logs {pod} -c {name}", said.unwrap_or_default())
        };
        if status(INIT_CONTAINER)["state"]["terminated"]["exitCode"] != 0 {
            return self.judged(false, "connect-init", &format!("it has not finished{}", last_words(INIT_CONTAINER)));
        }
        self.judged(true, "connect-init", "it found exactly this pod's service, and ended");
        let check = status(REDIRECT_CHECK_CONTAINER);
        if !check.is_null() && check["state"]["terminated"]["exitCode"] != 0 {
            let text = format!("the CNI plugin's rules are not shown to work{}", last_words(REDIRECT_CHECK_CONTAINER));
            return self.judged(false, "redirect", &text);
        }
        if status(sidecar_of(pod))["started"] != true {
            return self.judged(false, "sidecar", &format!("it is not up{}", last_words(sidecar_of(pod))));
        }
        status(WAIT_CONTAINER).is_null()
            || status(WAIT_CONTAINER)["state"]["terminated"]["exitCode"] == 0
            || self.judged(false, "dependencies", &format!("it still waits for them{}", last_words(WAIT_CONTAINER)))
    }

    fn gate(&mut self, pod: &Pod) -> bool {
        let unready = pod.condition("ContainersReady").filter(|condition| !condition.holds());
        match (unready, pod.condition(contract::keys::REGISTERED)) {
            (Some(unready), _) => self.judged(
                false,
                "gate",
                &format!("Consul lists a pod as passing only when it is ready: {}", unready.message),
            ),
            _ if !pod.has_gate(contract::keys::REGISTERED) => self.judged(true, "gate", "switched off"),
            (None, Some(gate)) => {
                self.judged(gate.holds(), "gate", &format!("{} is {}: {}", gate.kind, gate.status, gate.message))
            }
            (None, None) => self.judged(false, "gate", "the controller has not set it"),
        }
    }
}
