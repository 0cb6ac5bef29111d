//! Adds the plugin to a network's configuration, and takes it out again. The file is another program's, so all its other
//! bytes stay as they are.

use std::ops::Range;

use anyhow::{Context, ensure};
use moorline_model::contract::cni_plugin::{NAME, VERSIONS};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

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
        let mut versions = written.cni_versions;
        versions.push(written.cni_version);
        Ok(Self { text, versions, plugins })
    }

    /// The names of the other plugins' binaries.
    pub fn other_types(&self) -> impl Iterator<Item = &str> {
        self.plugins.iter().filter_map(|plugin| plugin.config["type"].as_str()).filter(|name| *name != NAME)
    }

    pub fn first_plugin(&self) -> Option<&Value> {
        self.plugins.first().map(|plugin| &plugin.config)
    }

    /// The text with `ours` among the plugins. It may stand anywhere after the first: consul-k8s's installer wants its own
    /// plugin last, and the two must not move each other for ever.
    pub fn with_ours(&self, ours: &Value) -> anyhow::Result<String> {
        if let Some(version) = self.versions.iter().find(|version| !VERSIONS.contains(&version.as_str())) {
            anyhow::bail!("its cniVersion is {version:?}, and the plugin knows only {}", VERSIONS.join(", "));
        }
        let mut text = self.text.to_owned();
        match self.own_position() {
            Some(position) if self.plugins[position].config == *ours => {}
            Some(position) => text.replace_range(self.plugins[position].span.clone(), &ours.to_string()),
            None => {
                let last = self.plugins.last().context("it has no plugins")?;
                text.insert_str(last.span.end, &format!(",\n    {ours}"));
            }
        }
        Ok(text)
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

/// The list that does the same as `text`, which is the configuration of a single plugin.
pub(crate) fn list_of_one(text: &str) -> anyhow::Result<Value> {
    let single: Value = serde_json::from_str(text)?;
    ensure!(single["type"].is_string(), "it names no plugin");
    Ok(json!({"cniVersion": single["cniVersion"], "name": single["name"], "plugins": [single]}))
}
