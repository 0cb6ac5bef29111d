//! The Services of an inventory, grouped by their selectors. A thousand Services that all select a thousand workloads
//! are then a thousand matches, and not a million.

use std::collections::{BTreeMap, HashMap};

use moorline_cluster::ServiceIndex;
use moorline_model::{
    checks::assess,
    kubernetes::{Meta, Service},
};

#[derive(Default)]
pub struct SelectorGroups {
    /// The first Service of each group.
    firsts: ServiceIndex,
    /// The names of each group's decisive Services, by the path of its first Service.
    names: HashMap<String, Vec<String>>,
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
            this.firsts.insert(group[0].clone());
            this.names.insert(group[0].metadata.path(), group.iter().map(|service| service.name().into()).collect());
        }
        this
    }

    /// The names of the decisive Services that select `pod`.
    pub fn selecting(&self, pod: &Meta) -> Vec<&String> {
        let firsts = self.firsts.selecting(pod);
        firsts.iter().filter_map(|first| self.names.get(&first.metadata.path())).flatten().collect()
    }
}
