//! Keeps a rollout in step with Consul. A readiness gate holds it until Consul lists the new pod, and a shutdown delay
//! keeps the old pod serving until its callers have seen it turn critical.

use moorline_model::{
    annotations::settings::{Rollout, Settings},
    contract::keys,
    injection::non_mesh::NonMeshFeatures,
    kubernetes::Pod,
};
use serde_json::{Value, json};

use crate::patch::PatchBuilder;

/// This is Kubernetes' default for `terminationGracePeriodSeconds`.
const DEFAULT_GRACE_SECONDS: u64 = 30;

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

/// Gives each serving container a `preStop` hook, as nothing else in Kubernetes delays its SIGTERM.
fn add_shutdown_delay(patch: &mut PatchBuilder<'_>, pod: &Pod, rollout: Rollout, is_called: bool) {
    let grace = patch.original("/spec/terminationGracePeriodSeconds").and_then(Value::as_u64);
    // The delay comes out of the grace period, and the app keeps at least half of that.
    let seconds = u64::from(rollout.shutdown_delay_seconds).min(grace.unwrap_or(DEFAULT_GRACE_SECONDS) / 2);
    if seconds == 0 {
        return;
    }

    let containers = &pod.spec.containers;
    // Where no container declares a port, there is no telling which of them serves.
    let any_may_serve = is_called && containers.iter().all(|container| container.ports.is_empty());
    for (index, container) in containers.iter().enumerate() {
        let lifecycle = format!("/spec/containers/{index}/lifecycle");
        let may_serve = any_may_serve || !container.ports.is_empty();
        let has_own_hook = patch.original(&format!("{lifecycle}/preStop")).is_some();
        if may_serve && !has_own_hook {
            patch.set(&lifecycle, "preStop", json!({"sleep": {"seconds": seconds}}));
        }
    }
}
