//! The annotations of a pod that relies on Moorline's CNI plugin, and what it is told while it waits for its rules.

use std::net::IpAddr;

use serde_json::{Value, json};

use crate::{
    contract::{
        cni_plugin::{self, Rules},
        injected_pod::{INJECTED, REDIRECT_CHECK_CONTAINER, env},
        keys,
        redirect::Redirect,
    },
    finding::{Code, Finding},
    text::{json::items, quoting::shell_word, value},
};

/// OpenShift lets pods of any namespace use a NetworkAttachmentDefinition that is in this one.
const MULTUS_NAMESPACE: &str = "default";

/// The rules among a pod's annotations, which are a JSON object. They are all that a runtime hands to the plugin.
pub fn rules_in(annotations: &Value) -> Option<Rules> {
    let is_injected = annotations[keys::STATUS] == INJECTED;
    annotations[keys::CNI_RULES].as_str().filter(|_| is_injected)?.parse().ok()
}

/// The rules that a pod waits for. Unlike the annotation, these cannot be edited.
pub fn rules_in_spec(pod: &Value) -> Option<Rules> {
    let containers = items(&pod["spec"]["initContainers"]);
    let test = containers.iter().find(|container| container["command"][1] == cni_plugin::AWAIT_ARGUMENT)?;
    let variable = items(&test["env"]).iter().find(|variable| variable["name"] == env::REDIRECT)?;
    variable["value"].as_str()?.parse().ok()
}

/// Whether the kubelet shows this pod held back by connect-init's test of its rules.
pub fn is_waiting(pod: &Value) -> bool {
    let statuses = items(&pod["status"]["initContainerStatuses"]);
    let is_testing = statuses
        .iter()
        .any(|status| status["name"] == REDIRECT_CHECK_CONTAINER && status["state"]["running"].is_object());
    is_testing && rules_in_spec(pod).is_some()
}

/// The first name server that the kubelet will give a pod. `of_cluster` is that of the cluster's DNS.
pub fn expected_name_server(pod: &Value, of_cluster: Option<IpAddr>) -> Option<IpAddr> {
    match pod["spec"]["dnsPolicy"].as_str() {
        Some("None") => pod["spec"]["dnsConfig"]["nameservers"][0].as_str()?.parse().ok(),
        Some("Default") => None,
        _ => of_cluster,
    }
}

impl Redirect {
    /// Whether these rules bring a query of connect-init's test to the sidecar.
    pub fn redirects_test_query_to(&self, name_server: IpAddr) -> bool {
        let is_excluded = name_server.is_loopback()
            || self.exempts_user(self.user_ids.wait)
            || self.outbound_networks.iter().any(|network| network.contains(&name_server));
        self.dns_domain.is_some() && !is_excluded
    }
}

/// The value of Multus's annotation with our plugin as the last network. Multus reads a list in JSON, or one of names.
pub fn with_our_network(networks: &str) -> Result<String, String> {
    let ours = format!("{MULTUS_NAMESPACE}/{}", cni_plugin::NAME);
    if networks.contains(['[', '{', '"']) {
        let mut list: Vec<Value> = serde_json::from_str(networks).map_err(|_| "names, or a list in JSON".to_owned())?;
        if !list.iter().any(|network| network["name"] == cni_plugin::NAME) {
            list.push(json!({"name": cni_plugin::NAME, "namespace": MULTUS_NAMESPACE}));
        }
        return Ok(Value::from(list).to_string());
    }
    let mut names: Vec<&str> = value::list(networks).filter(|name| *name != ours).collect();
    names.push(&ours);
    Ok(names.join(","))
}

/// Whether Multus's annotation asks for any other network than our plugin, which gives a pod no interface.
pub fn has_further_networks(networks: &str) -> bool {
    match serde_json::from_str::<Vec<Value>>(networks) {
        Ok(list) => list.iter().any(|network| network["name"] != cni_plugin::NAME),
        Err(_) => value::list(networks).any(|name| name.rsplit('/').next() != Some(cni_plugin::NAME)),
    }
}

pub fn no_rules_yet(node: &str) -> Finding {
    let message = format!(
        "this pod waits for its redirect rules, which Moorline's CNI plugin has not written on node {node}\n\
         the plugin's DaemonSet writes them as soon as it runs there, and the pod then goes on"
    );
    let fix = format!(
        "if this lasts, see why the DaemonSet's pod does not run there, or read its log:\n  \
         kubectl get pods -A -l app.kubernetes.io/name=moorline,app.kubernetes.io/component=cni --field-selector {}\n\
         if the chart no longer has the plugin, recreate this pod;\n\
         under Kata or gVisor no plugin can redirect it",
        shell_word(&format!("spec.nodeName={node}"))
    );
    Finding::new(Code::NoRedirectRules, message, fix)
}
