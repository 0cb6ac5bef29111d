//! The requests and limits of the injected containers.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Reader;
use crate::{
    config::{Resources, SidecarKind},
    contract::keys,
    kubernetes::{Bounds, LimitRange, Pod},
    text::quantity::Quantity,
};

/// A container's `resources`. They are complete, so that a ResourceQuota admits the pod, unless a limit of 0 was asked
/// for or the pod has resources of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Size {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    requests: BTreeMap<&'static str, Quantity>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    limits: BTreeMap<&'static str, Quantity>,
    /// The resources for which the pod's annotations give an amount.
    #[serde(skip)]
    annotated: Vec<&'static str>,
}

/// What a pod's own resources demand of the containers that it is given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizing {
    Usual,
    /// The pod keeps its QoS class only if each request equals its limit.
    Guaranteed,
    /// The pod has `spec.resources`, which must cover all of its containers' requests. It may have no room for more.
    SharedWithThePod,
}

impl Sizing {
    pub fn of(pod: &Pod) -> Self {
        let mut own_containers = pod.all_containers().filter(|container| !container.is_ours());
        if !pod.details().resources.is_empty() {
            Self::SharedWithThePod
        } else if own_containers.all(|container| container.details().resources.are_guaranteed()) {
            Self::Guaranteed
        } else {
            Self::Usual
        }
    }
}

/// The amounts of one resource where none is asked for.
struct Defaults {
    request: &'static str,
    limit: &'static str,
    /// Both the request and the limit in a Guaranteed pod. A whole processor would be reserved for the container alone.
    guaranteed: &'static str,
}

/// Moorline's sidecar takes under 16 MiB with a thousand TCP connections, and our init containers less.
const OWN_CPU: Defaults = Defaults { request: "10m", limit: "1", guaranteed: "250m" };
const OWN_MEMORY: Defaults = Defaults { request: "16Mi", limit: "128Mi", guaranteed: "128Mi" };
/// Envoy takes about 90 MiB with a thousand connections, and runs two workers unless it is told otherwise.
const ENVOY_CPU: Defaults = Defaults { request: "50m", limit: "2", guaranteed: "500m" };
const ENVOY_MEMORY: Defaults = Defaults { request: "100Mi", limit: "512Mi", guaranteed: "512Mi" };

fn quantity(default: &str) -> Quantity {
    Quantity::parse(default).expect("every default is a quantity")
}

/// What the chart or a pod's annotations ask for, of one resource.
#[derive(Clone, Default)]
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

    /// These amounts of a pod's annotations, over the chart's.
    fn over(self, mut of_chart: Self) -> Self {
        // A pod that requests more than the chart's limit gets its request, and not that limit.
        if let (Some(request), Some(charts_limit)) = (&self.request, &of_chart.limit)
            && is_over_limit(request, charts_limit)
        {
            of_chart.limit = None;
        }
        Self { request: self.request.or(of_chart.request), limit: self.limit.or(of_chart.limit) }
    }

    /// Whether these amounts cannot be those of a Guaranteed pod, whatever is added to them.
    fn are_burstable(&self) -> bool {
        match (&self.request, &self.limit) {
            (_, Some(limit)) if limit.is_zero() => true,
            (Some(request), Some(limit)) => !request.is_zero() && !request.equals(limit),
            _ => false,
        }
    }
}

impl Size {
    /// The size of one of our init containers in `pod`.
    pub fn of_init_container(of_chart: &Resources, pod: &Pod) -> Self {
        let sizing = Sizing::of(pod);
        let mut size = Self::default();
        size.set("cpu", sizing, Asked::default(), Asked::cpu(of_chart), OWN_CPU);
        size.set("memory", sizing, Asked::default(), Asked::memory(of_chart), OWN_MEMORY);
        size
    }

    pub fn is_guaranteed(&self) -> bool {
        let has_equal_limit =
            |(resource, request): (_, &Quantity)| self.limits.get(resource).is_some_and(|limit| limit.equals(request));
        self.requests.len() == 2 && self.requests.iter().all(has_equal_limit)
    }

