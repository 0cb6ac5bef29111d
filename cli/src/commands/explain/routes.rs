//! Where a pod's connections go, read from Consul as its sidecar would.

use std::fmt::Write;

use moorline_consul::{
    Client, Error,
    catalog::{self, Health, QueryAnswer},
    connect::{self, CompiledChain},
};
use moorline_model::{
    address_index::{self, Listing, Page, Part},
    checks::layer_seven,
    consul::{
        catalog::Status,
        upstream::{DestinationType, Upstream},
    },
    contract::redirect::Redirect,
    finding::Finding,
    identity::Identity,
    kubernetes::{Pod, Service},
    routing::chain::{Branch, Target},
};

use super::{chain::State, parse};
use crate::{
    live::{self, Cluster},
    output,
};

const MAX_ROUTES: usize = 20;

fn joined<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn exclusions(redirect: &Redirect) -> String {
    let others = if redirect.mesh_destinations_only { "are refused" } else { "pass through" };
    let mut text = format!("its TCP goes through the sidecar; destinations outside the mesh {others}");
    if redirect.is_permissive {
        text.push_str("\npermissive: callers without a certificate are let in");
    }
    let lists = [
        ("inbound ports", joined(&redirect.inbound_ports)),
        ("outbound ports", joined(&redirect.outbound_ports)),
        ("networks", joined(&redirect.outbound_networks)),
        ("users", joined(&redirect.users)),
    ];
    for (what, list) in lists.iter().filter(|(_, list)| !list.is_empty()) {
        let _ = write!(text, "\nexcluded {what}: {list}");
    }
    text
}

fn tally(listed: &[Health]) -> (bool, String) {
    let passing = listed.iter().filter(|health| health.status() != Status::Critical).count();
    (passing > 0, format!("{passing} of {} instances passing", listed.len()))
}

/// Whether every connection finds an instance, and where they go.
async fn by_rules(consul: &Client, service: &str, datacenter: &str) -> Result<(bool, String), Error> {
    let compiled =
        async |datacenter| consul.send(&CompiledChain::request(service, datacenter)).await?.json::<CompiledChain>();
    let local = compiled("").await?.chain;
    let plan = if datacenter.is_empty() {
        local.plan(&local.datacenter)
    } else {
        compiled(datacenter).await?.chain.plan(&local.datacenter)
    };
    let (mut all_served, mut lines) = (plan.unmet.is_empty(), Vec::new());
    for Branch { share, targets } in &plan.branches {
        let mut is_served = false;
        for (index, target) in targets.iter().enumerate() {
            let (serves, tally) = tally(&catalog::list(&consul.send(&Health::of_target(target)).await?)?);
            is_served |= serves;
            let lead = if index == 0 { format!("{:.0}% to", share * 100.0) } else { "  failing that,".into() };
            let is_plain = plan.branches.len() == 1
                && targets.len() == 1
                && target.service == service
                && target.subset.filter.is_empty();
            lines.push(if is_plain { format!(" {tally}") } else { format!("\n{lead} {}: {tally}", describe(target)) });
        }
        all_served &= is_served;
    }
    lines.extend(plan.unmet.iter().map(|unmet| format!("\n[needs-dataplane] its traffic rules have {unmet}")));
    Ok((all_served, lines.concat()))
}

fn describe(Target { service, datacenter, subset }: &Target) -> String {
    let with = |word: &str, text: &str| if text.is_empty() { String::new() } else { format!(" {word} {text}") };
    format!("{service}{}{}", with("in", datacenter), with("where", &subset.filter))
}

pub async fn of_upstream(consul: &Client, upstream: &Upstream, has_envoy: bool) -> (State, String) {
    let name = &upstream.destination_name;
    let outcome = match (upstream.beyond_layer_four(), upstream.destination_type) {
        (Some(feature), _) if has_envoy => Ok((true, format!(" through {feature}, which is not followed here"))),
        (None, DestinationType::Service) if has_envoy => {
            let listed = consul
                .send(&Health::of_proxies(name, &upstream.datacenter))
                .await
                .and_then(|reply| catalog::list(&reply));
            listed.map(|listed| (true, format!(" {}, before Envoy's traffic rules", tally(&listed).1)))
        }
        (Some(feature), _) => Ok((false, format!(" [needs-dataplane] it needs {feature}"))),
        (None, DestinationType::Service) => by_rules(consul, name, &upstream.datacenter).await,
        (None, DestinationType::PreparedQuery) => {
            let answer = consul.send(&QueryAnswer::request(name)).await.and_then(|reply| reply.json::<QueryAnswer>());
            answer.map(|answer| tally(&answer.nodes)).map(|(serves, tally)| (serves, format!(" {tally}")))
        }
    };
    let (state, text) = match outcome {
        Ok((serves, text)) => (if serves { State::Holds } else { State::Broken }, text),
        Err(error) => (State::Unknown, format!(" {error}")),
    };
    (state, format!("{name} on {}:{text}", upstream.listen_address()))
}

/// What Consul's config entries ask of this pod that its sidecar cannot do.
pub async fn beyond_layer_four(consul: &Client, pod: &Pod) -> Vec<Finding> {
    let mut demands = Vec::new();
    for entry_kind in layer_seven::KINDS {
        let entry = entry_kind.in_consul;
        let kind = entry_kind.custom_resource.kind;
        match consul.send(&connect::config_entries(entry)).await.and_then(|reply| connect::demands(kind, &reply)) {
            Ok(more) => demands.extend(more),
            Err(error) if error.is_unknown_kind() => {}
            Err(error) => output::note(&format!("note: Consul's {entry} entries are left out, as {error}")),
        }
    }
    layer_seven::on_pod(
        pod,
        &Identity::recorded(pod).map(|identity| identity.names()).unwrap_or_default(),
        demands.iter(),
    )
}

/// The Services of the pod's namespace. It may never call them, so none counts as broken.
pub async fn of_services(cluster: &Cluster, consul: &Client, pod: &Pod) -> anyhow::Result<Vec<(State, String)>> {
    let id = super::cluster_of(pod)?;
    let services = cluster.list(live::SERVICES, Some(&pod.metadata.namespace), "").await?;
    let mut routes = Vec::new();
    for service in services.iter().take(MAX_ROUTES) {
        let service: Service = parse(service)?;
        let Some(address) = service.cluster_ips().next() else {
            let text = format!("{} (headless): each meshed pod's own address by mTLS", service.name());
            routes.extend(service.is_headless().then_some((State::Holds, text)));
            continue;
        };
        let reply = consul.send(&Health::of_address_index(Part::Page(address_index::page_of(address)), &id)).await?;
        let (holds, text) = match catalog::address_index_part::<Page>(&reply)?
            .and_then(|mut page| page.remove(&address))
        {
            Some(Listing::OutsideMesh) => (true, "outside the mesh".into()),
            Some(Listing::Service(listing)) => match listing.main {
                Some(main) => {
                    let (serves, text) = by_rules(consul, &main.name, "").await?;
                    (serves, format!("mTLS to {} on port {}:{text}", main.name, joined(&main.ports)))
                }
                None => {
                    (!listing.names.is_empty(), format!("mTLS to the pods that it selects: {}", joined(&listing.names)))
                }
            },
            _ => (false, "refused, as the address index does not list it".into()),
        };
        routes.push((
            if holds { State::Holds } else { State::Unknown },
            format!("{} ({address}): {text}", service.name()),
        ));
    }
    let rest = services.len().saturating_sub(MAX_ROUTES);
    routes.extend((rest > 0).then(|| (State::Unknown, format!("and {rest} more Services"))));
    Ok(routes)
}
