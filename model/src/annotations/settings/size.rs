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
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Size {
    requests: BTreeMap<&'static str, Quantity>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    limits: BTreeMap<&'static str, Quantity>,
}

impl Size {
    pub fn new(asked: &Resources) -> Self {
        Self::with_defaults(asked, ("10m", "1"), ("16Mi", "128Mi"))
    }

    fn with_defaults(asked: &Resources, cpu: (&str, &str), memory: (&str, &str)) -> Self {
        let mut size = Self { requests: BTreeMap::new(), limits: BTreeMap::new() };
        size.fill("cpu", (&asked.requests.cpu, &asked.limits.cpu), cpu);
        size.fill("memory", (&asked.requests.memory, &asked.limits.memory), memory);
        size
    }

    /// A default gives way to what was asked for, so the request never exceeds the limit.
    fn fill(&mut self, resource: &'static str, asked: (&Option<Quantity>, &Option<Quantity>), default: (&str, &str)) {
        let given = |asked: &Option<Quantity>| asked.clone().filter(|amount| !amount.is_zero());
        let (asked_request, asked_limit) = (given(asked.0), given(asked.1));
        let Some(mut request) = asked_request.or(Quantity::parse(default.0).ok()) else { return };
        // As in Kubernetes and consul-k8s, a limit of 0 is none.
        if asked.1.as_ref().is_some_and(Quantity::is_zero) {
            self.requests.insert(resource, request);
            return;
        }
        let Some(mut limit) = asked_limit.clone().or(Quantity::parse(default.1).ok()) else { return };
        if request.exceeds(&limit) && asked_limit.is_some() {
            request = limit.clone();
        } else if request.exceeds(&limit) {
            limit = request.clone();
        }
        self.requests.insert(resource, request);
        self.limits.insert(resource, limit);
    }
}

fn breaks(request: &Quantity, limit: &Quantity) -> bool {
    !limit.is_zero() && request.exceeds(limit)
}

impl Reader<'_> {
    pub(super) fn sidecar_size(&mut self, defaults: &Resources, kind: SidecarKind) -> Size {
        let mut asked = defaults.clone();
        for (keys, request, limit) in [
            ((keys::CPU_REQUEST, keys::CPU_LIMIT), &mut asked.requests.cpu, &mut asked.limits.cpu),
            ((keys::MEMORY_REQUEST, keys::MEMORY_LIMIT), &mut asked.requests.memory, &mut asked.limits.memory),
        ] {
            let own_limit = self.annotation(keys.1, Quantity::parse);
            let own_request = self.annotation(keys.0, |text| match (Quantity::parse(text)?, &own_limit) {
                (request, Some(limit)) if breaks(&request, limit) => Err(format!("no more than the limit, {limit}")),
                (request, _) => Ok(request),
            });
            let outgrown = |limit: &Quantity| own_request.as_ref().is_some_and(|request| breaks(request, limit));
            *limit = own_limit.or(limit.take().filter(|limit| !outgrown(limit)));
            *request = own_request.or(request.take());
        }
        match kind {
            SidecarKind::Moorline => Size::new(&asked),
            SidecarKind::Dataplane => Size::with_defaults(&asked, ("50m", "2"), ("100Mi", "512Mi")),
        }
    }
}
