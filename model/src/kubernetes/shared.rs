//! The parts of an object that its replicas have in common, held once.

use std::{
    collections::HashSet,
    hash::Hash,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use serde::Deserialize;

use super::{Condition, Container, Labels, Pod, ReadinessGate};

/// A value that is cheap to clone, and is copied when one of its holders changes it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(transparent)]
pub struct Shared<T>(Arc<T>);

impl<T> From<T> for Shared<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Clone> DerefMut for Shared<T> {
    fn deref_mut(&mut self) -> &mut T {
        Arc::make_mut(&mut self.0)
    }
}

impl<'a, T> IntoIterator for &'a Shared<T>
where
    &'a T: IntoIterator,
{
    type Item = <&'a T as IntoIterator>::Item;
    type IntoIter = <&'a T as IntoIterator>::IntoIter;

    fn into_iter(self) -> Self::IntoIter {
        (&*self.0).into_iter()
    }
}

/// One copy of each value that is in use.
#[derive(Default)]
struct Pool<T> {
    values: HashSet<Shared<T>>,
    /// How many were in use at the last sweep.
    swept_at: usize,
}

impl<T: Clone + Eq + Hash> Pool<T> {
    fn share(&mut self, value: &mut Shared<T>) {
        if let Some(known) = self.values.get(value) {
            value.clone_from(known);
            return;
        }
        // Sweeping only when the pool has doubled keeps the cost for each value constant.
        if self.values.len() > 2 * self.swept_at {
            self.values.retain(|one| Arc::strong_count(&one.0) > 1);
            self.swept_at = self.values.len();
        }
        self.values.insert(value.clone());
    }
}

/// The parts that the pods in a cache share.
#[derive(Default)]
pub struct PodParts {
    labels_and_annotations: Pool<Labels>,
    containers: Pool<Vec<Container>>,
    gates: Pool<Vec<ReadinessGate>>,
    conditions: Pool<Vec<Condition>>,
}

impl PodParts {
    /// Slims `pod`, and has it use the parts of earlier pods that equal its own.
    pub fn keep(&mut self, mut pod: Pod) -> Arc<Pod> {
        pod.slim();
        self.labels_and_annotations.share(&mut pod.metadata.labels);
        self.labels_and_annotations.share(&mut pod.metadata.annotations);
        self.containers.share(&mut pod.spec.containers);
        self.containers.share(&mut pod.spec.init_containers);
        self.gates.share(&mut pod.spec.readiness_gates);
        self.conditions.share(&mut pod.status.conditions);
        Arc::new(pod)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labelled(app: usize) -> Pod {
        let mut pod = Pod::default();
        pod.metadata.labels.insert("app".into(), app.to_string());
        pod
    }

    #[test]
    fn replicas_hold_one_copy_until_one_of_them_changes() {
        let mut parts = PodParts::default();
        let [first, second, other] = [1, 1, 2].map(|app| parts.keep(labelled(app)));
        assert!(Arc::ptr_eq(&first.metadata.labels.0, &second.metadata.labels.0));
        Arc::unwrap_or_clone(second).metadata.labels.clear();
        assert_eq!([&*first, &*other], [&labelled(1), &labelled(2)]);
    }

    #[test]
    fn the_parts_of_pods_that_have_gone_are_dropped() {
        let mut parts = PodParts::default();
        for app in 0..1000 {
            parts.keep(labelled(app));
        }
        assert!(parts.labels_and_annotations.values.len() < 10);
    }
}
