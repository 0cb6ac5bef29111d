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
    let (mut values, mut config) = (json!({}), Config::default());
    for file in files {
        let source = Source::read(file)?;
        for document in source.documents() {
            match document?.value {
                Value::Null => {}
                more => merge(&mut values, more, &source.name),
            }
        }
        // consul-k8s's chart takes this one as a string of YAML.
        if let Some(selector) = values.pointer_mut(SELECTOR)
            && let Some(text) = selector.as_str()
        {
            let inner = Source::decode(format!("namespaceSelector in {}", source.name), text.as_bytes())?;
            *selector = inner.documents().next().transpose()?.map_or_else(|| json!({}), |document| document.value);
        }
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

fn merge(values: &mut Value, mut more: Value, file: &str) {
    // Helm then removes the chart's own selector, which leaves every namespace in.
    if let Some(selector) = more.pointer_mut(SELECTOR).filter(|selector| selector.is_null()) {
        *selector = "".into();
    }
    for key in schema::unknown_keys(&more) {
        output::note(&format!("note: {file}: the chart has no value {key}, so Helm refuses this file"));
    }
    json_patch::merge(values, &more);
}
