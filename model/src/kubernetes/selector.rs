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
pub(super) struct Requirement {
    pub key: String,
    pub operator: String,
    pub values: Vec<String>,
}

impl Requirement {
    /// `value` is that of the object's label with this requirement's key.
    fn is_met_by(&self, value: Option<&str>) -> bool {
        let is_listed = self.values.iter().any(|listed| Some(listed.as_str()) == value);
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            _ => value.is_none(),
        }
    }
}

impl Selector {
    /// Every namespace but those named.
    pub(crate) fn namespaces_except(names: &[&str]) -> Self {
        let values = names.iter().map(|name| (*name).into()).collect();
        let requirement = Requirement { key: NAMESPACE_NAME.into(), operator: "NotIn".into(), values };
        Self { match_labels: Labels::new(), match_expressions: vec![requirement] }
    }

    /// Whether it is certain to leave a namespace out. Where the namespace is not `known`, only its name can tell.
    pub(crate) fn rules_out_namespace(&self, name: &str, known: Option<&Meta>) -> bool {
        if known.is_none() && self.keys().any(|key| key != NAMESPACE_NAME) {
            return false;
        }
        !self.admits(|key| if key == NAMESPACE_NAME { Some(name) } else { known?.label(key) })
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &String> {
        self.match_labels.keys().chain(self.match_expressions.iter().map(|requirement| &requirement.key))
    }

    pub(crate) fn matches(&self, labels: &Labels) -> bool {
        self.admits(|key| labels.get(key).map(String::as_str))
    }

    fn admits<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        let has_the_labels = self.match_labels.iter().all(|(key, value)| label(key) == Some(value));
        has_the_labels
            && self.match_expressions.iter().all(|requirement| requirement.is_met_by(label(&requirement.key)))
    }
}
