//! The objects that `check` and `graph` look at. Of two with one name the later counts, as with `kubectl apply`.

use std::{collections::HashMap, sync::Arc};

use moorline_cluster::ServiceIndex;
use moorline_model::{
    checks::{
        assess::{self, Assessment},
        graph::Member,
        layer_seven::Demand,
        network_policy::NetworkPolicy,
    },
    config::Config,
    kubernetes::{
        Meta, Service,
        workload::{self, Kind, Workload},
    },
};

use crate::{
    input::{Lines, Object, Source},
    output,
};

/// Kind, namespace and name.
pub type Key = (String, String, String);

pub fn key(kind: &str, namespace: &str, name: &str) -> Key {
    (kind.into(), namespace.into(), name.into())
}

/// Where an object is written.
#[derive(Clone)]
pub struct Origin<'a> {
    pub source: &'a Source,
    lines: Arc<Lines>,
    at: String,
}

impl Origin<'_> {
    pub fn line(&self, pointer: &str) -> usize {
        self.lines.of(&format!("{}{pointer}", self.at))
    }
}

#[derive(Default)]
pub struct Inventory<'a> {
    /// In the order of the input, each with its origin unless it is from the cluster.
    pub workloads: Vec<(Workload, Option<Origin<'a>>)>,
    positions: HashMap<Key, usize>,
    /// Rollouts, and the workloads whose templates they borrow.
    references: Vec<(usize, Key)>,
    pub services: ServiceIndex,
    /// The cluster's Services that the files change.
    pub replaced: ServiceIndex,
    pub namespaces: HashMap<String, Meta>,
    pub policies: HashMap<Key, NetworkPolicy>,
    pub demands: HashMap<Key, Demand>,
    pub origins: HashMap<Key, Origin<'a>>,
}

impl<'a> Inventory<'a> {
    pub fn add(&mut self, object: &Object<'a>, namespace: &str, is_from_file: bool) -> anyhow::Result<()> {
        let origin =
            is_from_file.then(|| Origin { source: object.source, lines: object.lines.clone(), at: object.at.clone() });
        if let Some(workload) = object.workload(namespace)? {
            self.add_workload(object, workload, origin);
            return Ok(());
        }
        let mut meta: Meta = object.read("/metadata")?;
        if meta.namespace.is_empty() && object.kind != "Namespace" {
            meta.namespace = namespace.into();
        }
        let key = key(&object.kind, &meta.namespace, &meta.name);
        match (workload::group(&object.api_version), object.kind.as_str()) {
            ("", "Namespace") => drop(self.namespaces.insert(meta.name.clone(), meta)),
            ("", "Service") => {
                let old =
                    self.services.insert(Service { metadata: meta, spec: object.read("/spec")?, ..Service::default() });
                old.map(|old| self.replaced.insert(old));
            }
            ("networking.k8s.io", "NetworkPolicy") => {
                self.policies.insert(key.clone(), NetworkPolicy { metadata: meta, spec: object.read("/spec")? });
            }
            ("consul.hashicorp.com", kind) => {
                self.demands.remove(&key);
                self.demands
                    .extend(Demand::of_resource(kind, &meta, &object.value).map(|demand| (key.clone(), demand)));
            }
            _ => return Ok(()),
        }
        self.origins.extend(origin.map(|origin| (key, origin)));
        Ok(())
    }

    fn add_workload(&mut self, object: &Object<'a>, workload: Workload, origin: Option<Origin<'a>>) {
        let (namespace, next) = (workload.metadata.namespace.clone(), self.workloads.len());
        let position = match workload.metadata.name.as_str() {
            "" => next,
            name => *self.positions.entry(key(&object.kind, &namespace, name)).or_insert(next),
        };
        let reference = &object.value["spec"]["workloadRef"];
        if let (Kind::Rollout, Some(kind), Some(name)) =
            (workload.kind, reference["kind"].as_str(), reference["name"].as_str())
        {
            self.references.push((position, key(kind, &namespace, name)));
        }
        match self.workloads.get_mut(position) {
            Some(old) => *old = (workload, origin),
            None => self.workloads.push((workload, origin)),
        }
    }

    /// Each workload's verdict, and its place in the graph.
    pub fn assess(&self, config: &Config) -> impl Iterator<Item = (Assessment, Vec<&Service>, Member<'_>)> {
        self.workloads.iter().map(move |(workload, _)| self.assess_one(workload, config))
    }

    pub fn assess_one<'b>(&self, workload: &'b Workload, config: &Config) -> (Assessment, Vec<&Service>, Member<'b>) {
        let namespace = self.namespaces.get(&workload.metadata.namespace);
        let assessment = assess::workload(workload, namespace, |pod| self.services.selecting(pod), config);
        let mut selecting: Vec<&Service> =
            workload.pods().flat_map(|pod| self.services.selecting(&pod.metadata)).collect();
        selecting.sort_by_key(|service| service.name());
        selecting.dedup_by_key(|service| service.name());
        let member = Member::new(workload, &assessment.identity, &selecting, config);
        (assessment, selecting, member)
    }

    pub fn resolve_references(&mut self) {
        for (rollout, target) in std::mem::take(&mut self.references) {
            match self.positions.get(&target) {
                Some(&lender) => self.workloads[rollout].0.template = self.workloads[lender].0.template.clone(),
                None => output::note(&format!(
                    "note: a Rollout takes its pods from {} {}/{}, which is not in the input",
                    target.0, target.1, target.2
                )),
            }
        }
    }
}
