//! Answers reviews, from the caches.

use std::time::Duration;

use moorline_cluster::Cache;
use moorline_model::{
    finding::{Code, Finding},
    injection::{
        decision::{self, Decision},
        non_mesh::NonMeshFeatures,
    },
    kubernetes::{Pod, workload},
};

use crate::{
    inject::{Injector, Outcome, Surroundings},
    metrics::Metrics,
    review::{Answer, Request},
    warn::Warner,
};

/// Well within the 10 s that the API server gives us.
const NAMESPACE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Admission {
    injector: Injector,
    cache: Cache,
    warner: Warner,
    pub(crate) metrics: Metrics,
}

impl Admission {
    pub fn new(injector: Injector, cache: Cache, metrics: Metrics) -> Self {
        Self { injector, cache, warner: Warner::default(), metrics }
    }

    pub(crate) async fn mutate(&self, request: &Request) -> Answer {
        if request.kind.kind != "Pod" || request.operation != "CREATE" {
            return Answer::default();
        }
        let mut pod: Pod = match workload::read(&request.object, "") {
            Ok(pod) if request.object.is_object() => pod,
            Ok(_) => return Answer::refusing(400, "the review holds no pod".into()),
            Err(bad) => return Answer::refusing(400, format!("cannot read the pod at {}: {}", bad.pointer, bad.cause)),
        };
        if !request.namespace.is_empty() {
            pod.metadata.namespace.clone_from(&request.namespace);
        }
        if let Decision::Skip(reason) = decision::decide(&pod, None, &self.injector.config)
            && !NonMeshFeatures::are_asked_for(&pod, &self.injector.config)
        {
            tracing::debug!(pod = pod.metadata.path(), %reason, "not injected");
            return Answer::default();
        }
        let name = &pod.metadata.namespace;
        // Its labels may change how the pod is injected, so a guess would not be safe.
        let Ok(Ok(namespace)) = tokio::time::timeout(NAMESPACE_TIMEOUT, self.cache.namespace(name)).await else {
            return Answer::refusing(
                503,
                format!("Moorline cannot read namespace {name} from the API server; try again"),
            );
        };
        let has_cni_plugin = self.cache.has_cni_plugin() == Some(true);
        let surroundings = Surroundings { namespace: namespace.as_ref(), has_cni_plugin };
        match self.injector.inject_among(&request.object, &pod, surroundings) {
            Outcome::Refused(findings) => {
                tracing::info!(
                    pod = pod.metadata.path(),
                    cause = findings.first().map(|first| &first.message),
                    "refused"
                );
                Answer::invalid(&findings)
            }
            Outcome::Patch(patch) => {
                let findings = self.warner.about_pod(pod, &self.cache, &self.injector.config);
                // Pod Security would refuse it next, and name no way out.
                match findings.iter().find(|finding| finding.code == Code::PodSecurity) {
                    Some(finding) => Answer::invalid(std::slice::from_ref(finding)),
                    None => Answer { patch, warnings: findings.iter().map(Finding::one_line).collect(), refusal: None },
                }
            }
        }
    }

    /// Never refuses.
    pub(crate) async fn warn(&self, request: &Request) -> Answer {
        Answer { warnings: self.warner.about(request, &self.cache, &self.injector.config).await, ..Answer::default() }
    }
}
