//! Builds a JSON patch that only adds, on the raw object, so that fields we do not know survive.

use serde::Serialize;
use serde_json::{Value, json};

/// Kept as text, which is how it is sent.
#[derive(Debug, Default, PartialEq)]
pub struct Patch(Vec<u8>);

impl Patch {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn json(&self) -> &[u8] {
        &self.0
    }

    pub fn operations(&self) -> serde_json::Result<json_patch::Patch> {
        if self.is_empty() { Ok(json_patch::Patch::default()) } else { serde_json::from_slice(&self.0) }
    }
}

#[derive(Serialize)]
#[serde(tag = "op", rename = "add")]
struct Add<'a, T> {
    path: &'a str,
    value: T,
}

pub(crate) struct Additions<'a> {
    original: &'a Value,
    text: Vec<u8>,
    created: Vec<String>,
}

impl<'a> Additions<'a> {
    pub fn to(original: &'a Value) -> Self {
        Self { original, text: Vec::new(), created: Vec::new() }
    }

    /// No step of `pointer` may need an escape.
    pub fn get(&self, pointer: &str) -> Option<&'a Value> {
        let step = |value: &'a Value, step: &str| match value {
            Value::Array(items) => items.get(step.parse::<usize>().ok()?),
            _ => value.get(step),
        };
        pointer.split('/').skip(1).try_fold(self.original, step).filter(|value| !value.is_null())
    }

    pub fn set(&mut self, parent: &str, key: &str, value: impl Into<Value>) {
        let value = value.into();
        if self.get(parent).and_then(|parent| parent.get(key)) != Some(&value) {
            self.ensure(parent, json!({}));
            self.add(&moorline_model::text::json::pointer(parent, key), value);
        }
    }

    pub fn push(&mut self, list: &str, value: impl Serialize) {
        self.ensure(list, json!([]));
        self.add(&format!("{list}/-"), value);
    }

    /// Shifts the list's items, so pointers into it must be used first.
    pub fn insert(&mut self, list: &str, index: usize, value: impl Serialize) {
        self.ensure(list, json!([]));
        self.add(&format!("{list}/{index}"), value);
    }

    /// A patch that does not apply rejects the pod, so missing parents are made first.
    fn ensure(&mut self, pointer: &str, empty: Value) {
        if self.get(pointer).is_some() || self.created.iter().any(|created| created == pointer) {
            return;
        }
        if let Some((parent, _)) = pointer.rsplit_once('/') {
            self.ensure(parent, json!({}));
        }
        self.created.push(pointer.into());
        self.add(pointer, empty);
    }

    fn add(&mut self, path: &str, value: impl Serialize) {
        if self.text.is_empty() {
            self.text.reserve(8 << 10);
        }
        self.text.push(if self.text.is_empty() { b'[' } else { b',' });
        // Writing to memory cannot fail. If it did, the API server would refuse the broken patch, and the pod.
        let _ = serde_json::to_writer(&mut self.text, &Add { path, value });
    }

    pub fn finish(mut self) -> Patch {
        self.text.extend((!self.text.is_empty()).then_some(b']'));
        Patch(self.text)
    }
}
