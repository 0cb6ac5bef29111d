//! What connect-init concludes from Consul, and its wording for each way of not starting.

use super::mesh;
use crate::{
    consul::catalog::{Instance, meta},
    contract::{keys, service_name::BLOCKED_SERVICE},
    finding::{Code, Finding},
    identity::advice,
    text::quoting::{quoted, shell_word},
};

/// A pod, as the downward API describes it to its containers.
#[derive(Clone, Debug, Default)]
pub struct OwnPod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub address: Option<String>,
    pub account: String,
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    /// The pod's proxies, in the order of their ports.
    Registered(Vec<Instance>),
    Blocked(Finding),
    Waiting,
}

impl OwnPod {
    /// What the entries on the pod's Consul node say about it.
    pub fn progress(&self, on_node: &[Instance]) -> Progress {
        let mut services = Vec::new();
        let mut proxies = Vec::new();
        let mut blocking_finding = None;
        for instance in on_node {
            if instance.meta(meta::POD_UID) != Some(&self.uid) {
                continue;
            }
            if instance.service == BLOCKED_SERVICE {
                blocking_finding = blocking_finding.or_else(|| mesh::blocking_finding(instance));
            } else if instance.is_proxy() {
                proxies.push(instance);
            } else {
                services.push(instance);
            }
        }

        // The entries of a multi-port pod say how many services it has. Any other pod has one.
        let stated_counts = services.iter().filter_map(|service| service.meta(meta::SERVICE_COUNT)?.parse().ok());
        let expected: usize = stated_counts.min().unwrap_or(1);
        if services.len() > expected {
            return Progress::Blocked(self.several(&services));
        }
        if proxies.len() > expected {
            return Progress::Blocked(self.several(&proxies));
        }

        if proxies.len() == expected && proxies.iter().all(|proxy| self.is_usable(proxy, &services)) {
            proxies.sort_by_key(|proxy| proxy.port);
            return Progress::Registered(proxies.into_iter().cloned().collect());
        }
        match blocking_finding {
            Some(finding) => Progress::Blocked(finding),
            None => Progress::Waiting,
        }
    }

    fn is_usable(&self, proxy: &Instance, services: &[&Instance]) -> bool {
        // A pod whose sandbox was made anew keeps its UID, but not its address.
        let has_our_address = self.address.as_ref().is_none_or(|address| *address == proxy.address);
        let has_its_service = services.iter().any(|service| service.id == proxy.proxy.destination_service_id);
        has_our_address && has_its_service
    }

    fn several(&self, instances: &[&Instance]) -> Finding {
        let mut message = format!(
            "{}\nConsul lists {} for {}/{}:",
            advice::MULTIPLE_SERVICES,
            instances.len(),
            self.namespace,
            self.name
        );
        for instance in instances.iter().take(advice::MAX_LISTED) {
            let writer = instance.meta(meta::MANAGED_BY).unwrap_or("an unknown tool");
            message +=
                &format!("\n  {}  (id {}, written by {})", instance.service, quoted(&instance.id), quoted(writer));
        }
        let mut fix = "stop the other tool from registering this pod, and deregister its entry".to_owned();
        let mut foreign = instances.iter().filter(|instance| instance.meta(meta::CLUSTER).is_none());
        if let Some(service) = foreign.find_map(|instance| instance.meta(meta::SERVICE)) {
            fix += &format!(
                "\nif it follows Kubernetes Services:\n  {}",
                advice::ignore_command(&self.namespace, &[service])
            );
        }
        Finding::new(Code::MultipleServices, message, fix)
    }

    pub fn not_registered(&self, node: &str, seconds: u64) -> Finding {
        let message = format!(
            "timed out waiting for service registration\nConsul answers, but after {seconds} s lists no service and \
             proxy for {}/{} on its node {node}",
            self.namespace, self.name
        );
        let fix = format!(
            "Moorline's controller registers pods; see that it runs and reaches the same Consul:\n  kubectl get pods \
             -A -l app.kubernetes.io/name=moorline\n  moorline explain -n {} {}",
            shell_word(&self.namespace),
            shell_word(&self.name)
        );
        Finding::new(Code::NotRegistered, message, fix)
    }

    pub fn login_refused(&self, cause: &str) -> Finding {
        let message =
            format!("Consul refused the login of ServiceAccount {}/{}\n{cause}", self.namespace, self.account);
        if self.account == "default" {
            let fix = "the account \"default\" may not log in; create one that is named like this pod's service,\n\
             and set it in the pod template's spec:\n  serviceAccountName: NAME";
            return Finding::new(Code::LoginRefused, message, fix);
        }
        let fix = format!(
            "check that the chart value consul.serviceNamespaces lets {} hold the name {},\n\
             and that Consul's auth method exists and reaches this cluster: consul.acls.bootstrapToken sets it up",
            self.namespace,
            quoted(&self.account)
        );
        Finding::new(Code::LoginRefused, message, fix)
    }

    /// The last lines of a termination message.
    pub fn retry_hint(&self) -> String {
        let delete = advice::delete_command(&self.namespace, &self.name);
        format!(
            "  the kubelet tries again after a back-off of up to 5 minutes; once fixed, skip that by recreating the \
             pod:\n    {delete}"
        )
    }
}

pub fn consul_unreachable(address: &str, cause: &str) -> Finding {
    let message = format!("cannot read from Consul at {address}\n{cause}");
    let fix = format!(
        "check the chart values consul.address and consul.tls, that Consul has a leader, and that no NetworkPolicy is \
         in the way;\nto start without the mesh, set {}: \"false\" in the pod template",
        keys::INJECT
    );
    Finding::new(Code::ConsulUnreachable, message, fix)
}
