//! Cilium's setting that hides cluster IPs from a sidecar.

use std::collections::BTreeMap;

use crate::finding::{Code, Finding};

/// Cilium keeps its settings in a ConfigMap of this name, in one of these namespaces.
pub const CONFIG_MAP: &str = "cilium-config";
pub const NAMESPACES: [&str; 2] = ["kube-system", "cilium"];

/// `settings` is the data of that ConfigMap.
pub fn socket_load_balancing(settings: &BTreeMap<String, String>) -> Option<Finding> {
    // Before Cilium 1.14, the value that replaces kube-proxy was "strict".
    let is_on = |key: &str| settings.get(key).is_some_and(|value| value == "true" || value == "strict");
    let balances_in_sockets = is_on("bpf-lb-sock") || is_on("kube-proxy-replacement");
    if !balances_in_sockets || is_on("bpf-lb-sock-hostns-only") {
        return None;
    }
    let message = "Cilium swaps a cluster IP for a pod's address before a sidecar sees it\n\
                   calls then lose Consul's traffic rules and remote instances, .consul names fail, and Envoy's calls \
                   are refused";
    let fix = "set this value of Cilium's chart, and restart its agents:\n  socketLB.hostNamespaceOnly=true";
    Some(Finding::new(Code::SocketLoadBalancing, message, fix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_balancing_inside_pods_is_reported() {
        let is_reported = |pairs: &[(&str, &str)]| {
            socket_load_balancing(&pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()).is_some()
        };
        let replaces_kube_proxy = ("kube-proxy-replacement", "true");
        assert!(is_reported(&[replaces_kube_proxy, ("bpf-lb-sock", "false")]));
        assert!(is_reported(&[("bpf-lb-sock", "true")]));
        assert!(!is_reported(&[replaces_kube_proxy, ("bpf-lb-sock-hostns-only", "true")]));
        assert!(!is_reported(&[("kube-proxy-replacement", "false")]));
    }
}
