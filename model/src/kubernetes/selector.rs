//! Kubernetes' label selectors.

use serde::Deserialize;

use super::{Labels, Meta};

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
        let label = |key: &str| if key == NAMESPACE_NAME { Some(name) } else { known?.label(key) };
        (known.is_some() || self.keys().all(|key| key == NAMESPACE_NAME)) && !self.admits(label)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &String> {
        self.match_labels.keys().chain(self.match_expressions.iter().map(|requirement| &requirement.key))
    }

    pub(crate) fn matches(&self, labels: &Labels) -> bool {
        self.admits(|key| labels.get(key).map(String::as_str))
    }

    fn admits<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        let holds = |Requirement { key, operator, values }: &Requirement| {
            let is_listed = || label(key).is_some_and(|value| values.iter().any(|listed| listed == value));
            match operator.as_str() {
                "In" => is_listed(),
                "NotIn" => !is_listed(),
                "Exists" => label(key).is_some(),
                _ => label(key).is_none(),
            }
        };
        self.match_labels.iter().all(|(key, value)| label(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }
}
