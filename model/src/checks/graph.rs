//! Who waits for whom, and so in which order workloads can start.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};

use crate::{
    annotations::{dependencies::Dependency, upstreams},
    config::Config,
    contract::keys,
    finding::{Code, Finding, Place},
    injection::non_mesh::NonMeshFeatures,
    kubernetes::{Service, workload::Workload},
    registration::sync,
};

pub struct Member<'a> {
    pub workload: &'a Workload,
    /// In Consul, by any source.
    pub names: BTreeSet<String>,
    /// The Services that select it, as `namespace/name`.
    services: Vec<String>,
    pub edges: Vec<Edge>,
    /// How many waves of workloads start before it; `None` if it never can.
    pub wave: Option<usize>,
}

pub struct Edge {
    /// An upstream is called, but not waited for.
    pub is_upstream: bool,
    pub target: Dependency,
    /// Members, by index.
    pub providers: Vec<usize>,
    /// Whether it should be among the objects, and is not.
    is_unknown: bool,
}

impl<'a> Member<'a> {
    /// `identity` are its names in the mesh.
    pub fn new(workload: &'a Workload, identity: &[String], selecting: &[&Service], config: &Config) -> Self {
        let pod = &workload.template;
        let non_mesh = NonMeshFeatures::read(pod, None, config);
        let catalog_only = non_mesh
            .catalog_only
            .iter()
            .flat_map(|catalog_only| catalog_only.allowed_names(pod, config))
            .map(String::from);
        let synced = selecting.iter().filter_map(|service| Some(sync::read(service, config).0?.name.to_string()));
        let names =
            identity.iter().cloned().chain(catalog_only).chain(synced).map(|name| name.to_ascii_lowercase()).collect();
        let upstreams = upstreams::of(pod).into_iter().filter(|_| !identity.is_empty());
        let upstreams =
            upstreams.filter_map(|declared| Some((true, declared.upstream.destination_name.try_into().ok()?)));
        let waits = non_mesh.dependencies.into_iter().flat_map(|waits| waits.all).map(|target| (false, target));
        let edge = |(is_upstream, target)| Edge { is_upstream, target, providers: Vec::new(), is_unknown: false };
        let services = selecting.iter().map(|service| service.metadata.path()).collect();
        Self { workload, names, services, edges: waits.chain(upstreams).map(edge).collect(), wave: None }
    }

    pub fn label(&self) -> String {
        self.workload.metadata.path()
    }

    fn waits(&self) -> impl Iterator<Item = &Edge> {
        self.edges.iter().filter(|edge| !edge.is_upstream)
    }
}

pub struct Graph<'a> {
    pub members: Vec<Member<'a>>,
    /// For each member on a cycle, the next on it.
    cycles: HashMap<usize, usize>,
}

/// The Services that `host` can stand for in `namespace`, likeliest first, and whether it can be nothing else.
fn services_named(host: &str, namespace: &str) -> (Vec<String>, bool) {
    let host = host.to_ascii_lowercase();
    match host.split('.').collect::<Vec<_>>()[..] {
        [name] => (vec![format!("{namespace}/{name}")], name != "localhost" && !name.starts_with('[')),
        [name, other, "svc", ..] | [_, name, other, "svc", ..] => (vec![format!("{other}/{name}")], true),
        [first, second] => (vec![format!("{namespace}/{second}"), format!("{second}/{first}")], false),
        [_, name, other] => (vec![format!("{other}/{name}")], false),
        _ => (Vec::new(), false),
    }
}

