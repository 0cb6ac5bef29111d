//! Reads the chart's values.

use std::path::PathBuf;

use anyhow::anyhow;
use moorline_model::config::Config;
use serde_json::{Value, json};

use crate::input::Source;

/// Later files win, as in Helm.
pub fn load(files: &[PathBuf]) -> anyhow::Result<Config> {
    let (mut values, mut config) = (json!({}), Config::default());
    for file in files {
        let source = Source::read(file)?;
        for document in source.documents() {
            match document?.value {
                Value::Null => {}
                more => json_patch::merge(&mut values, &more),
            }
        }
        // consul-k8s's chart takes this one as a string of YAML.
        if let Some(selector) = values.pointer_mut("/connectInject/namespaceSelector")
            && let Some(text) = selector.as_str()
        {
            let inner = Source::decode(format!("namespaceSelector in {}", source.name), text.as_bytes())?;
            *selector = inner.documents().next().transpose()?.map_or_else(|| json!({}), |document| document.value);
        }
        config = Config::from_values(values.clone()).map_err(|cause| anyhow!("{}: {cause}", source.name))?;
    }
    Ok(config)
}
