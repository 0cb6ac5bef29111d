//! Documents into Kubernetes objects, refusing what the API server would.

use std::sync::Arc;

use moorline_model::{
    config::drop_nulls,
    finding::pointer,
    k8s::Meta,
    workload::{self, Kind, Malformed, Workload},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Document, Lines, Source};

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
            crate::note(&format!("note: skipping {}:{line}, which is no Kubernetes object", source.name));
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
    blank_null_marks(&mut value);
    drop_nulls(&mut value);
    let object =
        Object { source, lines: document.lines.clone(), at, api_version: api_version.into(), kind: kind.into(), value };
    object.check_metadata("/metadata")?;
    found.push(object);
    Ok(())
}

/// The API server stores a label or an annotation without a value as an empty one.
fn blank_null_marks(value: &mut Value) {
    for (key, member) in value.as_object_mut().into_iter().flatten() {
        if matches!(key.as_str(), "labels" | "annotations") {
            let marks = member.as_object_mut().into_iter().flat_map(|marks| marks.values_mut());
            marks.filter(|mark| mark.is_null()).for_each(|mark| *mark = "".into());
        } else {
            blank_null_marks(member);
        }
    }
}

impl Object<'_> {
    fn refuse(&self, Malformed { pointer, cause }: Malformed) -> anyhow::Error {
        let field = pointer.trim_start_matches('/').replace('/', ".").replace("~1", "/");
        let hint = match self.value.pointer(&pointer) {
            Some(Value::Bool(_) | Value::Number(_)) if cause.contains("expected a string") => {
                "; put the value in quotes"
            }
            Some(Value::String(text)) if text.contains("{{") => "; render the template first",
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
        let labels = meta.labels.iter().map(|(key, text)| (pointer("/labels", key), text));
        let mut names =
            [("/name".into(), &meta.name), ("/namespace".into(), &meta.namespace)].into_iter().chain(labels);
        match names.find(|(_, text)| text.contains("{{")) {
            Some((field, _)) => Err(self.source.error(self.lines.of(&format!("{}{at}{field}", self.at)), UNRENDERED)),
            None => Ok(()),
        }
    }

    pub fn workload(&self, namespace: &str) -> anyhow::Result<Option<Workload>> {
        let missing =
            |pointer: &str, cause: &str| self.refuse(Malformed { pointer: pointer.into(), cause: cause.into() });
        let Some(kind) = Kind::of(&self.api_version, &self.kind) else {
            // Groups that Kubernetes has dropped, or a mistyped one; a custom resource's group has a dot.
            let known = Kind::ALL
                .into_iter()
                .find(|kind| kind.name() == self.kind && !workload::group(&self.api_version).contains('.'));
            return known.map_or(Ok(None), |kind| Err(missing("/apiVersion", &format!("expected {}", kind.api().0))));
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
