//! The `RequestHeaders` and `ResponseHeaders` of a route or a split.

use std::collections::{BTreeMap, BTreeSet};

use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;
use serde_json::Value;

use crate::text::{json::or_default, quoting::quoted};

/// A change to one of these would make a message end elsewhere, or lead elsewhere, than the sidecar believes.
const FIXED_HEADERS: [&str; 5] = ["connection", "content-length", "host", "transfer-encoding", "upgrade"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HeaderRules {
    pub request: HeaderChanges,
    pub response: HeaderChanges,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct HeaderChanges {
    remove: Vec<HeaderName>,
    add: Vec<(HeaderName, HeaderValue)>,
    set: Vec<(HeaderName, HeaderValue)>,
}

/// The aliases are the names in consul-k8s's resources.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Written {
    #[serde(alias = "remove", deserialize_with = "or_default")]
    remove: Vec<String>,
    #[serde(alias = "add", deserialize_with = "or_default")]
    add: BTreeMap<String, String>,
    #[serde(alias = "set", deserialize_with = "or_default")]
    set: BTreeMap<String, String>,
}

impl HeaderRules {
    /// Whether the sidecar can make all the changes of one `RequestHeaders` or `ResponseHeaders`.
    pub fn can_make(written: &Value) -> bool {
        let mut unmet = BTreeSet::new();
        HeaderChanges::parse(written, &mut unmet);
        unmet.is_empty()
    }

    /// `holder` is a route's destination, or a split. What cannot be done is added to `unmet`.
    pub(super) fn parse(holder: &Value, unmet: &mut BTreeSet<String>) -> Self {
        Self {
            request: HeaderChanges::parse(&holder["RequestHeaders"], unmet),
            response: HeaderChanges::parse(&holder["ResponseHeaders"], unmet),
        }
    }
}

impl HeaderChanges {
    fn parse(written: &Value, unmet: &mut BTreeSet<String>) -> Self {
        let mut changes = Self::default();
        let Ok(written): Result<Written, _> = or_default(written) else {
            unmet.insert("header changes that cannot be read, which are left out".into());
            return changes;
        };
        let mut leave_out = |name: &str| {
            let name = quoted(name);
            unmet.insert(format!("a change to the header {name} that only Envoy can make, which is left out"));
        };

        for name in &written.remove {
            match changeable(name) {
                Some(name) => changes.remove.push(name),
                None => leave_out(name),
            }
        }
        for (name, value) in &written.add {
            match (changeable(name), literal(value)) {
                (Some(name), Some(value)) => changes.add.push((name, value)),
                _ => leave_out(name),
            }
        }
        for (name, value) in &written.set {
            match (changeable(name), literal(value)) {
                (Some(name), Some(value)) => changes.set.push((name, value)),
                (header, _) => {
                    // The receiver trusts a header that is always set, so the sender's own must not get through.
                    changes.remove.extend(header);
                    leave_out(name);
                }
            }
        }
        changes
    }

    pub fn apply(&self, headers: &mut HeaderMap) {
        for name in &self.remove {
            headers.remove(name);
        }
        for (name, value) in &self.add {
            headers.append(name, value.clone());
        }
        for (name, value) in &self.set {
            headers.insert(name, value.clone());
        }
    }
}

fn changeable(name: &str) -> Option<HeaderName> {
    let name: HeaderName = name.parse().ok()?;
    if FIXED_HEADERS.contains(&name.as_str()) { None } else { Some(name) }
}

/// Gives `None` for a value with one of Envoy's `%VARIABLES%`. Two percent signs stand for one.
fn literal(value: &str) -> Option<HeaderValue> {
    if value.replace("%%", "").contains('%') {
        return None;
    }
    HeaderValue::try_from(value.replace("%%", "%")).ok()
}
