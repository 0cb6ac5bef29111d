//! What a pod can ask for without the mesh: an entry in the catalog, and a wait for its dependencies.

use super::decision;
use crate::{
    annotations::{catalog_only::CatalogOnly, dependencies::Dependencies, settings::Reader},
    config::Config,
    contract::keys,
    finding::Finding,
    kubernetes::{Meta, Pod},
};

#[derive(Debug, Default)]
pub struct NonMeshFeatures {
    pub catalog_only: Option<CatalogOnly>,
    pub dependencies: Option<Dependencies>,
    /// Annotations that cannot work.
    pub findings: Vec<Finding>,
}

impl NonMeshFeatures {
    pub fn are_asked_for(pod: &Pod, config: &Config) -> bool {
        let meta = &pod.metadata;
        let has_dependencies = meta.annotations.contains_key(keys::DEPENDS_ON);
        let is_catalog_only = config.plain_pods.enabled && meta.annotations.contains_key(keys::katalog::NAMES);
        (has_dependencies || is_catalog_only) && decision::unserved_namespace(&meta.namespace, config).is_none()
    }

    pub fn read(pod: &Pod, namespace: Option<&Meta>, config: &Config) -> Self {
        let selector = &config.connect_inject.namespace_selector;
        if !Self::are_asked_for(pod, config) || selector.rules_out_namespace(&pod.metadata.namespace, namespace) {
            return Self::default();
        }
        let mut reader = Reader { pod, namespace, findings: Vec::new() };
        let catalog_only = if config.plain_pods.enabled { reader.catalog_only(config) } else { None };
        let dependencies = reader.dependencies();
        if dependencies.is_some() && pod.is_for_windows() {
            reader.findings.push(decision::needs_linux(keys::DEPENDS_ON));
        }
        Self { catalog_only, dependencies, findings: reader.findings }
    }

    /// The mesh reads some of the same annotations, so `found` may have their findings already.
    pub fn add_findings_to(&self, found: &mut Vec<Finding>) {
        let new: Vec<Finding> = self.findings.iter().filter(|new| !found.contains(new)).cloned().collect();
        found.extend(new);
    }
}