impl<'a> Graph<'a> {
    pub fn new<'b>(mut members: Vec<Member<'a>>, services: impl Iterator<Item = &'b Service>, config: &Config) -> Self {
        // Consul's names and Services' paths, which differ by the slash.
        let mut providers: HashMap<String, Vec<usize>> = HashMap::new();
        if members.iter().any(|member| !member.edges.is_empty()) {
            for service in services {
                let synced = sync::read(service, config).0.map(|export| export.name.to_ascii_lowercase());
                providers.extend(synced.into_iter().chain([service.metadata.path()]).map(|key| (key, Vec::new())));
            }
            for (index, member) in members.iter().enumerate() {
                member
                    .names
                    .iter()
                    .chain(&member.services)
                    .for_each(|key| providers.entry(key.clone()).or_default().push(index));
            }
        }
        for Member { workload, edges, .. } in &mut members {
            for edge in edges {
                let (keys, is_ours) = match &edge.target {
                    Dependency::Service { name, .. } => (vec![name.to_ascii_lowercase()], true),
                    Dependency::Tcp { host, .. } | Dependency::Http { host, .. } => {
                        services_named(host, &workload.metadata.namespace)
                    }
                };
                let found = keys.iter().find_map(|key| providers.get(key));
                (edge.providers, edge.is_unknown) = (found.cloned().unwrap_or_default(), is_ours && found.is_none());
            }
        }
        let mut graph = Self { members, cycles: HashMap::new() };
        graph.order();
        graph.find_cycles();
        graph
    }

    /// One provider meets a dependency. One that has none lies outside, and is taken as met.
    fn order(&mut self) {
        let mut unmet = vec![HashSet::new(); self.members.len()];
        let mut awaited_by = vec![Vec::new(); self.members.len()];
        for (index, member) in self.members.iter().enumerate() {
            for (wait, edge) in member.waits().enumerate().filter(|(_, edge)| !edge.providers.is_empty()) {
                unmet[index].insert(wait);
                edge.providers.iter().for_each(|provider| awaited_by[*provider].push((index, wait)));
            }
        }
        let mut ready: VecDeque<_> =
            (0..unmet.len()).filter(|index| unmet[*index].is_empty()).map(|index| (index, 0)).collect();
        while let Some((index, wave)) = ready.pop_front() {
            self.members[index].wave = Some(wave);
            for (waiting, wait) in &awaited_by[index] {
                if unmet[*waiting].remove(wait) && unmet[*waiting].is_empty() {
                    ready.push_back((*waiting, wave + 1));
                }
            }
        }
    }

    /// Each member that cannot start waits for another such, so following those waits ends in a cycle.
    fn find_cycles(&mut self) {
        let is_stuck = |index: &usize| self.members[*index].wave.is_none();
        let next = |index: usize| {
            self.members[index]
                .waits()
                .find_map(|edge| edge.providers.first().filter(|_| edge.providers.iter().all(is_stuck)).copied())
        };
        let mut walked_from = HashMap::new();
        for start in (0..self.members.len()).filter(is_stuck) {
            let mut at = Some(start);
            while let Some(index) = at.filter(|index| !walked_from.contains_key(index)) {
                walked_from.insert(index, start);
                at = next(index);
            }
            while let Some(index) = at.filter(|index| walked_from[index] == start && !self.cycles.contains_key(index)) {
                at = next(index);
                self.cycles.extend(at.map(|next| (index, next)));
            }
        }
    }

    pub fn findings(&self, index: usize) -> Vec<Finding> {
        const MAX_SHOWN: usize = 12;
        let (member, place) = (&self.members[index], || [Place::annotation(keys::DEPENDS_ON)]);
        let cycle = self.cycles.contains_key(&index).then(|| {
            let others =
                std::iter::successors(self.cycles.get(&index), |at| self.cycles.get(at)).take_while(|at| **at != index);
            let mut path: Vec<String> = others.take(MAX_SHOWN + 1).map(|at| self.members[*at].label()).collect();
            path.iter_mut().skip(MAX_SHOWN).for_each(|label| *label = "…".into());
            let path = [vec![member.label()], path, vec![member.label()]].concat().join(" -> ");
            let fix = format!("take one of these out of its {}", keys::DEPENDS_ON);
            Finding::new(
                Code::DependencyCycle,
                format!("these wait for each other, so none can start first: {path}"),
                fix,
            )
            .at(place())
        });
        let unknown = member.waits().filter(|edge| edge.is_unknown).map(|edge| {
            let message = format!("this pod waits for {}, which nothing here provides", edge.target);
            Finding::new(Code::UnknownDependency, message, "correct the name, unless it is deployed elsewhere")
                .at(place())
        });
        cycle.into_iter().chain(unknown).collect()
    }
}
