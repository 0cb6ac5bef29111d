//! Where a pod's connections go, read from Consul as its sidecar would.

use std::sync::Arc;

use moorline_cluster::{Change, Name, addresses::Addresses};
use moorline_consul::{
    Client, Error,
    catalog::{self, Health, QueryAnswer},
    connect::{self, CompiledChain, gateways, peering},
    foreign_entries,
};
use moorline_model::{
    address_index::{ForeignEntries, Listing},
    annotations::settings::{Modes, Settings},
    checks::{call, layer_seven},
    config::Config,
    consul::{
        catalog::Status,
        upstream::{DestinationType, GatewayMode, Upstream},
    },
    contract::redirect::Redirect,
    finding::Finding,
    identity::Identity,
    kubernetes::{Pod, Service, workload::Kind},
    routing::{
        chain::TrafficRules, defaults::Defaults, discovery_target::DiscoveryTarget, intentions::Source, route::Branch,
    },
};

use super::{
    link::{Link, State},
    parse,
};
use crate::{
    live::{self, Cluster},
    output,
};

/// Each route costs several reads of Consul, and more would not fit a screen.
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
        text += &format!("\nexcluded {what}: {list}");
    }
    text
}

/// The link holds if any instance can take a connection.
fn count_instances(listed: &[Health]) -> Link {
    let passing = listed.iter().filter(|health| health.status() != Status::Critical).count();
    Link::ok_if(passing > 0, format!(" {passing} of {} instances passing", listed.len()))
}

async fn traffic_rules_of(consul: &Client, service: &str, datacenter: &str) -> Result<TrafficRules, Error> {
    let compiled =
        async |datacenter| consul.send(&CompiledChain::request(service, datacenter)).await?.json::<CompiledChain>();
    // The local chain also tells which datacenter is our own.
    let local = compiled("").await?.chain;
    if datacenter.is_empty() {
        return Ok(local.traffic_rules(&local.datacenter));
    }
    Ok(compiled(datacenter).await?.chain.traffic_rules(&local.datacenter))
}

async fn defaults(consul: &Client, kind: &str, name: &str) -> Result<Defaults, Error> {
    match consul.send(&connect::config_entry(kind, name)).await {
        Err(error) if error.is_absent_config_entry() => Ok(Defaults::default()),
        outcome => outcome?.json(),
    }
}

/// The mode that the upstream, or else the caller's config entries, ask for.
async fn callers_gateway_mode(consul: &Client, pod: &Pod, upstream: &Upstream) -> Result<Option<GatewayMode>, Error> {
    let names = Identity::recorded(pod).map(|identity| identity.names()).unwrap_or_default();
    let of_caller = match names.first() {
        Some(name) => defaults(consul, "service-defaults", name).await?,
        None => Defaults::default(),
    };
    let of_all = defaults(consul, "proxy-defaults", "global").await?;
    let settings = Defaults::upstream(&of_caller, &of_all, &upstream.destination_name, &upstream.destination_peer);
    Ok(upstream.mesh_gateway.mode().or(settings.mesh_gateway))
}

/// The link holds if the target has an instance, and a gateway where it needs one.
async fn of_target(consul: &Client, pod: &Pod, upstream: &Upstream, target: &DiscoveryTarget) -> Result<Link, Error> {
    if target.peer.is_empty() && target.instances.datacenter.is_empty() {
        return Ok(count_instances(&catalog::list(&consul.send(&Health::of_target(&target.instances)).await?)?));
    }
    let request = if target.peer.is_empty() {
        Health::of_target(&target.instances)
    } else {
        peering::imported_proxies(&target.instances.service, &target.peer)
    };
    let instances = count_instances(&catalog::list(&consul.send(&request).await?)?);
    let Some(datacenter) = target.gateway_datacenter(callers_gateway_mode(consul, pod, upstream).await?) else {
        return Ok(instances);
    };

    let names = consul.send(&gateways::mesh_gateway_names(datacenter)).await?;
    let gateways = count_instances(&consul.mesh_gateways(&names, datacenter).await?);
    let place = if datacenter.is_empty() { "this datacenter" } else { datacenter };
    let text = format!("{}, through the mesh gateways of {place}:{}", instances.text, gateways.text);
    Ok(Link::ok_if(instances.state == State::Ok && gateways.state == State::Ok, text))
}

