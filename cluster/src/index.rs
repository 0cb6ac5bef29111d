//! Finds the Services that select a pod in time that grows with the pod's labels, not with the cluster.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use moorline_model::kubernetes::{Meta, Service};

#[derive(Clone, Debug, Default)]
pub struct ServiceIndex {
    namespaces: HashMap<String, NamespaceIndex>,
}

#[derive(Clone, Debug, Default)]
struct NamespaceIndex {
    /// A Service is large, and the nodes of a tree are half empty, so the tree holds only pointers.
    services: BTreeMap<String, Arc<Service>>,
    /// The Services' names by a label's key, and then by its value. Each Service is filed under one pair of its selector
    /// only, which is the least crowded one.
    filed: HashMap<String, HashMap<String, BTreeSet<String>>>,
}

impl NamespaceIndex {
    fn filed_under(&self, key: &str, value: &str) -> Option<&BTreeSet<String>> {
        self.filed.get(key)?.get(value)
    }

    fn remove(&mut self, name: &str) -> Option<Service> {
        let service = self.services.remove(name)?;
        for (key, value) in &service.spec.selector {
            let Some(values) = self.filed.get_mut(key) else { continue };
            if let Some(names) = values.get_mut(value) {
                names.remove(name);
                if names.is_empty() {
                    values.remove(value);
                }
            }
            if values.is_empty() {
                self.filed.remove(key);
            }
        }
        Some(Arc::unwrap_or_clone(service))
    }
}

impl ServiceIndex {
    /// Gives the Service that this one replaces.
    pub fn insert(&mut self, service: Service) -> Option<Service> {
        self.insert_shared(Arc::new(service))
    }

    fn insert_shared(&mut self, service: Arc<Service>) -> Option<Service> {
        let in_namespace = self.namespaces.entry(service.metadata.namespace.clone()).or_default();
        let old = in_namespace.remove(service.name());
        let crowd = |(key, value): &(&String, &String)| in_namespace.filed_under(key, value).map_or(0, BTreeSet::len);
        if let Some((key, value)) = service.selector().and_then(|pairs| pairs.iter().min_by_key(crowd)) {
            let values = in_namespace.filed.entry(key.clone()).or_default();
            values.entry(value.clone()).or_default().insert(service.name().into());
        }
        in_namespace.services.insert(service.name().into(), service);
        old
    }

    pub fn remove(&mut self, service: &Meta) -> Option<Service> {
        let in_namespace = self.namespaces.get_mut(&service.namespace)?;
        let removed = in_namespace.remove(&service.name);
        if in_namespace.services.is_empty() {
            self.namespaces.remove(&service.namespace);
        }
        removed
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&Service> {
        self.namespaces.get(namespace)?.services.get(name).map(Arc::as_ref)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Service> {
        self.shared().map(Arc::as_ref)
    }

    fn shared(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.namespaces.values().flat_map(|in_namespace| in_namespace.services.values())
    }

    /// An index of the Services that are wanted, which are not copied for it.
    pub fn subset(&self, is_wanted: impl Fn(&Service) -> bool) -> Self {
        let mut subset = Self::default();
        for service in self.shared() {
            if is_wanted(service) {
                subset.insert_shared(service.clone());
            }
        }
        subset
    }

    /// The Services that select `pod`, sorted by name.
    pub fn selecting(&self, pod: &Meta) -> Vec<&Service> {
        let Some(in_namespace) = self.namespaces.get(&pod.namespace) else { return Vec::new() };
        let names = pod.labels.iter().filter_map(|(key, value)| in_namespace.filed_under(key, value)).flatten();
        let candidates = names.filter_map(|name| in_namespace.services.get(name)).map(Arc::as_ref);
        let mut found: Vec<&Service> = candidates.filter(|service| service.selects(pod)).collect();
        found.sort_by_key(|service| service.name());
        found
    }
}

impl FromIterator<Service> for ServiceIndex {
    fn from_iter<I: IntoIterator<Item = Service>>(services: I) -> Self {
        let mut index = Self::default();
        for service in services {
            index.insert(service);
        }
        index
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_index_agrees_with_a_scan(
            steps in collection::vec(("[ab]", "[a-f]", collection::btree_map("[a-c]", "[xy]", 0..3), any::<bool>()), 0..40),
            labels in collection::btree_map("[a-c]", "[xy]", 0..4),
        ) {
            let mut index = ServiceIndex::default();
            let mut all = BTreeMap::new();
            for (namespace, name, selector, stays) in steps {
                let mut service = Service::default();
                service.metadata.namespace = namespace;
                service.metadata.name = name;
                service.spec.selector = selector;
                let key = service.metadata.path();
                if stays {
                    prop_assert_eq!(index.insert(service.clone()), all.insert(key, service));
                } else {
                    prop_assert_eq!(index.remove(&service.metadata), all.remove(&key));
                }
            }
            let pod = Meta { namespace: "a".into(), labels: labels.into(), ..Meta::default() };
            prop_assert_eq!(index.selecting(&pod), all.values().filter(|service| service.selects(&pod)).collect::<Vec<_>>());
        }
    }
}
