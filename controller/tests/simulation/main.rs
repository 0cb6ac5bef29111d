//! Drives the planner through seeded histories of lagging watches, failed and late writes, tampering and restarts.
//! `HISTORIES` sets how many.

mod world;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use moorline_controller::planner::{Effect, Input, Observation, Planner, Write, WriteOutcome};
use moorline_model::{
    config::Config,
    consul::catalog::{ClusterId, Entry, NewerFields},
    contract::keys,
    identity::Identity,
    kubernetes::Service,
    registration::{
        mesh::Placement,
        pod_state::DesiredPodState,
        startup::{OwnPod, Progress},
    },
};
use world::{Consul, Kubernetes, set_condition};

const STEPS: usize = 300;

struct History {
    random: fastrand::Rng,
    cluster: ClusterId,
    kubernetes: Kubernetes,
    consul: Consul,
    planner: Planner,
    now: Instant,
    /// Asked for, and not yet carried out.
    effects: Vec<Effect>,
    /// Writes that timed out, or whose controller died, and that may still land.
    strays: Vec<(String, Write)>,
    results: Vec<Input>,
    /// For each of Consul's watches: its answer on the way, and whether Consul has changed since it was read.
    observations: [(Option<Observation>, bool); 4],
    /// By UID: the names that the pod could rightly take at some moment since it had its address.
    rightful: BTreeMap<String, BTreeSet<String>>,
    started: BTreeMap<String, String>,
    writes: usize,
}

impl History {
    fn new(seed: u64) -> Self {
        let cluster = ClusterId::parse("sim").expect("an id");
        let (random, planner) = (fastrand::Rng::with_seed(seed), Planner::new(Config::default(), cluster.clone()));
        let (kubernetes, consul, effects, strays, results, observations, rightful, started) = Default::default();
        let mut history = Self {
            random,
            cluster,
            kubernetes,
            consul,
            planner,
            now: Instant::now(),
            effects,
            strays,
            results,
            observations,
            rightful,
            started,
            writes: 0,
        };
        history.restart();
        history
    }

    fn restart(&mut self) {
        self.planner = Planner::new(Config::default(), self.cluster.clone());
        let writes = self
            .effects
            .drain(..)
            .filter_map(|effect| if let Effect::Write { node, write } = effect { Some((node, write)) } else { None });
        self.strays.extend(writes);
        self.results.clear();
        self.observations.fill((None, true));
        (0..4).for_each(|watch| self.kubernetes.relist(watch));
    }

    fn change_consul(&mut self, change: impl FnOnce(&mut Consul, &mut fastrand::Rng, &ClusterId)) {
        change(&mut self.consul, &mut self.random, &self.cluster);
        self.observations.iter_mut().for_each(|(_, has_news)| *has_news = true);
    }

    fn disturb(&mut self) {
        match self.random.u8(..40) {
            0 => self.restart(),
            1 => self.kubernetes.relist(self.random.usize(..3)),
            2 | 3 => self.change_consul(|consul, random, _| consul.tamper(random)),
            4..=6 => self.kubernetes.change_a_node(&mut self.random),
            7..=16 => self.kubernetes.change_a_service(&mut self.random),
            17 | 18 => self.land_a_stray(),
            _ => self.kubernetes.change_a_pod(&mut self.random),
        }
        for pod in self.kubernetes.pods.values().filter(|pod| pod.address().is_some()) {
            if let [only] = &self.kubernetes.counting(&pod.metadata.labels["app"])[..] {
                self.rightful.entry(pod.metadata.uid.clone()).or_default().insert(only.clone());
            }
        }
    }

    fn land_a_stray(&mut self) {
        if let Some((node, write)) = self.strays.pop() {
            self.change_consul(|consul, _, cluster| consul.apply(&node, &write, cluster));
        }
    }

    /// Moves one thing along, chosen at random.
    fn advance(&mut self, has_faults: bool) {
        let (choice, watch) = (self.random.u8(..8), self.random.usize(..4));
        let input = match choice {
            0..=2 => self.kubernetes.watches[watch].pop_front(),
            3 if self.observations[watch].0.is_some() => self.observations[watch].0.take().map(Input::Observed),
            3 if self.observations[watch].1 => {
                self.observations[watch] = (Some(self.consul.observation(watch, &self.cluster)), false);
                None
            }
            4 | 5 if !self.effects.is_empty() => {
                let (effect, fails) = (
                    self.effects.swap_remove(self.random.usize(..self.effects.len())),
                    has_faults && self.random.u8(..6) == 0,
                );
                let result = self.carry_out(effect, fails);
                self.results.extend(result);
                None
            }
            6 | 7 if !self.results.is_empty() => {
                Some(self.results.swap_remove(self.random.usize(..self.results.len())))
            }
            _ => None,
        };
        self.now += Duration::from_millis(self.random.u64(..20));
        input.into_iter().for_each(|input| self.planner.take(input, self.now));
        self.effects.extend(self.planner.plan(self.now));
    }

