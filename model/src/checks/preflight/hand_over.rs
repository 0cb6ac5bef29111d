//! Which ending of a move from consul-k8s applies, and which of its steps is next. `docs/migrating.md` has the steps.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Component, listed};
use crate::{
    annotations::consul_cni,
    checks::resources::Resources,
    config::Config,
    contract::keys,
    finding::{Code, Finding},
    kubernetes::{Namespace, Pod, selector::Selector, workload::Api},
    resources::{API_VERSION, Resource, definition},
    text::quoting::shell_word,
};

/// The kinds that only consul-k8s's controller serves.
pub const ONLY_THEIRS: [Api; 6] = [
    Api { api_version: API_VERSION, kind: "PeeringAcceptor", resource: "peeringacceptors" },
    Api { api_version: API_VERSION, kind: "PeeringDialer", resource: "peeringdialers" },
    Api { api_version: API_VERSION, kind: "Registration", resource: "registrations" },
    Api { api_version: API_VERSION, kind: "RateLimit", resource: "ratelimits" },
    Api { api_version: API_VERSION, kind: "SamenessGroup", resource: "samenessgroups" },
    Api { api_version: API_VERSION, kind: "ControlPlaneRequestLimit", resource: "controlplanerequestlimits" },
];
/// The labels of the definitions in their release, and of the pods that either injector has injected.
pub const THEIR_DEFINITIONS: &str = "app=consul";
pub const INJECTED_PODS: &str = keys::MANAGED_BY;

const GATEWAY_KIND: &str = "consul.hashicorp.com/gateway-kind";
const ARGO_CD_MARKS: [&str; 3] =
    ["argocd.argoproj.io/tracking-id", "argocd.argoproj.io/instance", "app.kubernetes.io/instance"];
const TOO_SOON: &str = "do not set their connectInject.enabled=false";

/// What a cluster shows of consul-k8s.
#[derive(Default)]
pub struct Facts<'a> {
    pub injector: Option<&'a Component>,
    /// The namespace selectors of its webhook.
    pub selectors: &'a [Selector],
    pub namespaces: &'a [Namespace],
    pub deployments: &'a [Value],
    /// The kinds among [`ONLY_THEIRS`] that have resources.
    pub kinds_in_use: Vec<&'static str>,
    /// The definitions of our kinds, and all others of their release.
    pub definitions: &'a [Value],
    pub injected_pods: &'a [Pod],
    /// The resources of our kinds, in every namespace.
    pub resources: &'a [Resource],
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    /// There is no consul-k8s, or its injector is off and nothing is left to do.
    Alone,
    /// It stays for these things, and injects nothing.
    Stays(String),
    Next(Finding),
}

pub fn progress(facts: &Facts<'_>, config: &Config) -> Progress {
    let has_their_definitions = facts.definitions.iter().any(definition::has_consul_k8s_label);
    let is_enabled = config.custom_resources.enabled;
    if facts.injector.is_none() && !facts.has_unkept_definitions() {
        if has_their_definitions && !is_enabled {
            let message = "consul-k8s's injector is off, so no controller writes its custom resources to Consul";
            return Progress::Next(Finding::new(Code::HandOver, message, ENABLE));
        }
        return Progress::Alone;
    }

    let needs = facts.what_needs_it();
    if needs.is_empty() {
        return Progress::Next(toward_switching_it_off(facts, config));
    }
    let needs = listed(needs.iter());
    let step = if let Some(namespaces) = facts.namespaces_with(is_theirs) {
        move_pods(&namespaces)
    } else if facts.injects_somewhere() {
        "have it inject nothing, as in \"consul-k8s stays\" of docs/migrating.md".into()
    } else if is_enabled && facts.injector.is_some() {
        "set Moorline's customResources.enabled=false, as consul-k8s goes on writing them".into()
    } else {
        return Progress::Stays(needs);
    };
    let message = format!("consul-k8s stays, and is to inject nothing\nit is needed for: {needs}\nso {TOO_SOON}");
    Progress::Next(Finding::new(Code::HandOver, message, step))
}

const ENABLE: &str = "set Moorline's customResources.enabled=true; its controller waits until theirs has stopped";

fn toward_switching_it_off(facts: &Facts<'_>, config: &Config) -> Finding {
    let keep = facts.command_to_keep();
    let danger = "that would delete its definitions and all their resources, and with those your intentions in Consul";
    let is_enabled = config.custom_resources.enabled;
    if is_enabled && facts.has_unkept_definitions() {
        let message = format!("the hand-over from consul-k8s is not safe yet: {TOO_SOON}\n{danger}");
        return Finding::new(Code::HandOverUnsafe, message, keep);
    }

    let step = if let Some(namespaces) = facts.namespaces_with(is_theirs) {
        move_pods(&namespaces)
    } else if config.connect_inject.cni.is_consul_k8s() {
        "its CNI plugin goes with it, so set Moorline's connectInject.cni.provider=moorline".into()
    } else if let Some(namespaces) = facts.namespaces_with(consul_cni::is_relied_on) {
        format!("its CNI plugin goes with it, so replace the pods that still rely on that, in: {namespaces}")
    } else if facts.has_unkept_definitions() {
        keep
    } else if !is_enabled {
        ENABLE.into()
    } else if let Some(refused) = facts.refused_resources(config) {
        format!("mend the resources that Moorline would not apply, which `moorline check --live` shows: {refused}")
    } else {
        let mut message =
            "consul-k8s's injector can be switched off now\nMoorline then takes over its custom resources".to_owned();
        if facts.theirs().any(|installed| installed["metadata"]["annotations"][definition::RELEASE_NAMESPACE].is_null())
        {
            message +=
                "\nHelm did not install its definitions, so first see that the tool which did will not delete them";
        }
        let fix = "upgrade their release with connectInject.enabled=false, as in \"Switch consul-k8s's injector off\" \
                   of docs/migrating.md;\ndo not uninstall it before that";
        return Finding::new(Code::HandOver, message, fix);
    };
    let mut message = format!("consul-k8s's injector can be switched off after some more steps\n{TOO_SOON} yet");
    if facts.has_unkept_definitions() {
        message += &format!(": {danger}");
    }
    Finding::new(Code::HandOver, message, step)
}

