//! The requests and limits of the injected containers.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Reader;
use crate::{
    config::{Resources, SidecarKind},
    contract::keys,
    text::quantity::Quantity,
};

/// A container's `resources`, complete unless a limit of 0 was asked for, so that a ResourceQuota admits the pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Size {
    requests: BTreeMap<&'static str, Quantity>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    limits: BTreeMap<&'static str, Quantity>,
}

/// The amounts of one resource where none is asked for.
struct Defaults {
    request: &'static str,
    limit: &'static str,
}

/// The layer-4 sidecar takes under 16 MiB with a thousand connections, and our init containers less.
const OWN_CPU: Defaults = Defaults { request: "10m", limit: "1" };
const OWN_MEMORY: Defaults = Defaults { request: "16Mi", limit: "128Mi" };
/// Envoy takes about 90 MiB with a thousand connections, and runs two workers unless it is told otherwise.
const ENVOY_CPU: Defaults = Defaults { request: "50m", limit: "2" };
const ENVOY_MEMORY: Defaults = Defaults { request: "100Mi", limit: "512Mi" };

/// What the chart or a pod's annotations ask for, of one resource.
struct Asked {
    request: Option<Quantity>,
    limit: Option<Quantity>,
}

impl Asked {
    fn cpu(resources: &Resources) -> Self {
        Self { request: resources.requests.cpu.clone(), limit: resources.limits.cpu.clone() }
    }

    fn memory(resources: &Resources) -> Self {
        Self { request: resources.requests.memory.clone(), limit: resources.limits.memory.clone() }
    }
}

impl Size {
    /// The size of one of our own containers.
    pub fn new(asked: &Resources) -> Self {
        let mut size = Self::default();
        size.fill("cpu", Asked::cpu(asked), OWN_CPU);
        size.fill("memory", Asked::memory(asked), OWN_MEMORY);
        size
    }

    /// A default gives way to what was asked for, so the request never exceeds the limit.
    fn fill(&mut self, resource: &'static str, asked: Asked, defaults: Defaults) {
        let default = |text| Quantity::parse(text).expect("every default is a quantity");
        let mut request = match asked.request {
            Some(request) if !request.is_zero() => request,
            _ => default(defaults.request),
        };
        match asked.limit {
            // As in Kubernetes and consul-k8s, a limit of 0 is none.
            Some(limit) if limit.is_zero() => {}
            Some(limit) => {
                if request.exceeds(&limit) {
                    request = limit.clone();
                }
                self.limits.insert(resource, limit);
            }
            None => {
                let limit = default(defaults.limit);
                self.limits.insert(resource, if request.exceeds(&limit) { request.clone() } else { limit });
            }
        }
        self.requests.insert(resource, request);
    }
}

fn is_over_limit(request: &Quantity, limit: &Quantity) -> bool {
    !limit.is_zero() && request.exceeds(limit)
}

impl Reader<'_> {
    pub(super) fn sidecar_size(&mut self, of_chart: &Resources, kind: SidecarKind) -> Size {
        let cpu = self.amounts(keys::CPU_REQUEST, keys::CPU_LIMIT, Asked::cpu(of_chart));
        let memory = self.amounts(keys::MEMORY_REQUEST, keys::MEMORY_LIMIT, Asked::memory(of_chart));
        let has_envoy = kind == SidecarKind::Dataplane;
        let mut size = Size::default();
        size.fill("cpu", cpu, if has_envoy { ENVOY_CPU } else { OWN_CPU });
        size.fill("memory", memory, if has_envoy { ENVOY_MEMORY } else { OWN_MEMORY });
        size
    }

    /// The pod's annotations for one resource, over the chart's values.
    fn amounts(&mut self, request_key: &str, limit_key: &str, mut of_chart: Asked) -> Asked {
        let limit = self.annotation(limit_key, Quantity::parse);
        let request = self.annotation(request_key, |text| {
            let request = Quantity::parse(text)?;
            match &limit {
                Some(limit) if is_over_limit(&request, limit) => Err(format!("no more than the limit, {limit}")),
                _ => Ok(request),
            }
        });
        // A pod that requests more than the chart's limit gets its request, and not that limit.
        if let (Some(request), Some(charts_limit)) = (&request, &of_chart.limit)
            && is_over_limit(request, charts_limit)
        {
            of_chart.limit = None;
        }
        Asked { request: request.or(of_chart.request), limit: limit.or(of_chart.limit) }
    }
}
