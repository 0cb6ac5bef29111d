//! A namespace's bounds on its containers' resources.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::Meta;
use crate::text::quantity::Quantity;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct LimitRange {
    pub metadata: Meta,
    spec: LimitRangeSpec,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct LimitRangeSpec {
    limits: Vec<LimitRangeItem>,
}

/// The amounts stay as they are written until they are used, so that an odd one cannot make the whole watch fail.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct LimitRangeItem {
    #[serde(rename = "type")]
    kind: String,
    min: BTreeMap<String, Value>,
    max: BTreeMap<String, Value>,
    max_limit_request_ratio: BTreeMap<String, Value>,
}

/// What each container must keep to, for one resource.
pub struct Bounds {
    pub min: Option<Quantity>,
    pub max: Option<Quantity>,
    pub max_ratio: Option<Quantity>,
}

impl LimitRange {
    pub fn container_bounds(&self, resource: &str) -> impl Iterator<Item = Bounds> {
        let amount = move |amounts: &BTreeMap<String, Value>| Quantity::deserialize(amounts.get(resource)?).ok();
        let for_containers = self.spec.limits.iter().filter(|item| item.kind == "Container");
        for_containers.map(move |item| Bounds {
            min: amount(&item.min),
            max: amount(&item.max),
            max_ratio: amount(&item.max_limit_request_ratio),
        })
    }
}
