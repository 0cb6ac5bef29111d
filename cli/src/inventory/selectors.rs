//! The Services of an inventory, grouped by their selectors. A thousand Services that all select a thousand workloads
//! are then a thousand matches, and not a million.

use std::{
    collections::{HashMap, HashSet},
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
};

use moorline_cluster::{Name, ServiceIndex};
use moorline_model::{
    checks::assess,
    identity::MAX_ALIKE_SERVICES,
    kubernetes::{Labels, Meta, Service},
};

#[derive(Default)]
pub struct SelectorGroups {
    /// The first Service of each group.
    firsts: ServiceIndex,
    /// The names of each group's other decisive Services, by its first Service. A group of one is left out.
    others: HashMap<Name, Vec<String>>,
    /// For each key in a selector, the values that selectors ask for. This is found only once a result is remembered.
    asked_for: OnceLock<HashMap<String, HashSet<String>>>,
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
        let mut groups: HashMap<_, Vec<&Service>> = HashMap::new();
        for service in services.iter() {
            if let Some(selector) = service.selector() {
                groups.entry((&service.metadata.namespace, selector)).or_default().push(service);
            }
        }
        let mut this = Self::default();
        let mut not_first = HashSet::new();
        for group in groups.into_values().filter(|group| group.len() > 1) {
            not_first.extend(group.iter().map(|service| Name::of(&service.metadata)));
            let decisive = assess::decisive_services(group);
            let first = Name::of(&decisive[0].metadata);
            not_first.remove(&first);
            this.others.insert(first, decisive[1..].iter().map(|service| service.name().into()).collect());
        }
        this.firsts = services.subset(|service| !not_first.contains(&Name::of(&service.metadata)));
        this
    }

    /// The names of the decisive Services that select `pod`. `services` is the index that the groups were made of.
    pub fn selecting(&self, pod: &Meta, services: &ServiceIndex) -> Vec<String> {
        if let Some(names) = self.recall(pod) {
            return names;
        }

        let mut names = Vec::new();
        for first in self.firsts.selecting(pod) {
            names.push(first.name().to_owned());
            if let Some(others) = self.others.get(&Name::of(&first.metadata)) {
                names.extend_from_slice(others);
            }
        }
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
        let asked_for = self.asked_for.get_or_init(|| values_asked_for(&self.firsts));
        let mut labels = Labels::new();
        for (key, value) in pod.labels.iter() {
            if asked_for.get(key).is_some_and(|values| values.contains(value)) {
                labels.insert(key.clone(), value.clone());
            }
        }
        SelectedLabels { namespace: pod.namespace.clone(), labels }
    }
}

fn values_asked_for(services: &ServiceIndex) -> HashMap<String, HashSet<String>> {
    let mut by_key: HashMap<String, HashSet<String>> = HashMap::new();
    for selector in services.iter().filter_map(Service::selector) {
        for (key, value) in selector {
            by_key.entry(key.clone()).or_default().insert(value.clone());
        }
    }
    by_key
}