    /// A call that fails may have taken effect all the same.
    fn carry_out(&mut self, effect: Effect, fails: bool) -> Option<Input> {
        let lands = !fails || self.random.bool();
        Some(match effect {
            Effect::Report { .. } | Effect::OpenGate { .. } | Effect::MarkForCniPlugin { .. } => return None,
            Effect::ListServices { namespace } => Input::ServicesListed {
                namespace,
                services: (!fails).then(|| self.kubernetes.services.values().cloned().collect()),
            },
            Effect::ReadNode { node } => {
                Input::NodeRead { contents: (!fails).then(|| self.consul.read(&node, &self.cluster)), node }
            }
            Effect::SetConditions { pod: target, version, conditions } => {
                let pod = self.kubernetes.pods.get(&target.name).filter(|pod| pod.metadata.uid == target.uid && lands);
                let pod =
                    pod.filter(|pod| version.is_none_or(|version| version == pod.metadata.resource_version)).cloned();
                let stored = pod.is_some() && !fails;
                if let Some(mut pod) = pod {
                    let (identity, was_open) = (Identity::recorded(&pod), pod.holds(keys::REGISTERED));
                    conditions.into_iter().for_each(|condition| set_condition(&mut pod, condition));
                    assert!(identity.is_none() || identity == Identity::recorded(&pod), "an identity changed");
                    assert!(!was_open || pod.holds(keys::REGISTERED), "a gate closed");
                    self.kubernetes.put_pod(pod);
                }
                Input::ConditionsSet { uid: target.uid, stored }
            }
            Effect::Write { node, write } => {
                self.writes += 1;
                let mut outcome = match write {
                    _ if fails => WriteOutcome::Unknown,
                    Write::Register(_) => WriteOutcome::Registered(NewerFields::ALL),
                    Write::Deregister { .. } | Write::RemoveNode => WriteOutcome::Removed,
                };
                if lands {
                    self.change_consul(|consul, _, cluster| consul.apply(&node, &write, cluster));
                    self.run_connect_init();
                } else if self.random.bool() {
                    self.strays.push((node.clone(), write.clone()));
                } else {
                    outcome = WriteOutcome::Rejected("no".into());
                }
                Input::Written { node, write, outcome }
            }
        })
    }

    /// Each pod's connect-init looks after every write, which is the worst case.
    fn run_connect_init(&mut self) {
        for pod in self.kubernetes.pods.values() {
            let (uid, on_node) =
                (&pod.metadata.uid, self.consul.services(&self.cluster.node_name(&pod.spec.node_name)));
            let Progress::Registered(proxies) =
                (OwnPod { uid: uid.clone(), ..OwnPod::default() }).progress(&on_node.services)
            else {
                continue;
            };
            let name = &proxies[0].proxy.destination_service_name;
            assert!(self.rightful.get(uid).is_some_and(|names| names.contains(name)), "a conflicted pod started");
            assert_eq!(
                Identity::recorded(pod).expect("a proxy came before the identity's record").names(),
                [name.as_str()]
            );
            assert_eq!(self.started.entry(uid.clone()).or_insert(name.clone()), name);
        }
    }

    fn settle(&mut self) {
        for _ in 0..50_000 {
            let is_busy = !self.effects.is_empty()
                || !self.results.is_empty()
                || self.kubernetes.watches.iter().any(|watch| !watch.is_empty())
                || self.observations.iter().any(|(answer, has_news)| answer.is_some() || *has_news);
            match self.planner.next_deadline() {
                _ if is_busy => {}
                Some(deadline) => self.now = self.now.max(deadline),
                None => return,
            }
            self.advance(false);
        }
        panic!("the controller never comes to rest");
    }

    fn assert_catalog_is_the_models(&self) {
        let mut wanted: BTreeMap<(String, String), Entry> = BTreeMap::new();
        for pod in self.kubernetes.pods.values() {
            let selecting: Vec<&Service> =
                self.kubernetes.services.values().filter(|service| service.selects(&pod.metadata)).collect();
            let placement = Placement { cluster: &self.cluster, node: self.kubernetes.nodes.get(&pod.spec.node_name) };
            let desired_state = DesiredPodState::of(
                pod,
                Identity::recorded(pod).as_ref(),
                None,
                &selecting,
                placement,
                &Config::default(),
            );
            assert!(desired_state.choice.is_none(), "a pod was left without its identity");
            assert!(!desired_state.checks_pass || pod.holds(keys::REGISTERED), "a passing pod's gate stayed closed");
            wanted.extend(
                desired_state.entries.into_iter().map(|entry| ((entry.node.clone(), entry.instance.id.clone()), entry)),
            );
        }
        let mut held = BTreeMap::new();
        for (name, node) in &self.consul.nodes {
            assert!(
                !node.entries.is_empty()
                    || self.kubernetes.nodes.keys().any(|live| self.cluster.node_name(live) == *name),
                "a dead node stayed"
            );
            for (id, (instance, check)) in node.entries.clone() {
                held.insert(
                    (name.clone(), id),
                    Entry { node: name.clone(), node_address: node.record.address.clone(), instance, check },
                );
            }
        }
        assert_eq!(held, wanted);
    }
}

/// Gives how many pods started.
fn play(seed: u64) -> usize {
    let mut history = History::new(seed);
    // Some histories are calm enough for the controller to keep up, and some are not.
    let calm = history.random.u8(2..12);
    for _ in 0..STEPS {
        if history.random.u8(..calm) == 0 { history.disturb() } else { (0..3).for_each(|_| history.advance(true)) }
    }
    while !history.strays.is_empty() {
        history.land_a_stray();
    }
    history.settle();
    history.assert_catalog_is_the_models();

    let writes = history.writes;
    history.restart();
    history.settle();
    assert_eq!(history.writes, writes, "a restart at rest wrote something");
    history.started.len()
}

#[test]
fn every_history_ends_with_the_models_catalog_and_no_conflicted_pod_starts() {
    let histories: u64 = std::env::var("HISTORIES").map_or(3000, |count| count.parse().expect("HISTORIES is a number"));
    let started: usize = (0..histories)
        .map(|seed| std::panic::catch_unwind(|| play(seed)).unwrap_or_else(|_| panic!("with seed {seed}")))
        .sum();
    assert!(started as u64 > histories, "only {started} pods started, so the histories show little");
}
