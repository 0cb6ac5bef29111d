//! Adds the plugin to a network's configuration, and takes it out again. The file is another program's, so all its other
//! bytes stay as they are.

use std::ops::Range;

use moorline_model::contract::cni_plugin::{NAME, VERSIONS};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

/// The text of a `.conflist`.
pub(crate) struct List<'a> {
    text: &'a str,
    versions: Vec<String>,
    plugins: Vec<Plugin>,
}

struct Plugin {
    /// Where it stands in the text.
    span: Range<usize>,
    config: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Written<'a> {
    #[serde(default)]
    cni_version: String,
    #[serde(default)]
    cni_versions: Vec<String>,
    #[serde(borrow)]
    plugins: Vec<&'a RawValue>,
}

impl<'a> List<'a> {
    pub fn parse(text: &'a str) -> anyhow::Result<Self> {
        let written: Written<'a> = serde_json::from_str(text)?;
        let mut plugins = Vec::new();
        for raw in written.plugins {
            let start = raw.get().as_ptr().addr() - text.as_ptr().addr();
            plugins.push(Plugin { span: start..start + raw.get().len(), config: serde_json::from_str(raw.get())? });
        }
        // Of several versions a runtime takes the newest that it knows, so the oldest two never count.
        let mut versions = written.cni_versions;
        versions.retain(|version| version != "0.1.0" && version != "0.2.0");
        versions.push(written.cni_version);
        Ok(Self { text, versions, plugins })
    }

    /// The name of the binary that makes the pod's interface.
    pub fn first_type(&self) -> Option<&str> {
        self.plugins.first()?.config["type"].as_str()
    }

    /// A version at which a runtime might call the plugin, and which the plugin would refuse.
    pub fn unknown_version(&self) -> Option<&String> {
        self.versions.iter().find(|version| !VERSIONS.contains(&version.as_str()))
    }

    /// The text with `ours` among the plugins. It may stand anywhere after the first: consul-k8s's installer wants its own
    /// plugin last, and the two must not move each other for ever.
    pub fn with_ours(&self, ours: &Value) -> String {
        let mut text = self.text.to_owned();
        if let Some(position) = self.own_position() {
            if self.plugins[position].config != *ours {
                text.replace_range(self.plugins[position].span.clone(), &ours.to_string());
            }
        } else if let Some(last) = self.plugins.last() {
            text.insert_str(last.span.end, &format!(",\n    {ours}"));
        }
        text
    }

    pub fn without_ours(&self) -> String {
        let mut text = self.text.to_owned();
        if let Some(position) = self.own_position() {
            text.replace_range(self.plugins[position - 1].span.end..self.plugins[position].span.end, "");
        }
        text
    }

    /// The first plugin makes the pod's interface, so it is never ours.
    fn own_position(&self) -> Option<usize> {
        (1..self.plugins.len()).find(|&position| self.plugins[position].config["type"] == NAME)
    }
}
