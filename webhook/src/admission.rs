//! Answers reviews. It reads the caches, and asks the API server only for what they may not have seen yet.

use std::{net::SocketAddr, time::Duration};

use http::StatusCode;
use moorline_cluster::{Cache, Name};
use moorline_model::{
    contract::injected_pod::DISCOVERY_PORT,
    finding::{Code, Finding},
    injection::{
        decision::{self, Decision},
        non_mesh::NonMeshFeatures,
    },
    kubernetes::{Pod, workload},
};

use crate::{
    inject::{ClusterFacts, Injector, Outcome},
    metrics::Metrics,
    review::{Answer, Request},
    warn::Warner,
};

/// This is well within the 10 s that the API server gives a review.
const NAMESPACE_TIMEOUT: Duration = Duration::from_secs(3);

/// Where sidecars ask for their discovery stream.
pub enum StreamAddress {
    Service(Name),
    /// Each is a host with a port.
    Given(Vec<String>),
}

pub struct Admission {
    injector: Injector,
    cache: Cache,
    stream_address: StreamAddress,
    warner: Warner,
    pub(crate) metrics: Metrics,
}

impl Admission {
    pub fn new(injector: Injector, cache: Cache, stream_address: StreamAddress, metrics: Metrics) -> Self {
        Self { injector, cache, stream_address, warner: Warner::default(), metrics }
    }

    /// A Service's cluster IP comes first, as it serves a pod without the cluster's DNS too. Its name follows, for the day
    /// when the Service has been created anew.
    fn stream_addresses(&self) -> Vec<String> {
        let Name { namespace, name } = match &self.stream_address {
            StreamAddress::Given(addresses) => return addresses.clone(),
            StreamAddress::Service(name) => name,
        };
        let mut addresses = Vec::new();
        if let Some(service) = self.cache.read().services.get(namespace, name) {
            addresses.extend(service.cluster_ips().map(|address| SocketAddr::new(address, DISCOVERY_PORT).to_string()));
        }
        addresses.push(format!("{name}.{namespace}.svc:{DISCOVERY_PORT}"));
        addresses
    }

    /// Answers the hook that injects new pods.
    pub(crate) async fn mutate(&self, request: &Request) -> Answer {
        if request.kind.kind != "Pod" || request.operation != "CREATE" {
            return Answer::unchanged();
        }
        let pod = match read_pod(request) {
            Ok(pod) => pod,
            Err(cause) => return Answer::bad_request(cause),
        };
        let config = &self.injector.config;
        if let Decision::Skip(reason) = decision::decide(&pod, None, config)
            && !NonMeshFeatures::are_asked_for(&pod, config)
        {
            tracing::debug!(pod = pod.metadata.path(), %reason, "not injected");
            return Answer::unchanged();
        }

        // The namespace's labels may change how the pod is injected, so a guess would not be safe.
        let name = &pod.metadata.namespace;
        let Ok(Ok(namespace)) = tokio::time::timeout(NAMESPACE_TIMEOUT, self.cache.namespace(name)).await else {
            let message = format!("Moorline cannot read namespace {name} from the API server; try again");
            return Answer::Refuse { code: StatusCode::SERVICE_UNAVAILABLE, message };
        };
        let has_cni_plugin = self.cache.has_cni_plugin() == Some(true);
        let stream_addresses = &self.stream_addresses();
        let limit_ranges = &self.cache.read().limit_ranges(name).to_vec();
        let cluster_facts =
            ClusterFacts { namespace: namespace.as_ref(), limit_ranges, has_cni_plugin, stream_addresses };
        let patch = match self.injector.inject_among(&request.object, &pod, cluster_facts) {
            Outcome::Patch(patch) => patch,
            Outcome::Refused(findings) => {
                let cause = findings.first().map(|first| &first.message);
                tracing::info!(pod = pod.metadata.path(), cause, "refused");
                return Answer::cannot_inject(&findings);
            }
        };

        let findings = self.warner.about_pod(pod, &self.cache, config);
        // Pod Security would refuse the pod next, and name no way out.
        if let Some(finding) = findings.iter().find(|finding| finding.code == Code::PodSecurity) {
            return Answer::cannot_inject(std::slice::from_ref(finding));
        }
        Answer::Allow { patch, warnings: findings.iter().map(Finding::one_line).collect() }
    }

    /// Answers the hook that sees workloads and Services. It never refuses one.
    pub(crate) async fn warn(&self, request: &Request) -> Answer {
        let findings = self.warner.about(request, &self.cache, &self.injector.config).await;
        Answer::with_warnings(findings.iter().map(Finding::one_line).collect())
    }
}

fn read_pod(request: &Request) -> Result<Pod, String> {
    let mut pod = workload::read_pod(&request.object, "")
        .map_err(|malformed| format!("cannot read the pod at {}: {}", malformed.pointer, malformed.cause))?;
    if !request.object.is_object() {
        return Err("the review holds no pod".into());
    }
    // A pod that a controller creates names no namespace of its own.
    if !request.namespace.is_empty() {
        pod.metadata.namespace.clone_from(&request.namespace);
    }
    Ok(pod)
}
