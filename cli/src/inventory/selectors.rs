//! The Services of an inventory, grouped by their selectors. A thousand Services that all select a thousand workloads
//! are then a thousand matches, and not a million.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Mutex, MutexGuard, PoisonError},
};

use moorline_cluster::ServiceIndex;
use moorline_model::{
    checks::assess,
    identity::MAX_ALIKE_SERVICES,
    kubernetes::{Labels, Meta, Service},
};

#[derive(Default)]
pub struct SelectorGroups {
    /// The first Service of each group.
    firsts: ServiceIndex,
    /// The names of each group's decisive Services, by the path of its first Service.
    names: HashMap<String, Vec<String>>,
    /// For each key in a selector, the values that selectors ask for.
    asked_for: HashMap<String, HashSet<String>>,
    /// The result of [`Self::selecting`] for each pod that more than [`MAX_ALIKE_SERVICES`] Services select. Another pod
    /// with the same selected labels gets that result, without being matched again.
    remembered: Mutex<HashMap<SelectedLabels, Vec<String>>>,
}

/// Those labels of a pod that any selector asks for.
#[derive(PartialEq, Eq, Hash)]
struct SelectedLabels {
    namespace: String,
    labels: Labels,
}

impl SelectorGroups {
    pub fn of(services: &ServiceIndex) -> Self {
        let mut groups: BTreeMap<_, Vec<&Service>> = BTreeMap::new();
        for service in services.iter() {
            if let Some(selector) = service.selector() {
                groups.entry((&service.metadata.namespace, selector)).or_default().push(service);
            }
        }
        let mut this = Self::default();
        for group in groups.into_values().map(assess::decisive_services) {
            for (key, value) in &group[0].spec.selector {
                this.asked_for.entry(key.clone()).or_default().insert(value.clone());
            }
            this.firsts.insert(group[0].clone());
            this.names.insert(group[0].metadata.path(), group.iter().map(|service| service.name().into()).collect());
        }
        this
    }

    /// The names of the decisive Services that select `pod`. `services` is the index that the groups were made of.
    pub fn selecting(&self, pod: &Meta, services: &ServiceIndex) -> Vec<String> {
        if let Some(names) = self.recall(pod) {
            return names;
        }

        let firsts = self.firsts.selecting(pod);
        let names: Vec<String> =
            firsts.iter().filter_map(|first| self.names.get(&first.metadata.path())).flatten().cloned().collect();
        if names.len() <= MAX_ALIKE_SERVICES {
            return names;
        }
        let all = names.iter().filter_map(|name| services.get(&pod.namespace, name)).collect();
        let decisive: Vec<String> =
            assess::decisive_services(all).iter().map(|service| service.name().into()).collect();
        self.remembered().insert(self.selected_labels(pod), decisive.clone());
        decisive
    }

    fn recall(&self, pod: &Meta) -> Option<Vec<String>> {
        let remembered = self.remembered();
        if remembered.is_empty() { None } else { remembered.get(&self.selected_labels(pod)).cloned() }
    }

    fn remembered(&self) -> MutexGuard<'_, HashMap<SelectedLabels, Vec<String>>> {
        self.remembered.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn selected_labels(&self, pod: &Meta) -> SelectedLabels {
        let mut labels = Labels::new();
        for (key, value) in pod.labels.iter() {
            if self.asked_for.get(key).is_some_and(|values| values.contains(value)) {
                labels.insert(key.clone(), value.clone());
            }
        }
        SelectedLabels { namespace: pod.namespace.clone(), labels }
    }
}
