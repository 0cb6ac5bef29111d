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

/// A finding names this many workloads of a cycle, which is enough to find it.
const MAX_SHOWN: usize = 12;

/// A workload in the graph. Members refer to each other by their index in [`Graph::members`].
pub struct Member<'a> {
    pub workload: &'a Workload,
    /// Its names in Consul, in lower case, be they from the mesh, catalog sync or katalog-sync's annotations.
    pub names: BTreeSet<String>,
    /// The Services that select it, as `namespace/name`.
    services: Vec<String>,
    pub edges: Vec<Edge>,
    /// How many waves of workloads start before it. This is `None` if it can never start.
    pub wave: Option<usize>,
}

/// A dependency or an upstream of a member.
pub struct Edge {
    /// An upstream is called, but not waited for.
    pub is_upstream: bool,
    pub target: Dependency,
    /// The members that provide the target.
    pub providers: Vec<usize>,
    /// Whether the target should be among the objects, and is not.
    is_unknown: bool,
}

impl Edge {
    fn waits_for(target: Dependency) -> Self {
        Self { is_upstream: false, target, providers: Vec::new(), is_unknown: false }
    }

    fn calls(target: Dependency) -> Self {
        Self { is_upstream: true, ..Self::waits_for(target) }
    }
}

impl<'a> Member<'a> {
    /// `identity` are its names in the mesh.
    pub fn new(workload: &'a Workload, identity: &[String], selecting: &[&Service], config: &Config) -> Self {
        let pod = &workload.template;
        let non_mesh = NonMeshFeatures::read(pod, None, config);

        let mut names: BTreeSet<String> = identity.iter().map(|name| name.to_ascii_lowercase()).collect();
        if let Some(catalog_only) = &non_mesh.catalog_only {
            names.extend(catalog_only.allowed_names(pod, config).into_iter().map(str::to_ascii_lowercase));
        }
        names.extend(selecting.iter().filter_map(|service| sync::exported_name(service, config)));

        let mut edges = Vec::new();
        if let Some(dependencies) = non_mesh.dependencies {
            edges.extend(dependencies.all.into_iter().map(Edge::waits_for));
        }
        if !identity.is_empty() {
            for declared in upstreams::of(pod) {
                if let Ok(target) = Dependency::try_from(declared.upstream.destination_name) {
                    edges.push(Edge::calls(target));
                }
            }
        }
        let services = selecting.iter().map(|service| service.metadata.path()).collect();
        Self { workload, names, services, edges, wave: None }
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
    /// For each member on a cycle, the next member on it.
    cycles: HashMap<usize, usize>,
}

/// What the target of an edge can stand for.
struct Readings {
    /// Consul names, or Services as `namespace/name`, the likeliest first.
    names: Vec<String>,
    /// Whether it cannot be a host outside the cluster.
    must_be_known: bool,
}

impl Readings {
    fn of(target: &Dependency, namespace: &str) -> Self {
        let host = match target {
            Dependency::Service { name, .. } => {
                return Self { names: vec![name.to_ascii_lowercase()], must_be_known: true };
            }
            Dependency::Tcp { host, .. } | Dependency::Http { host, .. } => host.to_ascii_lowercase(),
        };
        match host.split('.').collect::<Vec<_>>()[..] {
            [service] => {
                let is_an_address = service == "localhost" || service.starts_with('[');
                Self { names: vec![format!("{namespace}/{service}")], must_be_known: !is_an_address }
            }
            [service, namespace, "svc", ..] | [_, service, namespace, "svc", ..] => {
                Self { names: vec![format!("{namespace}/{service}")], must_be_known: true }
            }
            // This is `pod.service`, or else `service.namespace`.
            [first, second] => {
                Self { names: vec![format!("{namespace}/{second}"), format!("{second}/{first}")], must_be_known: false }
            }
            [_pod, service, namespace] => Self { names: vec![format!("{namespace}/{service}")], must_be_known: false },
            _ => Self { names: Vec::new(), must_be_known: false },
        }
    }
}

/// One dependency of one member, both by their index.
#[derive(Clone, Copy)]
struct Wait {
    member: usize,
    dependency: usize,
}

impl<'a> Graph<'a> {
    pub fn new<'b>(members: Vec<Member<'a>>, services: impl Iterator<Item = &'b Service>, config: &Config) -> Self {
        let mut graph = Self { members, cycles: HashMap::new() };
        if graph.members.iter().any(|member| !member.edges.is_empty()) {
            graph.find_providers(services, config);
        }
        graph.order();
        graph.find_cycles();
        graph
    }