/// Gives `None` unless the intentions toward `target` refuse every call of the pod. `if_not_allowed` is the state where only
/// default deny does.
async fn denial(consul: &Client, pod: &Pod, target: &DiscoveryTarget, if_not_allowed: State) -> Option<Link> {
    let caller = Source::local(&call::name_of(pod)?);
    if !target.peer.is_empty() {
        return None;
    }
    // Where the token may not read them, the sidecars' own word on their refusals is still to come.
    let policy = consul.policy_for_a_reader(&target.instances.service).await.ok()?;
    if policy.may_admit(&caller) {
        return None;
    }
    let name = caller.name();
    Some(if policy.is_safe_to_allow(&caller) {
        Link { state: if_not_allowed, text: format!(", but no intention lets {name} call it") }
    } else {
        Link::broken(format!(", but [intention-denies] an intention denies {name}"))
    })
}

/// Says where a service's traffic rules send connections. The link holds if every connection finds an instance, and is
/// let in there.
async fn by_rules(consul: &Client, pod: &Pod, upstream: &Upstream, if_not_allowed: State) -> Result<Link, Error> {
    let service = &upstream.destination_name;
    let rules = if upstream.destination_peer.is_empty() {
        traffic_rules_of(consul, service, &upstream.datacenter).await?
    } else {
        TrafficRules::all_to(service, DiscoveryTarget::in_peer(service, &upstream.destination_peer))
    };
    let mut all_are_served = rules.unmet.is_empty();
    let mut worst = State::Ok;
    let mut text = String::new();
    let mut branches = Vec::new();
    for (index, route) in rules.routes.iter().enumerate() {
        let name = match rules.routes.len() {
            1 => String::new(),
            count if index + 1 == count => "any other request: ".into(),
            _ => format!("route {}: ", index + 1),
        };
        branches.extend(route.branches.iter().map(|branch| (name.clone(), branch)));
    }
    for (route, Branch { share, targets, .. }) in &branches {
        let mut is_served = false;
        for (index, target) in targets.iter().enumerate() {
            let instances = of_target(consul, pod, upstream, target).await?;
            is_served |= instances.state == State::Ok;

            let is_only_target = branches.len() == 1 && targets.len() == 1;
            let is_the_service = target.instances.service == *service && target.peer == upstream.destination_peer;
            let has_no_rules = is_only_target && is_the_service && target.instances.subset.filter.is_empty();
            if !has_no_rules {
                let lead =
                    if index == 0 { format!("{route}{:.0}% to", share * 100.0) } else { "  failing that,".into() };
                text += &format!("\n{lead} {}:", describe(target));
            }
            text += &instances.text;
            if index == 0
                && let Some(denial) = denial(consul, pod, target, if_not_allowed).await
            {
                text += &denial.text;
                worst = worst.max(denial.state);
            }
        }
        all_are_served &= is_served;
    }
    for unmet in &rules.unmet {
        text += &format!("\n[needs-dataplane] its traffic rules have {unmet}");
    }
    Ok(Link { state: if all_are_served { worst } else { State::Broken }, text })
}

fn describe(DiscoveryTarget { instances: target, peer, .. }: &DiscoveryTarget) -> String {
    let mut text = target.service.clone();
    if !peer.is_empty() {
        text += &format!(" in the peer {peer}");
    }
    if !target.datacenter.is_empty() {
        text += &format!(" in {}", target.datacenter);
    }
    if !target.subset.filter.is_empty() {
        text += &format!(" where {}", target.subset.filter);
    }
    text
}

pub async fn of_upstream(consul: &Client, pod: &Pod, upstream: &Upstream, has_envoy: bool, config: &Config) -> Link {
    let mut link = match follow_upstream(consul, pod, upstream, has_envoy, config).await {
        Ok(link) => link,
        Err(error) => Link::unknown(format!(" {error}")),
    };
    link.text = format!("{} on {}:{}", upstream.destination_name, upstream.listen_address(), link.text);
    link
}

