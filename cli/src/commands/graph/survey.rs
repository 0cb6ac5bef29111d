//! Asks every sidecar in scope for its counts, and says how far the answers can be trusted.

use std::collections::{BTreeMap, HashMap};

use moorline_model::{
    checks::{
        discovery::listed,
        traffic::{self, Edge, Node, Report},
    },
    config::Config,
    kubernetes::{Pod, Service},
};

use crate::live::{self, Cluster, sidecars};

pub struct Survey<'a> {
    pub reports: Vec<Report<'a>>,
    /// The meshed pods that have not answered, by the reason.
    pub not_asked: BTreeMap<String, Vec<&'a Pod>>,
    pub edges: BTreeMap<(Node, Node), Edge>,
}

impl<'a> Survey<'a> {
    pub async fn take(cluster: &Cluster, pods: &'a [Pod], config: &Config) -> Self {
        let mut reports = Vec::new();
        let mut not_asked = BTreeMap::<String, Vec<&Pod>>::new();
        for (pod, answer) in
            sidecars::traffic_of_all(cluster, pods.iter().filter(|pod| pod.may_have_a_running_sidecar()), config).await
        {
            match answer {
                Ok(traffic) => reports.push(Report { pod, traffic }),
                Err(cause) => not_asked.entry(cause.to_string()).or_default().push(pod),
            }
        }

        let mut owners = HashMap::new();
        for pod in pods.iter().filter(|pod| !pod.has_ended() && !pod.spec.host_network) {
            owners.extend(pod.addresses().map(|address| (address, format!("pod {}", pod.metadata.path()))));
        }
        // Without the right to list Services, their addresses merely stay unnamed.
        let services = cluster.list_as::<Service>(live::SERVICES, cluster.only_namespace.as_deref(), "").await;
        for service in services.unwrap_or_default() {
            owners
                .extend(service.cluster_ips().map(|address| (address, format!("Service {}", service.metadata.path()))));
        }
        Self { edges: traffic::edges(&reports, &owners), reports, not_asked }
    }

    /// The seconds for which the youngest and the oldest sidecar have counted.
    pub fn seconds(&self) -> Option<(u64, u64)> {
        let all = self.reports.iter().map(|report| report.traffic.seconds);
        all.clone().min().zip(all.max())
    }

    pub fn incomplete(&self) -> Vec<&Pod> {
        self.reports.iter().filter(|report| report.traffic.is_incomplete).map(|report| report.pod).collect()
    }

    pub fn span(&self) -> String {
        let Some((shortest, longest)) = self.seconds() else { return "No sidecar has answered.".into() };
        format!(
            "{} sidecar(s) have counted since their start, which is from {} to {} ago. Rates cover the last 5 minutes.",
            self.reports.len(),
            traffic::span(shortest),
            traffic::span(longest)
        )
    }

    /// A sentence for each way in which calls may be missing.
    pub fn gaps(&self) -> Vec<String> {
        let mut gaps = Vec::new();
        for (cause, pods) in &self.not_asked {
            gaps.push(format!("Not asked: {} ({cause}).", listed(pods)));
        }
        let incomplete = self.incomplete();
        if !incomplete.is_empty() {
            gaps.push(format!(
                "These have had more peers than they can keep, and have forgotten the oldest: {}.",
                listed(&incomplete)
            ));
        }
        gaps
    }
}
