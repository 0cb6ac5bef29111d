//! The annotation that puts a pod's intentions into audit mode. Unlike the others, it also reaches running pods.

use super::Reader;
use crate::{
    config::Config,
    contract::keys,
    kubernetes::{Meta, Pod},
};

fn is_audit(text: &str) -> Result<bool, String> {
    match text.trim() {
        "audit" => Ok(true),
        "enforce" => Ok(false),
        _ => Err(r#""enforce" or "audit""#.into()),
    }
}

impl Reader<'_> {
    pub(super) fn asks_for_audit(&mut self) -> bool {
        self.inherited(keys::INTENTIONS, is_audit).unwrap_or(false)
    }
}

/// A value that is not valid counts as `enforce`.
pub fn asks_for_audit(pod: &Pod, namespace: Option<&Meta>) -> bool {
    Reader { pod, namespace, findings: Vec::new() }.asks_for_audit()
}

pub fn is_audited(pod: &Pod, namespace: Option<&Meta>, config: &Config) -> bool {
    config.connect_inject.allow_audit && asks_for_audit(pod, namespace)
}
