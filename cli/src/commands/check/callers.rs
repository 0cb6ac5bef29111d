//! The objects that send callers from outside the mesh to a workload. Only `check` can see them, as the webhook is not told
//! of Ingresses, routes, monitors and other webhooks.

use moorline_model::{
    annotations::settings,
    checks::parity::outside_callers,
    config::Config,
    finding::Finding,
    identity::Candidate,
    kubernetes::{Backend, Meta, Monitor, MonitorKind, Pod, Service},
};

use super::by_selector::BySelector;
use crate::inventory::Inventory;

/// A monitor that looks everywhere is filed under this, which no namespace can be called.
const ALL_NAMESPACES: &str = "*";

pub struct Callers<'a> {
    inventory: &'a Inventory<'a>,
    service_monitors: BySelector<'a, Monitor>,
    pod_monitors: BySelector<'a, Monitor>,
}

impl<'a> Callers<'a> {
    pub fn new(inventory: &'a Inventory<'a>) -> Self {
        let mut this = Self { inventory, service_monitors: BySelector::default(), pod_monitors: BySelector::default() };
        for monitor in inventory.monitors.values() {
            let index = match monitor.kind {
                MonitorKind::ServiceMonitor => &mut this.service_monitors,
                MonitorKind::PodMonitor => &mut this.pod_monitors,
            };
            let Some(namespaces) = monitor.namespaces() else {
                index.insert(ALL_NAMESPACES, &monitor.spec.selector, monitor);
                continue;
            };
            for namespace in namespaces {
                index.insert(namespace, &monitor.spec.selector, monitor);
            }
        }
        this
    }

    /// Gives at most one warning about backends, and one about monitors.
    pub fn findings(&self, pod: &Pod, selecting: &[&Service], config: &Config) -> Vec<Finding> {
        let backends = self.backends(selecting);
        let monitors = self.monitors(pod, selecting);
        if backends.is_empty() && monitors.is_empty() {
            return Vec::new();
        }
        let settings = &settings::read(pod, self.inventory.namespaces.get(&pod.metadata.namespace), config).settings;
        let candidate = &Candidate { pod, settings, selecting, config };
        let as_a_backend = backends
            .into_iter()
            .find_map(|(service, backend)| outside_callers::behind_a_backend(candidate, service, backend));
        let as_a_target = monitors
            .into_iter()
            .find_map(|(service, monitor)| outside_callers::behind_a_monitor(candidate, service, monitor));
        as_a_backend.into_iter().chain(as_a_target).collect()
    }

    fn backends<'b>(&self, selecting: &[&'b Service]) -> Vec<(&'b Service, &'a Backend)> {
        let mut found = Vec::new();
        for &service in selecting {
            for backend in self.inventory.backends.get(&service.metadata.path()).into_iter().flatten() {
                found.push((service, backend));
            }
        }
        found
    }

    /// A ServiceMonitor comes with the Service that it has selected.
    fn monitors<'b>(&self, pod: &Pod, selecting: &[&'b Service]) -> Vec<(Option<&'b Service>, &'a Monitor)> {
        let mut found = Vec::new();
        for monitor in monitors_of(&pod.metadata, &self.pod_monitors) {
            found.push((None, monitor));
        }
        for &service in selecting {
            for monitor in monitors_of(&service.metadata, &self.service_monitors) {
                found.push((Some(service), monitor));
            }
        }
        found
    }
}

fn monitors_of<'a>(object: &Meta, index: &BySelector<'a, Monitor>) -> Vec<&'a Monitor> {
    let mut monitors = index.candidates(&object.namespace, &object.labels);
    monitors.extend(index.candidates(ALL_NAMESPACES, &object.labels));
    monitors.retain(|monitor| monitor.selects(object));
    monitors
}