fn move_pods(namespaces: &str) -> String {
    format!("move the namespaces that still have its pods, as in docs/migrating.md: {namespaces}")
}

fn is_theirs(pod: &Pod) -> bool {
    !pod.is_injected_by_us() && pod.metadata.annotation(GATEWAY_KIND).is_none()
}

impl Facts<'_> {
    fn injects_somewhere(&self) -> bool {
        self.namespaces.iter().any(|Namespace { metadata }| {
            self.selectors.iter().any(|selector| !selector.rules_out_namespace(&metadata.name, Some(metadata)))
        })
    }

    /// The definitions that would go with their injector.
    fn theirs(&self) -> impl Iterator<Item = &Value> {
        self.definitions.iter().filter(|installed| {
            definition::has_consul_k8s_label(installed)
                || installed["metadata"]["annotations"][definition::RELEASE_NAMESPACE].is_string()
        })
    }

    /// The annotations that they lack, and without which Helm, Argo CD or Flux would delete them.
    fn missing_annotations(&self) -> BTreeSet<(&'static str, &'static str)> {
        let mut missing = BTreeSet::new();
        for installed in self.theirs() {
            let metadata = &installed["metadata"];
            let has = |key: &str| metadata["annotations"][key].is_string() || metadata["labels"][key].is_string();
            let mut needed = vec![definition::KEEP];
            if !has(definition::RELEASE_NAMESPACE) && ARGO_CD_MARKS.into_iter().any(has) {
                needed.push(("argocd.argoproj.io/sync-options", "Prune=false,Delete=false"));
            }
            if has("kustomize.toolkit.fluxcd.io/name") {
                needed.push(("kustomize.toolkit.fluxcd.io/prune", "disabled"));
            }
            missing.extend(needed.into_iter().filter(|(key, value)| metadata["annotations"][key] != *value));
        }
        missing
    }

    fn has_unkept_definitions(&self) -> bool {
        !self.missing_annotations().is_empty()
    }

    fn command_to_keep(&self) -> String {
        let annotations: Vec<String> =
            self.missing_annotations().iter().map(|(key, value)| format!("{key}={value}")).collect();
        let mut names = vec![format!("-l {THEIR_DEFINITIONS}")];
        if !self.theirs().all(definition::has_consul_k8s_label) {
            names =
                self.theirs().filter_map(|installed| installed["metadata"]["name"].as_str()).map(shell_word).collect();
        }
        format!(
            "have the definitions kept:\n  kubectl annotate crd {} {} --overwrite",
            names.join(" "),
            annotations.join(" ")
        )
    }

    fn refused_resources(&self, config: &Config) -> Option<String> {
        let all = Resources::new(self.resources.iter(), config);
        let refused = self.resources.iter().filter(|resource| !all.stoppers(resource).is_empty());
        let names: Vec<String> = refused.map(Resource::describe).collect();
        if names.is_empty() { None } else { Some(listed(names.iter())) }
    }

    fn namespaces_with(&self, is_meant: fn(&Pod) -> bool) -> Option<String> {
        let pods = self.injected_pods.iter().filter(|pod| !pod.has_ended() && is_meant(pod));
        let namespaces: BTreeSet<&String> = pods.map(|pod| &pod.metadata.namespace).collect();
        if namespaces.is_empty() { None } else { Some(listed(namespaces.into_iter())) }
    }

    fn what_needs_it(&self) -> Vec<String> {
        let mut needs = Vec::new();
        for deployment in self.deployments {
            let metadata = &deployment["metadata"];
            let is_gateway = deployment["spec"]["template"]["metadata"]["annotations"][GATEWAY_KIND].is_string()
                || metadata["labels"]["gateway.consul.hashicorp.com/managed"] == "true";
            let name = |field: &str| metadata[field].as_str().unwrap_or_default();
            if is_gateway {
                needs.push(format!("the gateway {}/{}", name("namespace"), name("name")));
            } else if metadata["labels"]["component"] == "consul-telemetry-collector" {
                needs.push("its telemetry collector".into());
            }
        }
        if self.injector.is_some_and(|injector| injector.flag("enable-peering").any(|on| on == "true")) {
            needs.push("cluster peering".into());
        }
        needs.extend(self.kinds_in_use.iter().map(|kind| format!("{kind} resources")));
        needs
    }
}
