//! Builds a JSON patch that only adds. It works on the pod's raw JSON, so that fields which we do not know survive.

use std::collections::HashSet;

use json_patch::{AddOperation, Patch, PatchOperation, jsonptr::PointerBuf};
use moorline_model::text::json;
use serde::Serialize;
use serde_json::{Value, json};

const ANNOTATIONS: &str = "/metadata/annotations";
const LABELS: &str = "/metadata/labels";

/// Its methods take JSON pointers, such as `/spec/containers/0/env`.
pub(crate) struct PatchBuilder<'a> {
    original: &'a Value,
    operations: Vec<PatchOperation>,
    /// The objects and lists that the original lacks, and an earlier operation has added.
    created: HashSet<String>,
}

impl<'a> PatchBuilder<'a> {
    pub fn new(original: &'a Value) -> Self {
        Self { original, operations: Vec::new(), created: HashSet::new() }
    }

    /// What the pod had at `pointer` before the patch. As in Kubernetes, a null is nothing.
    pub fn original(&self, pointer: &str) -> Option<&'a Value> {
        self.original.pointer(pointer).filter(|value| !value.is_null())
    }

    pub fn annotate(&mut self, key: &str, value: impl Into<String>) {
        self.set(ANNOTATIONS, key, value.into());
    }

    pub fn label(&mut self, key: &str, value: &str) {
        self.set(LABELS, key, value);
    }

    /// Sets a member of the object at `parent`, unless it has that value already.
    pub fn set(&mut self, parent: &str, key: &str, value: impl Into<Value>) {
        let value = value.into();
        let present = self.original(parent).and_then(|parent| parent.get(key));
        if present != Some(&value) {
            self.create_if_missing(parent, json!({}));
            self.add(&json::pointer(parent, key), value);
        }
    }

    pub fn push(&mut self, list: &str, item: impl Serialize) {
        self.create_if_missing(list, json!([]));
        self.add(&format!("{list}/-"), json!(item));
    }

    /// This shifts the items after `index`, so every change to them must come first.
    pub fn insert(&mut self, list: &str, index: usize, item: impl Serialize) {
        self.create_if_missing(list, json!([]));
        self.add(&format!("{list}/{index}"), json!(item));
    }

    pub fn finish(self) -> Patch {
        Patch(self.operations)
    }

    /// An operation under a missing parent does not apply, and the API server would then reject the pod.
    fn create_if_missing(&mut self, pointer: &str, empty: Value) {
        if self.original(pointer).is_some() || self.created.contains(pointer) {
            return;
        }
        if let Some((parent, _)) = pointer.rsplit_once('/') {
            self.create_if_missing(parent, json!({}));
        }
        self.created.insert(pointer.into());
        self.add(pointer, empty);
    }

    fn add(&mut self, pointer: &str, value: Value) {
        let path = PointerBuf::parse(pointer).expect("pointers are made of our own constants and escaped keys");
        self.operations.push(PatchOperation::Add(AddOperation { path, value }));
    }
}
