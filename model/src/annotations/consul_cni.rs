//! consul-k8s's CNI plugin. It acts on every pod that is marked as injected and redirected, whoever injected it, and
//! denies such a pod its sandbox unless an annotation tells it which rules to write.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::{
    contract::{injected_pod::OUTBOUND_PORT, keys, redirect::Redirect},
    finding::{Code, Finding},
    kubernetes::Pod,
};

/// The labels of the pods with which consul-k8s's chart installs the plugin.
pub const INSTALLER_LABELS: [(&str, &str); 2] = [("chart", "consul-helm"), ("component", "cni")];

/// Rules that exclude every port, for a pod whose own connect-init redirects it.
const NO_RULES: &str = concat!(
    r#"{"ProxyUserID":"5995","ProxyInboundPort":20000,"ProxyOutboundPort":15001,"#,
    r#""ExcludeInboundPorts":["1:65535"],"ExcludeOutboundPorts":["1:65535"]}"#
);

/// With these the plugin lets a pod be. They are written only where it is installed, because after a rollback the
/// first release would take them to mean that the pod waits for the plugin.
pub const HANDS_OFF: [(&str, &str); 2] = [(keys::REDIRECT_CONFIG, NO_RULES), (keys::DUAL_STACK, "false")];

/// Anyone can set the labels, but only someone who could install a plugin can run a privileged container.
pub fn is_installer(pod: &Pod) -> bool {
    let has_the_labels = INSTALLER_LABELS.iter().all(|(key, value)| pod.metadata.label(key) == Some(value));
    has_the_labels && pod.spec.containers.iter().any(|container| container.security_context.privileged == Some(true))
}

fn rules_of(pod: &Pod) -> Option<&str> {
    pod.metadata.annotation(keys::REDIRECT_CONFIG).filter(|rules| !rules.is_empty())
}

/// Whether the plugin would deny this pod of ours a sandbox.
pub fn would_refuse(pod: &Pod) -> bool {
    pod.is_injected_by_us() && pod.is_redirected() && rules_of(pod).is_none()
}

/// Whether the plugin has begun to work on this pod, which shows that it is on the pod's node.
pub fn has_begun(pod: &Pod) -> bool {
    pod.metadata.annotation(keys::REDIRECT_STATUS) == Some("waiting")
}

/// Whether the plugin, and not connect-init, is to redirect this pod.
pub fn is_relied_on(pod: &Pod) -> bool {
    pod.is_redirected() && rules_of(pod).is_some_and(|rules| rules != NO_RULES)
}

impl Redirect {
    /// A user whose connections the rules redirect. `None` if the pod exempts every user from ours on.
    pub fn user_to_test_as(&self) -> Option<i64> {
        let past_each_span = self.users.iter().map(|span| i64::from(span.high) + 1);
        let ids = self.user_ids;
        let mut candidates = std::iter::once(ids.wait).chain(past_each_span);
        candidates.find(|user| {
            let is_exempt = self.exempts_user(*user) || [ids.sidecar, ids.init].contains(user);
            (ids.wait..=i32::MAX.into()).contains(user) && !is_exempt
        })
    }

    /// An address in the family of `pod_address` that the rules redirect, and that leads nowhere outside the pod
    /// without them. The plugin's rules pass over only 127.0.0.1 and ::1. `None` if the pod excludes all such.
    pub fn address_to_test(&self, pod_address: IpAddr) -> Option<SocketAddr> {
        self.user_to_test_as()?;
        let mut hosts = vec![pod_address];
        if pod_address.is_ipv4() {
            hosts.push(Ipv4Addr::new(127, 0, 0, 2).into());
        }
        let host =
            hosts.into_iter().find(|host| !self.outbound_networks.iter().any(|network| network.contains(host)))?;
        let is_redirected = |port: &u16| !self.outbound_ports.iter().any(|span| span.contains(*port));
        let port = (1..=u16::MAX).filter(|port| ![53, OUTBOUND_PORT].contains(port)).find(is_redirected)?;
        Some(SocketAddr::new(host, port))
    }
}

pub fn not_redirected(node: &str) -> Finding {
    let message = format!("consul-k8s's CNI plugin has not redirected this pod's traffic on node {node}");
    let fix = "install the plugin there, or set connectInject.cni.enabled=false; then recreate the pod";
    Finding::new(Code::InvalidPod, message, fix)
}

pub fn ipv6_not_redirected(node: &str) -> Finding {
    let message = format!(
        "consul-k8s's CNI plugin is not shown to redirect this pod's IPv6 traffic on node {node}\n\
         over IPv6 its app would be open to callers without mTLS or an intention"
    );
    let fix = "set connectInject.cni.dualStack=true, which needs the plugin of consul-k8s 1.9 or later,\n\
        or set connectInject.cni.enabled=false; then recreate the pod";
    Finding::new(Code::InvalidPod, message, fix)
}

pub fn excludes_every_test(pod_address: IpAddr) -> Finding {
    let message = format!(
        "this pod's exclusions leave no connection with which to test consul-k8s's CNI plugin\n\
         the test calls the pod's own address, {pod_address}, and without it the app could be open to anyone"
    );
    let fix = format!(
        "leave that address out of {}, and leave one port and one user redirected,\n\
         or set connectInject.cni.enabled=false; then recreate the pod",
        keys::EXCLUDE_OUTBOUND_CIDRS
    );
    Finding::new(Code::InvalidPod, message, fix)
}
