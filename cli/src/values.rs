//! Reads the chart's values.

mod schema;

use std::path::PathBuf;

use anyhow::anyhow;
use moorline_model::config::Config;
use serde_json::{Value, json};

use crate::{input::Source, output};

const SELECTOR: &str = "/connectInject/namespaceSelector";
/// The chart names this Service after the release, which values do not tell.
const THROWAWAY_ADDRESS: &str = "http://moorline-consul.moorline.svc:8500";

/// Later files win, as in Helm.
pub fn load(files: &[PathBuf]) -> anyhow::Result<Config> {
    let mut values = json!({});
    let mut config = Config::default();
    for file in files {
        let source = Source::read(file)?;
        for document in source.documents() {
            match document?.value {
                Value::Null => {}
                more => merge(&mut values, more, &source.name),
            }
        }
        parse_selector(&mut values, &source.name)?;
        // The values are read after each file, so that an error names the file that has caused it.
        config = Config::from_values(values.clone()).map_err(|cause| anyhow!("{}: {cause}", source.name))?;
    }
    if values["consul"]["throwaway"]["enabled"] == true && config.consul.address == Config::default().consul.address {
        output::note(&format!(
            "note: taking Consul to be {THROWAWAY_ADDRESS}; for another release, set consul.address"
        ));
        config.consul.address = THROWAWAY_ADDRESS.into();
    }
    Ok(config)
}

/// consul-k8s's chart takes the namespace selector as a string of YAML, and so does ours.
fn parse_selector(values: &mut Value, file: &str) -> anyhow::Result<()> {
    let Some(selector) = values.pointer_mut(SELECTOR) else { return Ok(()) };
    let Some(text) = selector.as_str() else { return Ok(()) };
    let source = Source::decode(format!("namespaceSelector in {file}"), text.as_bytes())?;
    *selector = match source.documents().next() {
        Some(document) => document?.value,
        None => json!({}),
    };
    Ok(())
}

fn merge(values: &mut Value, mut more: Value, file: &str) {
    // For a null, Helm removes the chart's own selector, which leaves every namespace in.
    if let Some(selector) = more.pointer_mut(SELECTOR).filter(|selector| selector.is_null()) {
        *selector = "".into();
    }
    for key in schema::unknown_keys(&more) {
        output::note(&format!("note: {file}: the chart has no value {key}, so Helm refuses this file"));
    }
    json_patch::merge(values, &more);
}
