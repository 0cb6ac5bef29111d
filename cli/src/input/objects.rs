//! Turns documents into Kubernetes objects, and refuses what the API server would.

use std::sync::Arc;

use moorline_model::{
    kubernetes::{
        Labels, Meta,
        workload::{self, Kind, Malformed, Workload},
    },
    resources,
    text::{
        json::{drop_nulls, pointer},
        quoting::quoted,
    },
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Document, Lines, Source};
use crate::output;

pub(super) const UNRENDERED: &str =
    "an unrendered template ({{ … }}); render it first: helm template CHART | moorline check -";

/// One object of a document, as the API server would store it.
pub struct Object<'a> {
    pub source: &'a Source,
    pub lines: Arc<Lines>,
    /// The JSON pointer to it within its document, which may be a List.
    pub at: String,
    pub api_version: String,
    pub kind: String,
    pub value: Value,
}

pub fn objects<'a>(source: &'a Source, document: Document) -> anyhow::Result<Vec<Object<'a>>> {
    let mut collector = Collector { source, lines: &document.lines, found: Vec::new() };
    collector.collect(document.value, String::new(), None)?;
    Ok(collector.found)
}

#[derive(Clone)]
struct TypeMeta {
    api_version: String,
    kind: String,
}

fn text_field<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object[key].as_str().filter(|text| !text.is_empty())
}

/// Walks one document, and the Lists in it.
struct Collector<'a, 'b> {
    source: &'a Source,
    lines: &'b Arc<Lines>,
    found: Vec<Object<'a>>,
}

impl Collector<'_, '_> {
    /// `implied` is the type of the items of a list such as a PodList, which need not state it themselves.
    fn collect(&mut self, mut value: Value, at: String, implied: Option<&TypeMeta>) -> anyhow::Result<()> {
        if value.is_null() {
            return Ok(());
        }
        let TypeMeta { api_version, kind } =
            match (text_field(&value, "apiVersion"), text_field(&value, "kind"), implied) {
                (Some(api_version), Some(kind), _) => TypeMeta { api_version: api_version.into(), kind: kind.into() },
                (_, _, Some(implied)) if value.is_object() => implied.clone(),
                _ => return self.skip_or_refuse(&value, &at),
            };
        if let Some(item_kind) = kind.strip_suffix("List")
            && let Some(items) = value.get_mut("items")
        {
            let implied =
                if item_kind.is_empty() { None } else { Some(TypeMeta { api_version, kind: item_kind.into() }) };
            return self.collect_items(items.take(), &format!("{at}/items"), implied.as_ref());
        }

        store_as_kubectl_does(&mut value);
        drop_nulls(&mut value);
        let object = Object { source: self.source, lines: self.lines.clone(), at, api_version, kind, value };
        object.check_metadata("/metadata")?;
        if object.api_version == "v1" && object.kind == "Service" {
            object.check_labels("/spec/selector")?;
        }
        self.found.push(object);
        Ok(())
    }

    fn collect_items(&mut self, items: Value, at: &str, implied: Option<&TypeMeta>) -> anyhow::Result<()> {
        let items = match items {
            Value::Array(items) => items,
            Value::Null => return Ok(()),
            _ => return Err(self.source.error(self.lines.of(at), "items must be a list")),
        };
        for (index, item) in items.into_iter().enumerate() {
            self.collect(item, format!("{at}/{index}"), implied)?;
        }
        Ok(())
    }

    /// A directory may hold other YAML too, such as a values file. Anything that looks like a manifest must be one.
    fn skip_or_refuse(&self, value: &Value, at: &str) -> anyhow::Result<()> {
        let line = self.lines.of(at);
        let looks_like_a_manifest =
            !at.is_empty() || text_field(value, "kind").is_some() || value.get("metadata").is_some();
        if looks_like_a_manifest || !self.source.was_found {
            return Err(self.source.error(line, "this is no Kubernetes object: it needs apiVersion and kind"));
        }
        output::note(&format!("note: skipping {}:{line}, which is no Kubernetes object", self.source.name));
        Ok(())
    }
}

/// A label or an annotation without a value is stored as an empty one, and kubectl sends 80.0 as 80.
fn store_as_kubectl_does(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(store_as_kubectl_does),
        Value::Object(members) => {
            for (key, member) in members {
                if (key == "labels" || key == "annotations")
                    && let Some(pairs) = member.as_object_mut()
                {
                    for text in pairs.values_mut().filter(|text| text.is_null()) {
                        *text = "".into();
                    }
                }
                store_as_kubectl_does(member);
            }
        }
        Value::Number(number) if number.is_f64() => *value = super::scalar::resolve(&number.to_string()),
        _ => {}
    }
}

