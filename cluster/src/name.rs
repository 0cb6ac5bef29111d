//! The key under which caches keep an object.

use moorline_model::kubernetes::Meta;

/// The namespace and the name of a Service or a pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub namespace: String,
    pub name: String,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn of(object: &Meta) -> Self {
        Self::new(&object.namespace, &object.name)
    }
}
