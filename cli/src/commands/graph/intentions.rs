//! `-o intentions`: reads the rules that each called service has today, and prints them with the callers that were seen.

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use moorline_consul::config_entries::{ConfigEntries, Stored};
use moorline_model::{
    checks::{
        discovery::listed,
        traffic::{
            Node,
            intentions::{self, Existing, Proposal, YOUNG_SECONDS},
        },
    },
    config::Config,
    consul::servers::Feature,
    kubernetes::Pod,
    resources::{EntryKey, Kind, Resource, entry::Entry, old_intentions, sync},
    routing::intentions::Policy,
};

use super::survey::Survey;
use crate::{
    live::{Cluster, parse, tunnel},
    output,
};

/// This many destinations are read from Consul at once.
const CONCURRENCY: usize = 8;

/// Any failed read ends the command, because a resource that lacks an existing deny would lift it.
pub async fn yaml(cluster: &Cluster, survey: &Survey<'_>, config: &Config) -> anyhow::Result<String> {
    let resources = existing_resources(cluster).await.context("cannot read the existing ServiceIntentions")?;
    let consul = tunnel::reach_consul(cluster, Some(config)).await?;
    let has_intention_entries = consul.servers().await?.have(Feature::IntentionEntries);
    let entries =
        ConfigEntries { consul, datacenter: config.custom_resources.primary_datacenter.clone(), has_intention_entries };

    let destinations = intentions::destinations(&survey.reports);
    let reads = stream::iter(destinations.keys()).map(|name| in_consul(&entries, name));
    let stored: Vec<_> = reads.buffered(CONCURRENCY).try_collect().await?;

    let mut proposal = Proposal::beside(&resources);
    for ((name, destination), (entry, policy)) in destinations.iter().zip(&stored) {
        let key = EntryKey::new(Kind::ServiceIntentions, name);
        let mut claiming = resources.iter().filter(|resource| {
            resource.entry_name.eq_ignore_ascii_case(key.name()) && resource.trespass(config).is_none()
        });
        let resource = sync::holder(claiming.clone(), None).or(claiming.next());
        proposal.add(name, destination, &Existing { resource, entry: entry.as_ref(), policy });
    }

    for warning in gaps(survey).iter().chain(&proposal.warnings) {
        output::note(&format!("warning: {warning}"));
    }
    let mut text = format!("# {}\n", survey.span());
    for resource in &proposal.resources {
        text += &format!("---\n{}", serde_saphyr::to_string(resource)?);
    }
    Ok(text)
}

/// A service's resource may stand in any namespace.
async fn existing_resources(cluster: &Cluster) -> anyhow::Result<Vec<Resource>> {
    let mut resources = Vec::new();
    for object in cluster.list(Kind::ServiceIntentions.api(), None, "").await? {
        resources.push(Resource::read(Kind::ServiceIntentions, parse(&object["metadata"])?, &object));
    }
    Ok(resources)
}

/// Each service is asked for by its name, as a list would silently lack those that the token may not read.
async fn in_consul(entries: &ConfigEntries, service: &str) -> anyhow::Result<(Option<Entry>, Policy)> {
    let cannot_read =
        || format!("cannot read the intentions toward {service}; under ACLs CONSUL_HTTP_TOKEN must be able to");
    let policy = entries.consul.policy_for_a_reader(service).await.with_context(cannot_read)?;
    let entry = match entries.read(&EntryKey::new(Kind::ServiceIntentions, service)).await.with_context(cannot_read)? {
        Some(Stored::Entry(entry)) => Some(entry),
        Some(Stored::OldIntentions(intentions)) => old_intentions::whole_entry(&intentions),
        None => None,
    };
    Ok((entry, policy))
}

/// The reasons for which a caller may be missing.
fn gaps(survey: &Survey<'_>) -> Vec<String> {
    let mut gaps = survey.gaps();
    let young: Vec<&Pod> = survey
        .reports
        .iter()
        .filter(|report| report.traffic.seconds < YOUNG_SECONDS)
        .map(|report| report.pod)
        .collect();
    if !young.is_empty() {
        gaps.push(format!(
            "These have run for less than a day, and may not have met all their callers: {}.",
            listed(&young)
        ));
    }
    let destinations = intentions::destinations(&survey.reports);
    for ((from, to), edge) in &survey.edges {
        if let (Node::Service(caller), Node::Service(callee)) = (from, to)
            && edge.total.calls() > edge.total.denied + edge.total.errors
            && !destinations.get(callee).is_some_and(|destination| destination.has_let_in(caller))
        {
            gaps.push(format!("{caller} says that it has called {callee}, but no pod of {callee} has confirmed it, so no allow is added."));
        }
    }
    gaps
}
