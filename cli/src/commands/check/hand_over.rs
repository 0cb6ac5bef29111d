//! The part of `check --live` that says how far a move from consul-k8s has come.

use moorline_model::{
    checks::preflight::{
        Component,
        hand_over::{self, Facts, Progress},
    },
    config::Config,
    finding::Finding,
    kubernetes::{
        Namespace, Pod,
        selector::Selector,
        workload::{Api, Kind},
    },
    resources::{self, Resource},
};
use serde_json::Value;

use crate::{
    live::{Cluster, NAMESPACES, parse},
    output,
};

/// What the rest of the check has read already.
pub struct Seen<'a> {
    pub injector: Option<&'a Component>,
    pub selectors: &'a [Selector],
    pub deployments: &'a [Value],
}

/// This looks at the whole cluster, whichever namespace is checked. A failed read gives no advice at all, as the next step
/// could then be the wrong one.
pub async fn next_step(cluster: &Cluster, seen: Seen<'_>, config: &Config) -> anyhow::Result<Option<Finding>> {
    let mut definitions = cluster.list(Api::DEFINITIONS, None, hand_over::THEIR_DEFINITIONS).await?;
    if definitions.is_empty() && seen.injector.is_none() {
        return Ok(None);
    }
    let mut all_resources = Vec::new();
    for kind in resources::Kind::ALL {
        for object in cluster.list(kind.api(), None, "").await? {
            all_resources.push(Resource::read(kind, parse(&object["metadata"])?, &object));
        }
        let name = kind.definition_name();
        if !definitions.iter().any(|listed| listed["metadata"]["name"] == name) {
            definitions.extend(cluster.get(Api::DEFINITIONS, None, &name).await?);
        }
    }
    let mut kinds_in_use = Vec::new();
    for api in hand_over::ONLY_THEIRS {
        if !cluster.list(api, None, "").await?.is_empty() {
            kinds_in_use.push(api.kind);
        }
    }
    let pods = cluster.list(Kind::Pod.api(), None, hand_over::INJECTED_PODS).await?;
    let injected_pods: Vec<Pod> = pods.iter().map(parse).collect::<anyhow::Result<_>>()?;
    let namespaces = cluster.list(NAMESPACES, None, "").await?;
    let namespaces: Vec<Namespace> = namespaces.iter().map(parse).collect::<anyhow::Result<_>>()?;

    let facts = Facts {
        injector: seen.injector,
        selectors: seen.selectors,
        namespaces: &namespaces,
        deployments: seen.deployments,
        kinds_in_use,
        definitions: &definitions,
        injected_pods: &injected_pods,
        resources: &all_resources,
    };
    Ok(match hand_over::progress(&facts, config) {
        Progress::Alone => None,
        Progress::Stays(needs) => {
            output::note(&format!("note: the move is complete: consul-k8s injects nothing, and stays for {needs}"));
            None
        }
        Progress::Next(finding) => Some(finding),
    })
}
