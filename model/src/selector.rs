//! Kubernetes' label selectors.

use serde::Deserialize;

use crate::k8s::{Labels, Meta};

/// The API server puts this label on every namespace.
const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    pub match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct Requirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl Selector {
    /// Every namespace but those named.
    pub(crate) fn namespaces_except(names: &[&str]) -> Self {
        let values = names.iter().map(|name| (*name).into()).collect();
        let requirement = Requirement { key: NAMESPACE_NAME.into(), operator: "NotIn".into(), values };
        Self { match_labels: Labels::new(), match_expressions: vec![requirement] }
    }

    /// Whether it is certain to leave a namespace out. Without `known`, only its name can tell.
    pub(crate) fn rules_out_namespace(&self, name: &str, known: Option<&Meta>) -> bool {
        let mut keys =
            self.match_labels.keys().chain(self.match_expressions.iter().map(|requirement| &requirement.key));
        let mut labels = known.map(|namespace| namespace.labels.clone()).unwrap_or_default();
        labels.insert(NAMESPACE_NAME.into(), name.into());
        (known.is_some() || keys.all(|key| key == NAMESPACE_NAME)) && !self.matches(&labels)
    }

    pub(crate) fn matches(&self, labels: &Labels) -> bool {
        let holds = |Requirement { key, operator, values }: &Requirement| match operator.as_str() {
            "In" => labels.get(key).is_some_and(|value| values.contains(value)),
            "NotIn" => labels.get(key).is_none_or(|value| !values.contains(value)),
            "Exists" => labels.contains_key(key),
            _ => !labels.contains_key(key),
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }
}