async fn follow_upstream(
    consul: &Client,
    pod: &Pod,
    upstream: &Upstream,
    has_envoy: bool,
    config: &Config,
) -> Result<Link, Error> {
    let name = &upstream.destination_name;
    if let Some(feature) = upstream.feature_of_envoy() {
        if has_envoy {
            return Ok(Link::ok(format!(" through {feature}, which is not followed here")));
        }
        return Ok(Link::broken(format!(" [needs-dataplane] it needs {feature}")));
    }
    match upstream.destination_type {
        DestinationType::Service if has_envoy && upstream.destination_peer.is_empty() => {
            let listed = catalog::list(&consul.send(&Health::of_proxies(name, &upstream.datacenter)).await?)?;
            Ok(Link::ok(format!("{}, before Envoy's traffic rules", count_instances(&listed).text)))
        }
        DestinationType::Service => {
            // The callee may be in audit mode, and then lets the pod in without an intention.
            let if_not_allowed = if config.connect_inject.allow_audit { State::Unknown } else { State::Broken };
            by_rules(consul, pod, upstream, if_not_allowed).await
        }
        DestinationType::PreparedQuery => {
            let answer: QueryAnswer = consul.send(&QueryAnswer::request(name)).await?.json()?;
            Ok(count_instances(&answer.nodes))
        }
    }
}

/// What Consul's config entries ask of this pod that its sidecar cannot do.
pub async fn unmet_demands(consul: &Client, pod: &Pod, settings: &Settings) -> Vec<Finding> {
    let mut demands = Vec::new();
    for entry_kind in layer_seven::KINDS {
        let entry = entry_kind.in_consul();
        let kind = entry_kind.name();
        match consul.send(&connect::config_entries(entry)).await.and_then(|reply| connect::demands(kind, &reply)) {
            Ok(more) => demands.extend(more),
            Err(error) if error.is_unknown_kind() => {}
            Err(error) => output::note(&format!("note: Consul's {entry} entries are left out, as {error}")),
        }
    }
    let names = Identity::recorded(pod).map(|identity| identity.names()).unwrap_or_default();
    layer_seven::on_pod(
        &layer_seven::Sidecar { pod, identity: &names, modes: Modes::of(pod, settings) },
        demands.iter(),
    )
}

/// A link for each Service of the pod's namespace. The pod may never call one, so none counts as broken.
pub async fn of_services(cluster: &Cluster, consul: &Client, pod: &Pod) -> anyhow::Result<Vec<Link>> {
    let namespace = Some(pod.metadata.namespace.as_str());
    let services: Vec<Service> = cluster.list_as(live::SERVICES, namespace, "").await?;
    let mut addresses = Addresses::default();
    for pod in cluster.list(Kind::Pod.api(), namespace, "").await? {
        addresses.pod_changed(&Change::Put(Arc::new(parse(&pod)?)));
    }
    let their_proxies = foreign_entries::their_proxies(consul).await?;
    addresses.foreign_entries_changed(ForeignEntries { their_proxies, ..ForeignEntries::default() });
    addresses.services_changed(&services);
    addresses.update(&services.iter().cloned().collect(), &mut |_| {});

    let mut links = Vec::new();
    for service in services.iter().take(MAX_ROUTES) {
        if let Some(address) = service.cluster_ips().next() {
            let link = if addresses.selects_any_pod(&Name::of(&service.metadata)) {
                of_listing(consul, pod, addresses.listing(address)).await?
            } else {
                Link::unknown("it selects no pod, so its EndpointSlices or its traffic rules in Consul decide")
            };
            let text = format!("{} ({address}): {}", service.name(), link.text);
            links.push(if link.state == State::Ok { Link::ok(text) } else { Link::unknown(text) });
        } else if service.is_headless() {
            links.push(Link::ok(format!("{} (headless): each meshed pod's own address by mTLS", service.name())));
        }
    }
    if services.len() > MAX_ROUTES {
        links.push(Link::unknown(format!("and {} more Services", services.len() - MAX_ROUTES)));
    }
    Ok(links)
}

async fn of_listing(consul: &Client, pod: &Pod, listing: Option<&Listing>) -> Result<Link, Error> {
    let Some(Listing::Service(listing)) = listing else { return Ok(Link::ok("outside the mesh")) };
    let Some(main) = &listing.main else {
        let text = format!("mTLS to the pods that it selects: {}", joined(&listing.names));
        return Ok(Link::ok_if(!listing.names.is_empty(), text));
    };
    let mut link =
        by_rules(consul, pod, &Upstream { destination_name: main.name.clone(), ..Upstream::default() }, State::Ok)
            .await?;
    link.text = format!("mTLS to {} on port {}:{}", main.name, joined(&main.ports), link.text);
    Ok(link)
}
