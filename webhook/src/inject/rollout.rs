//! Keeps a rollout in step with Consul. A readiness gate holds it until Consul lists the new pod, and a shutdown delay
//! keeps the old pod serving until its callers have seen it turn critical.

use moorline_model::{
    annotations::settings::{Rollout, Settings},
    contract::keys,
    injection::{non_mesh::NonMeshFeatures, shutdown_delay::ShutdownDelay},
    kubernetes::Pod,
};
use serde_json::json;

use crate::patch::PatchBuilder;

pub(super) fn keep_in_step(
    patch: &mut PatchBuilder<'_>,
    pod: &Pod,
    mesh: Option<&Settings>,
    non_mesh: &NonMeshFeatures,
) {
    if let Some(catalog_only) = &non_mesh.catalog_only {
        add_shutdown_delay(patch, pod, catalog_only.rollout, true);
    } else if let Some(settings) = mesh {
        add_shutdown_delay(patch, pod, settings.rollout, !settings.ports.is_empty());
    }

    if let Some(settings) = mesh {
        add_gate(patch, pod, settings.rollout, keys::REGISTERED);
    }
    if let Some(catalog_only) = &non_mesh.catalog_only {
        add_gate(patch, pod, catalog_only.rollout, keys::katalog::GATE);
    }
}

fn add_gate(patch: &mut PatchBuilder<'_>, pod: &Pod, rollout: Rollout, gate: &str) {
    if rollout.readiness_gate && !pod.has_gate(gate) {
        patch.push("/spec/readinessGates", json!({"conditionType": gate}));
    }
}

fn add_shutdown_delay(patch: &mut PatchBuilder<'_>, pod: &Pod, rollout: Rollout, is_called: bool) {
    let Some(ShutdownDelay { seconds, containers }) = ShutdownDelay::of(pod, rollout, is_called) else { return };
    for index in containers {
        patch.set(&format!("/spec/containers/{index}/lifecycle"), "preStop", json!({"sleep": {"seconds": seconds}}));
    }
}
