//! The Services of an inventory, grouped by their selectors. A thousand Services that all select a thousand workloads
//! are then a thousand matches, and not a million.

use std::collections::{BTreeMap, HashMap};

use moorline_cluster::ServiceIndex;
use moorline_model::{
    identity::most_decisive_first,
    kubernetes::{Meta, Service},
};

#[derive(Default)]
pub struct SelectorGroups {
    /// The first Service of each group.
    firsts: ServiceIndex,
    /// The names in each group, by the path of its first Service.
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
        for mut group in groups.into_values() {
            most_decisive_first(&mut group);
            this.firsts.insert(group[0].clone());
            this.names.insert(group[0].metadata.path(), group.iter().map(|service| service.name().into()).collect());
        }
        this
    }

    /// The names of the Services that select `pod`, with a list for each selector.
    pub fn selecting(&self, pod: &Meta) -> Vec<&[String]> {
        let firsts = self.firsts.selecting(pod);
        firsts.iter().filter_map(|first| self.names.get(&first.metadata.path())).map(Vec::as_slice).collect()
    }
}
