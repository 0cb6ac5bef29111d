//! Carries out the planner's effects.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::api::{Patch, PatchParams};
use moorline_consul::Error;
use moorline_model::{
    annotations::consul_cni,
    consul::catalog::{ClusterId, NewerFields, meta},
    kubernetes::{Condition, Pod},
};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::{
    api_server::{events, log_failure, try_write},
    planner::{Effect, Input, NodeContents, Subject, Write, WriteOutcome},
};

/// This many calls may be under way toward each of Consul and the API server. With the watches, that is well within
/// the 200 connections that Consul allows one client.
const CONCURRENCY: usize = 32;

pub(crate) struct Executor {
    kubernetes: kube::Client,
    consul: moorline_consul::Client,
    cluster: ClusterId,
    kubernetes_room: Semaphore,
    consul_room: Semaphore,
    /// With this, an outage is one line in the log, and not one for each entry.
    consul_is_away: AtomicBool,
    /// With this, a token that may not write is one line in the log. More would bury the line that names the value to set.
    writes_are_forbidden: AtomicBool,
}

impl Executor {
    pub fn new(kubernetes: kube::Client, consul: moorline_consul::Client, cluster: ClusterId) -> Self {
        Self {
            kubernetes,
            consul,
            cluster,
            kubernetes_room: Semaphore::new(CONCURRENCY),
            consul_room: Semaphore::new(CONCURRENCY),
            consul_is_away: AtomicBool::new(false),
            writes_are_forbidden: AtomicBool::new(false),
        }
    }

    pub async fn run(&self, effect: Effect) -> Option<Input> {
        let is_for_consul = matches!(effect, Effect::ReadNode { .. } | Effect::Write { .. });
        let room = if is_for_consul { &self.consul_room } else { &self.kubernetes_room };
        let _permit = room.acquire().await;
        // The planner backs off for each node alone, and there can be thousands.
        if is_for_consul && self.consul_is_away.load(Relaxed) {
            self.consul.await_retry_budget().await;
        }
        // The work goes on the heap only now, so that thousands of waiting effects stay small.
        Box::pin(self.carry_out(effect)).await
    }

    async fn carry_out(&self, effect: Effect) -> Option<Input> {
        Some(match effect {
            Effect::ListServices { namespace } => {
                let listed = moorline_cluster::list(&self.kubernetes, Some(&namespace)).await;
                Input::ServicesListed { services: log_failure("list Services", listed), namespace }
            }
            Effect::SetConditions { pod, version, conditions } => {
                let written = self.set_conditions(&pod, version, &conditions).await;
                Input::ConditionsSet { uid: pod.uid, stored: is_stored("set a pod's conditions", written) }
            }
            Effect::OpenGate { pod, gate } => {
                let written = self.set_conditions(&pod, None, &[gate]).await;
                Input::GateOpened { uid: pod.uid, stored: is_stored("set a pod's conditions", written) }
            }
            Effect::MarkForCniPlugin { pod } => {
                let written = self.mark_for_cni_plugin(&pod).await;
                Input::MarkedForCniPlugin {
                    uid: pod.uid,
                    stored: is_stored("annotate a pod for the CNI plugin", written),
                }
            }
            Effect::Report { subject, finding } => {
                events::report(&self.kubernetes, "v1", &subject, &finding).await;
                return None;
            }
            Effect::ReadNode { node } => {
                let read = self.read_node(&node).await;
                self.note_consul(read.as_ref().err());
                let contents = read.ok();
                Input::NodeRead { node, contents }
            }
            Effect::Write { node, write } => Input::Written { outcome: self.write(&node, &write).await, node, write },
        })
    }

    fn note_consul(&self, error: Option<&Error>) {
        match (self.consul_is_away.swap(error.is_some(), Relaxed), error) {
            (false, Some(error)) => tracing::warn!(%error, "cannot update Consul's catalog; retrying"),
            (true, None) => tracing::info!("updating Consul's catalog again"),
            _ => {}
        }
    }

    async fn read_node(&self, node: &str) -> Result<NodeContents, Error> {
        let fields = NewerFields::of(&*self.consul.servers().await?);
        let held = self.consul.read_node(node).await?;
        Ok(NodeContents::new(&held.services, &held.checks, &self.cluster, fields))
    }

    async fn write(&self, node: &str, write: &Write) -> WriteOutcome {
        match self.send(node, write).await {
            Ok(outcome) => {
                self.note_consul(None);
                self.writes_are_forbidden.store(false, Relaxed);
                outcome
            }
            // A token that Consul has lost says nothing about this write.
            Err(error @ Error::Status { .. }) if !error.is_transient() && !error.is_unknown_token() => {
                let entry = if let Write::Register(entry) = write { Some(&entry.instance.id) } else { None };
                // Without the right to write, every entry is rejected alike, and the planner retries each by itself.
                let is_forbidden = error.is_forbidden() && !error.needs_mesh_write();
                let is_known = is_forbidden && self.writes_are_forbidden.swap(true, Relaxed);
                if !is_known {
                    tracing::warn!(%error, node, entry, "Consul rejected a write");
                }
                if is_forbidden {
                    self.consul.await_retry_budget().await;
                }
                WriteOutcome::Rejected(error.to_string())
            }
            Err(error) => {
                self.note_consul(Some(&error));
                WriteOutcome::Unknown
            }
        }
    }

    async fn send(&self, node: &str, write: &Write) -> Result<WriteOutcome, Error> {
        match write {
            Write::Register(entry) => {
                let fields = self.consul.register(entry, &self.cluster).await?;
                let service = &entry.instance.service;
                let pod = entry.instance.meta(meta::POD_NAME);
                tracing::info!(service, pod, status = ?entry.check.status, "registered");
                Ok(WriteOutcome::Registered(fields))
            }
            Write::Deregister { id } => {
                self.consul.deregister_service(node, id).await?;
                tracing::info!(id, "deregistered");
                Ok(WriteOutcome::Removed)
            }
            Write::RemoveNode => {
                self.consul.deregister_node(node).await?;
                tracing::info!(node, "removed a node");
                Ok(WriteOutcome::Removed)
            }
        }
    }

    /// Gives `false` when the pod has changed or gone meanwhile, which is no fault.
    async fn set_conditions(
        &self,
        pod: &Subject,
        version: Option<String>,
        conditions: &[Condition],
    ) -> anyhow::Result<bool> {
        let now = Time(Timestamp::now());
        let mut as_json = Vec::new();
        for Condition { kind, status, reason, message } in conditions {
            as_json.push(json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": now}));
        }
        let mut patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": as_json}});
        if let Some(version) = version {
            patch["metadata"]["resourceVersion"] = json!(version);
        }
        self.patch_status(pod, patch).await
    }

    /// A pod's status takes its annotations too, so this needs no right to change the pod's spec.
    async fn mark_for_cni_plugin(&self, pod: &Subject) -> anyhow::Result<bool> {
        let annotations = BTreeMap::from(consul_cni::HANDS_OFF);
        self.patch_status(pod, json!({"metadata": {"uid": pod.uid, "annotations": annotations}})).await
    }

    async fn patch_status(&self, pod: &Subject, patch: Value) -> anyhow::Result<bool> {
        let pods = moorline_cluster::api::<Pod>(&self.kubernetes, Some(&pod.namespace));
        try_write(pods.patch_status(&pod.name, &PatchParams::default(), &Patch::Strategic(patch))).await
    }
}

/// A write that has failed is logged, and one that a change of the object has overtaken is not. Neither is stored.
fn is_stored(what: &str, written: anyhow::Result<bool>) -> bool {
    log_failure(what, written).unwrap_or(false)
}