    /// Moves the amounts that the pod has not chosen into its namespace's bounds, which would otherwise refuse it.
    pub fn fit(&mut self, ranges: &[LimitRange]) {
        for (resource, request) in &mut self.requests {
            if !self.annotated.contains(resource) {
                let bounds: Vec<Bounds> = ranges.iter().flat_map(|range| range.container_bounds(resource)).collect();
                // Kubernetes fills in a missing limit from the LimitRange itself.
                let mut no_limit = request.clone();
                fit_between(request, self.limits.get_mut(resource).unwrap_or(&mut no_limit), &bounds);
            }
        }
    }

    fn set(&mut self, resource: &'static str, sizing: Sizing, of_pod: Asked, of_chart: Asked, defaults: Defaults) {
        if of_pod.request.is_some() || of_pod.limit.is_some() {
            self.annotated.push(resource);
        }
        match sizing {
            Sizing::SharedWithThePod => self.set_only(resource, of_pod),
            Sizing::Guaranteed if !of_pod.are_burstable() => self.set_equal(resource, of_pod.over(of_chart), defaults),
            _ => self.fill(resource, of_pod.over(of_chart), defaults),
        }
    }

    fn set_only(&mut self, resource: &'static str, asked: Asked) {
        if let Some(request) = asked.request {
            self.requests.insert(resource, request);
        }
        if let Some(limit) = asked.limit.filter(|limit| !limit.is_zero()) {
            self.limits.insert(resource, limit);
        }
    }

    /// The limit decides, as a usual request is too small to serve as one.
    fn set_equal(&mut self, resource: &'static str, asked: Asked, defaults: Defaults) {
        let default = quantity(defaults.guaranteed);
        let amount = match (asked.request, asked.limit) {
            (_, Some(limit)) if !limit.is_zero() => limit,
            (Some(request), _) if request.exceeds(&default) => request,
            _ => default,
        };
        self.requests.insert(resource, amount.clone());
        self.limits.insert(resource, amount);
    }

    /// A default gives way to what was asked for, so the request never exceeds the limit.
    fn fill(&mut self, resource: &'static str, asked: Asked, defaults: Defaults) {
        let mut request = match asked.request {
            Some(request) if !request.is_zero() => request,
            _ => quantity(defaults.request),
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
                let limit = quantity(defaults.limit);
                self.limits.insert(resource, if request.exceeds(&limit) { request.clone() } else { limit });
            }
        }
        self.requests.insert(resource, request);
    }
}

fn fit_between(request: &mut Quantity, limit: &mut Quantity, bounds: &[Bounds]) {
    for Bounds { min, max, .. } in bounds {
        for amount in [&mut *request, &mut *limit] {
            if let Some(min) = min.as_ref().filter(|min| min.exceeds(amount)) {
                *amount = min.clone();
            }
            if let Some(max) = max.as_ref().filter(|max| amount.exceeds(max)) {
                *amount = max.clone();
            }
        }
    }
    for ratio in bounds.iter().filter_map(|bounds| bounds.max_ratio.as_ref()) {
        let least = limit.divided_by(ratio);
        if least.exceeds(request) {
            *request = if least.exceeds(limit) { limit.clone() } else { least };
        }
    }
}

fn is_over_limit(request: &Quantity, limit: &Quantity) -> bool {
    !limit.is_zero() && request.exceeds(limit)
}

impl Reader<'_> {
    pub(super) fn sidecar_size(&mut self, of_chart: &Resources, kind: SidecarKind) -> Size {
        let cpu = self.amounts(keys::CPU_REQUEST, keys::CPU_LIMIT);
        let memory = self.amounts(keys::MEMORY_REQUEST, keys::MEMORY_LIMIT);
        let has_envoy = kind == SidecarKind::Dataplane;
        let sizing = Sizing::of(self.pod);
        let mut size = Size::default();
        size.set("cpu", sizing, cpu, Asked::cpu(of_chart), if has_envoy { ENVOY_CPU } else { OWN_CPU });
        size.set("memory", sizing, memory, Asked::memory(of_chart), if has_envoy { ENVOY_MEMORY } else { OWN_MEMORY });
        size
    }

    /// The pod's annotations for one resource.
    fn amounts(&mut self, request_key: &str, limit_key: &str) -> Asked {
        let limit = self.annotation(limit_key, Quantity::parse);
        let request = self.annotation(request_key, |text| {
            let request = Quantity::parse(text)?;
            match &limit {
                Some(limit) if is_over_limit(&request, limit) => Err(format!("no more than the limit, {limit}")),
                _ => Ok(request),
            }
        });
        Asked { request, limit }
    }
}
