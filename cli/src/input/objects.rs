//! Documents into Kubernetes objects, refusing what the API server would.

use std::sync::Arc;

use moorline_model::{
    kubernetes::{
        Labels, Meta,
        workload::{self, Kind, Malformed, Workload},
    },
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

pub fn objects<'a>(source: &'a Source, document: &Document) -> anyhow::Result<Vec<Object<'a>>> {
    let mut found = Vec::new();
    collect(source, document, &document.value, String::new(), None, &mut found)?;
    Ok(found)
}

fn collect<'a>(
    source: &'a Source,
    document: &Document,
    value: &Value,
    at: String,
    implied: Option<(&str, &str)>,
    found: &mut Vec<Object<'a>>,
) -> anyhow::Result<()> {
    let text = |key: &str| value.get(key).and_then(Value::as_str).filter(|text| !text.is_empty());
    let Some((api_version, kind)) = text("apiVersion").zip(text("kind")).or(implied.filter(|_| value.is_object()))
    else {
        let line = document.lines.of(&at);
        if source.was_found
            && at.is_empty()
            && !value.is_null()
            && text("kind").is_none()
            && value.get("metadata").is_none()
        {
            output::note(&format!("note: skipping {}:{line}, which is no Kubernetes object", source.name));
        } else if !value.is_null() {
            return Err(source.error(line, "this is no Kubernetes object: it needs apiVersion and kind"));
        }
        return Ok(());
    };
    if let Some(item_kind) = kind.strip_suffix("List").filter(|_| value.get("items").is_some()) {
        let Some(items) = value["items"].as_array().map(Vec::as_slice).or(value["items"].is_null().then_some(&[]))
        else {
            return Err(source.error(document.lines.of(&format!("{at}/items")), "items must be a list"));
        };
        let implied = (!item_kind.is_empty()).then_some((api_version, item_kind));
        let mut each = items.iter().enumerate();
        return each.try_for_each(|(index, item)| {
            collect(source, document, item, format!("{at}/items/{index}"), implied, found)
        });
    }
    let mut value = value.clone();
    store_as_kubectl_does(&mut value);
    drop_nulls(&mut value);
    let object =
        Object { source, lines: document.lines.clone(), at, api_version: api_version.into(), kind: kind.into(), value };
    object.check_metadata("/metadata")?;
    if (api_version, kind) == ("v1", "Service") {
        object.check_labels("/spec/selector")?;
    }
    found.push(object);
    Ok(())
}

/// A label or an annotation without a value is stored as an empty one, and kubectl sends 80.0 as 80.
fn store_as_kubectl_does(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(store_as_kubectl_does),
        Value::Object(members) => {
            for (key, member) in members {
                if let ("labels" | "annotations", Some(marks)) = (key.as_str(), member.as_object_mut()) {
                    marks.values_mut().filter(|mark| mark.is_null()).for_each(|mark| *mark = "".into());
                }
                store_as_kubectl_does(member);
            }
        }
        Value::Number(number) if number.is_f64() => *value = super::scalar::resolve(&number.to_string()),
        _ => {}
    }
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
        let is_word = |text: &str, longest: usize| {
            let is_inner = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
            text.len() <= longest && text.chars().all(is_inner) && text.trim_matches(['-', '_', '.']) == text
        };
        for (key, text) in self.read::<Labels>(at)? {
            let (prefix, name) = key.split_once('/').unwrap_or(("", &key));
            if name.is_empty() || !is_word(prefix, 253) || !is_word(name, 63) || !is_word(&text, 63) {
                let (key_text, value) = (quoted(&key), quoted(&text));
                let cause = format!(
                    "{key_text}: {value} is no label: expected up to 63 of A-Z, a-z, 0-9, '-', '_' and '.', with a \
                     letter or digit at each end"
                );
                return Err(self.refuse(Malformed { pointer: pointer(at, &key), cause }));
            }
        }
        Ok(())
    }

    pub fn workload(&self, namespace: &str) -> anyhow::Result<Option<Workload>> {
        let missing =
            |pointer: &str, cause: &str| self.refuse(Malformed { pointer: pointer.into(), cause: cause.into() });
        let Some(kind) = Kind::of(&self.api_version, &self.kind) else {
            // Groups that Kubernetes has dropped, or a mistyped one; a custom resource's group has a dot.
            let known = Kind::ALL
                .into_iter()
                .find(|kind| kind.name() == self.kind && !workload::group(&self.api_version).contains('.'));
            return known
                .map_or(Ok(None), |kind| Err(missing("/apiVersion", &format!("expected {}", kind.api().api_version))));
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