    fn find_providers<'b>(&mut self, services: impl Iterator<Item = &'b Service>, config: &Config) {
        // Consul names and Services' paths share this map, as only a path has a slash.
        let mut providers: HashMap<String, Vec<usize>> = HashMap::new();
        // A Service that selects none of the members is known all the same.
        for service in services {
            providers.entry(service.metadata.path()).or_default();
            if let Some(name) = sync::exported_name(service, config) {
                providers.entry(name).or_default();
            }
        }
        for (index, member) in self.members.iter().enumerate() {
            for name in member.names.iter().chain(&member.services) {
                providers.entry(name.clone()).or_default().push(index);
            }
        }

        for member in &mut self.members {
            for edge in &mut member.edges {
                let readings = Readings::of(&edge.target, &member.workload.metadata.namespace);
                match readings.names.iter().find_map(|name| providers.get(name)) {
                    Some(found) => edge.providers.clone_from(found),
                    None => edge.is_unknown = readings.must_be_known,
                }
            }
        }
    }

    /// Gives each member its wave. Any one provider meets a dependency, and one without a provider is taken as met.
    fn order(&mut self) {
        let mut unmet = vec![HashSet::new(); self.members.len()];
        let mut met_by = vec![Vec::new(); self.members.len()];
        for (index, member) in self.members.iter().enumerate() {
            for (dependency, edge) in member.waits().enumerate() {
                for &provider in &edge.providers {
                    unmet[index].insert(dependency);
                    met_by[provider].push(Wait { member: index, dependency });
                }
            }
        }

        let mut started = VecDeque::new();
        for (index, member) in self.members.iter_mut().enumerate() {
            if unmet[index].is_empty() {
                member.wave = Some(0);
                started.push_back(index);
            }
        }
        while let Some(provider) = started.pop_front() {
            let next_wave = self.members[provider].wave.map(|wave| wave + 1);
            for &Wait { member, dependency } in &met_by[provider] {
                if unmet[member].remove(&dependency) && unmet[member].is_empty() {
                    self.members[member].wave = next_wave;
                    started.push_back(member);
                }
            }
        }
    }

    fn is_stuck(&self, index: usize) -> bool {
        self.members[index].wave.is_none()
    }

    /// A member that cannot start, and keeps the member at `index` from starting.
    fn blocker_of(&self, index: usize) -> Option<usize> {
        for edge in self.members[index].waits() {
            if !edge.providers.is_empty() && edge.providers.iter().all(|&provider| self.is_stuck(provider)) {
                return Some(edge.providers[0]);
            }
        }
        None
    }

    /// Each member that cannot start waits for another such member, so following those waits ends in a cycle.
    fn find_cycles(&mut self) {
        // For each member that a walk has passed, the member at which that walk began.
        let mut walked_from = HashMap::new();
        for start in 0..self.members.len() {
            if !self.is_stuck(start) {
                continue;
            }
            let mut at = Some(start);
            while let Some(index) = at
                && !walked_from.contains_key(&index)
            {
                walked_from.insert(index, start);
                at = self.blocker_of(index);
            }
            // A walk that meets an earlier one leads into a cycle that is known already.
            if let Some(index) = at
                && walked_from[&index] == start
            {
                self.record_cycle(index);
            }
        }
    }

    fn record_cycle(&mut self, mut index: usize) {
        while !self.cycles.contains_key(&index)
            && let Some(next) = self.blocker_of(index)
        {
            self.cycles.insert(index, next);
            index = next;
        }
    }

    /// Such as `shop/a -> shop/b -> shop/a`.
    fn describe_cycle(&self, start: usize) -> String {
        let mut labels = vec![self.members[start].label()];
        let mut at = self.cycles[&start];
        while at != start {
            if labels.len() > MAX_SHOWN {
                labels.push("…".into());
                break;
            }
            labels.push(self.members[at].label());
            at = self.cycles[&at];
        }
        labels.push(self.members[start].label());
        labels.join(" -> ")
    }

    pub fn findings(&self, index: usize) -> Vec<Finding> {
        let place = || [Place::annotation(keys::DEPENDS_ON)];
        let mut findings = Vec::new();
        if self.cycles.contains_key(&index) {
            let message = format!("these wait for each other, so none can start first: {}", self.describe_cycle(index));
            let fix = format!("take one of these out of its {}", keys::DEPENDS_ON);
            findings.push(Finding::new(Code::DependencyCycle, message, fix).at(place()));
        }
        for edge in self.members[index].waits().filter(|edge| edge.is_unknown) {
            let message = format!("this pod waits for {}, which nothing here provides", edge.target);
            let fix = "correct the name, unless it is deployed elsewhere";
            findings.push(Finding::new(Code::UnknownDependency, message, fix).at(place()));
        }
        findings
    }
}