/// Kubernetes allows a key's prefix 253 bytes, and its name and the value 63 each.
fn is_label(key: &str, value: &str) -> bool {
    let is_word = |text: &str, longest: usize| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        text.len() <= longest && text.chars().all(is_allowed) && text.trim_matches(['-', '_', '.']) == text
    };
    let (prefix, name) = key.split_once('/').unwrap_or(("", key));
    !name.is_empty() && is_word(prefix, 253) && is_word(name, 63) && is_word(value, 63)
}

impl Object<'_> {
    fn refuse(&self, Malformed { pointer, cause }: Malformed) -> anyhow::Error {
        let field = pointer.trim_start_matches('/').replace('/', ".").replace("~1", "/");
        let hint = match self.value.pointer(&pointer) {
            Some(Value::Bool(_) | Value::Number(_)) if cause.contains("expected a string") => {
                "; put the value in quotes"
            }
            Some(Value::String(text)) if text.contains("{{") => "; this is an unrendered template, so render it first",
            _ => "",
        };
        let line = self.lines.of(&format!("{}{pointer}", self.at));
        self.source.error(line, &format!("the API server would refuse this {}: {field}: {cause}{hint}", self.kind))
    }

    pub fn read<T: DeserializeOwned + Default>(&self, pointer: &str) -> anyhow::Result<T> {
        workload::read(&self.value, pointer).map_err(|malformed| self.refuse(malformed))
    }

    fn check_metadata(&self, at: &str) -> anyhow::Result<()> {
        let meta: Meta = self.read(at)?;
        for (field, text) in [("name", &meta.name), ("namespace", &meta.namespace)] {
            if text.contains("{{") {
                return Err(self.source.error(self.lines.of(&format!("{}{at}/{field}", self.at)), UNRENDERED));
            }
        }
        self.check_labels(&format!("{at}/labels"))
    }

    /// A label that cannot exist would otherwise just fail to match, and change a verdict in silence.
    fn check_labels(&self, at: &str) -> anyhow::Result<()> {
        for (key, text) in self.read::<Labels>(at)? {
            if !is_label(&key, &text) {
                let key_text = quoted(&key);
                let value = quoted(&text);
                let cause = format!(
                    "{key_text}: {value} is no label: expected up to 63 of A-Z, a-z, 0-9, '-', '_' and '.', with a \
                     letter or digit at each end"
                );
                return Err(self.refuse(Malformed { pointer: pointer(at, &key), cause }));
            }
        }
        Ok(())
    }

    /// For an object in consul-k8s's group. Gives `None` for a kind that is no config entry's.
    pub fn resource_kind(&self) -> anyhow::Result<Option<resources::Kind>> {
        let meant = resources::Kind::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(&self.kind));
        let Some(kind) = meant else { return Ok(None) };
        for (field, expected) in [("kind", kind.name()), ("apiVersion", resources::API_VERSION)] {
            if self.value.get(field).is_some_and(|written| written != expected) {
                let cause = format!("expected {expected}");
                return Err(self.refuse(Malformed { pointer: pointer("", field), cause }));
            }
        }
        Ok(Some(kind))
    }

    /// Gives `None` for an object that is no workload. `namespace` is for one that names none.
    pub fn workload(&self, namespace: &str) -> anyhow::Result<Option<Workload>> {
        let missing =
            |pointer: &str, cause: &str| self.refuse(Malformed { pointer: pointer.into(), cause: cause.into() });
        let Some(kind) = Kind::of(&self.api_version, &self.kind) else {
            // A custom resource's group has a dot. Any other is one that Kubernetes has dropped, or a mistyped one.
            let is_custom_resource = workload::group(&self.api_version).contains('.');
            if !is_custom_resource && let Some(meant) = Kind::ALL.into_iter().find(|kind| kind.name() == self.kind) {
                return Err(missing("/apiVersion", &format!("expected {}", meant.api().api_version)));
            }
            return Ok(None);
        };
        let workload = Workload::read(kind, &self.value, namespace).map_err(|malformed| self.refuse(malformed))?;
        self.check_metadata(&format!("{}/metadata", kind.template()))?;
        if workload.name().is_empty() {
            return Err(missing("/metadata/name", "a name is required"));
        }
        if workload.template.spec.containers.is_empty() && self.value.pointer("/spec/workloadRef").is_none() {
            return Err(missing(&format!("{}/spec/containers", kind.template()), "at least one container is required"));
        }
        Ok(Some(workload))
    }
}
