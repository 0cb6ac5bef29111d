//! What a pod can ask for without the mesh: plain registration, and a wait for its dependencies.

use super::decision;
use crate::{
    annotations::{
        catalog_only::CatalogOnly,
        dependencies::Dependencies,
        settings::{Reader, Rollout},
    },
    config::Config,
    contract::keys,
    finding::Finding,
    kubernetes::{Meta, Pod},
};

#[derive(Debug, Default)]
pub struct NonMeshFeatures {
    pub catalog_only: Option<(CatalogOnly, Rollout)>,
    pub dependencies: Option<Dependencies>,
    /// Annotations that cannot work.
    pub problems: Vec<Finding>,
}

impl NonMeshFeatures {
    pub fn are_asked_for(pod: &Pod, config: &Config) -> bool {
        let meta = &pod.metadata;
        let has = |key| meta.annotations.contains_key(key);
        (has(keys::DEPENDS_ON) || config.plain_pods.enabled && has(keys::katalog::NAMES))
            && decision::unserved_namespace(&meta.namespace, config).is_none()
    }

    pub fn read(pod: &Pod, namespace: Option<&Meta>, config: &Config) -> Self {
        let selector = &config.connect_inject.namespace_selector;
        if !Self::are_asked_for(pod, config) || selector.rules_out_namespace(&pod.metadata.namespace, namespace) {
            return Self::default();
        }
        let mut reader = Reader { pod, namespace, problems: Vec::new() };
        let catalog_only = config
            .plain_pods
            .enabled
            .then(|| reader.catalog_only())
            .flatten()
            .map(|catalog_only| (catalog_only, reader.rollout(config)));
        Self { catalog_only, dependencies: reader.dependencies(), problems: reader.problems }
    }

    /// The mesh reads some of the same annotations, so `found` may have their problems already.
    pub fn add_problems_to(&self, found: &mut Vec<Finding>) {
        let new: Vec<Finding> = self.problems.iter().filter(|new| !found.contains(new)).cloned().collect();
        found.extend(new);
    }
}
