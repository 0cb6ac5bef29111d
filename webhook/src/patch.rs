//! Builds a JSON patch that only adds, on the raw object, so that fields we do not know survive.

use json_patch::{AddOperation, Patch, PatchOperation, jsonptr::PointerBuf};
use serde_json::{Value, json};

pub(crate) struct Additions<'a> {
    original: &'a Value,
    operations: Vec<PatchOperation>,
    created: Vec<String>,
}

impl<'a> Additions<'a> {
    pub fn to(original: &'a Value) -> Self {
        Self { original, operations: Vec::new(), created: Vec::new() }
    }

    pub fn get(&self, pointer: &str) -> Option<&'a Value> {
        self.original.pointer(pointer).filter(|value| !value.is_null())
    }

    pub fn set(&mut self, parent: &str, key: &str, value: impl Into<Value>) {
        let (path, value) = (moorline_model::finding::pointer(parent, key), value.into());
        if self.get(&path) != Some(&value) {
            self.ensure(parent, json!({}));
            self.add(path, value);
        }
    }

    pub fn push(&mut self, list: &str, value: Value) {
        self.ensure(list, json!([]));
        self.add(format!("{list}/-"), value);
    }

    /// Shifts the list's items, so pointers into it must be used first.
    pub fn insert(&mut self, list: &str, index: usize, value: Value) {
        self.ensure(list, json!([]));
        self.add(format!("{list}/{index}"), value);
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
        self.add(pointer.into(), empty);
    }

    fn add(&mut self, path: String, value: Value) {
        let operation = PointerBuf::parse(path).map(|path| PatchOperation::Add(AddOperation { path, value }));
        self.operations.extend(operation);
    }

    pub fn finish(self) -> Patch {
        Patch(self.operations)
    }
}
