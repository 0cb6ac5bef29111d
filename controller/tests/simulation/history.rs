//! One history: the planner between the two worlds, with all that is under way among them, and the rules that must hold
//! at every moment.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use fastrand::Rng;
use moorline_controller::planner::{Effect, Input, Planner, Subject, Write, WriteOutcome};
use moorline_model::{
    config::Config,
    consul::catalog::{NewerFields, Status},
    contract::keys,
    identity::Identity,
    kubernetes::{Condition, Pod},
    registration::startup::{OwnPod, Progress},
};

use crate::{
    consul::{self, Consul, cluster},
    kubernetes::{self, Kubernetes, one_in, pick, set_condition},
};

/// A history at rest needs a few hundred steps, so only a controller that never stops gets this far.
const MAX_STEPS_TO_SETTLE: usize = 50_000;

pub fn config() -> Config {
    let mut config = Config::default();
    config.sync_catalog.enabled = true;
    config
}

/// How a call of the controller's goes.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Succeeds,
    /// The call takes effect, but its answer is lost.
    LandsUnheard,
    Fails,
}

/// A write that timed out, or whose controller died, and that may still land.
struct StrayWrite {
    node: String,
    write: Write,
}

pub struct History {
    random: Rng,
    pub kubernetes: Kubernetes,
    pub consul: Consul,
    planner: Planner,
    now: Instant,
    /// What the planner has asked for, and is yet to be carried out.
    effects: Vec<Effect>,
    /// How effects have gone, which the planner is yet to hear.
    results: Vec<Input>,
    stray_writes: Vec<StrayWrite>,
    /// For each pod's UID, the names that it could rightly take at some moment since it had its address.
    rightful_names: BTreeMap<String, BTreeSet<String>>,
    /// The ids of the entries that Consul has listed as passing at some moment.
    ever_passing: BTreeSet<String>,
    /// For each pod's UID, the name under which its connect-init has let it start.
    pub started: BTreeMap<String, String>,
    pub catalog_only_gates_opened: usize,
    pub writes: usize,
}

impl History {
    pub fn new(seed: u64) -> Self {
        let mut history = Self {
            random: Rng::with_seed(seed),
            kubernetes: Kubernetes::default(),
            consul: Consul::default(),
            planner: Planner::new(config(), cluster()),
            now: Instant::now(),
            effects: Vec::new(),
            results: Vec::new(),
            stray_writes: Vec::new(),
            rightful_names: BTreeMap::new(),
            ever_passing: BTreeSet::new(),
            started: BTreeMap::new(),
            catalog_only_gates_opened: 0,
            writes: 0,
        };
        history.restart();
        history
    }

    pub fn run_with_faults(&mut self, steps: usize) {
        // Some histories are calm enough for the controller to keep up, and some are not.
        let calm = self.random.u8(2..12);
        for _ in 0..steps {
            if one_in(calm, &mut self.random) {
                self.disturb();
            } else {
                for _ in 0..3 {
                    self.advance(true);
                }
            }
        }
        while !self.stray_writes.is_empty() {
            self.land_a_stray_write();
        }
    }

    /// Runs without faults until nothing is under way, and the planner waits for nothing.
    pub fn settle(&mut self) {
        for _ in 0..MAX_STEPS_TO_SETTLE {
            let is_busy = !self.effects.is_empty()
                || !self.results.is_empty()
                || self.kubernetes.has_undelivered()
                || self.consul.has_undelivered();
            if !is_busy {
                let Some(deadline) = self.planner.next_deadline() else { return };
                self.now = self.now.max(deadline);
            }
            self.advance(false);
        }
        panic!("the controller never comes to rest");
    }

    /// Another replica takes the lead, and starts from nothing.
    pub fn restart(&mut self) {
        self.planner = Planner::new(config(), cluster());
        for effect in self.effects.drain(..) {
            if let Effect::Write { node, write } = effect {
                self.stray_writes.push(StrayWrite { node, write });
            }
        }
        self.results.clear();
        self.consul.restart_watches();
        for watch in kubernetes::Watch::ALL {
            self.kubernetes.relist(watch);
        }
    }

    fn disturb(&mut self) {
        let random = &mut self.random;
        match random.u8(..60) {
            0 => self.restart(),
            1 | 2 => self.kubernetes.relist(pick(&kubernetes::Watch::ALL, random)),
            3 | 4 => self.consul.tamper(random),
            5 | 6 => self.land_a_stray_write(),
            7..=10 => self.kubernetes.change_a_node(random),
            11..=17 => self.kubernetes.update_an_apps_slices(random),
            18..=29 => self.kubernetes.change_a_service(random),
            _ => self.kubernetes.change_a_pod(random),
        }
        for pod in self.kubernetes.pods.values().filter(|pod| pod.address().is_some()) {
            if let [only] = self.kubernetes.counting_for(pod)[..] {
                self.rightful_names.entry(pod.metadata.uid.clone()).or_default().insert(only.into());
            }
        }
    }

    fn land_a_stray_write(&mut self) {
        if let Some(StrayWrite { node, write }) = self.stray_writes.pop() {
            self.land(&node, &write);
        }
    }

    /// Moves one thing along, chosen at random, and lets the planner plan.
    fn advance(&mut self, has_faults: bool) {
        let random = &mut self.random;
        let input = match random.u8(..8) {
            0..=2 => self.kubernetes.deliver(pick(&kubernetes::Watch::ALL, random)),
            3 => self.consul.advance(pick(&consul::Watch::ALL, random)).map(Input::Observed),
            4 | 5 => {
                self.carry_out_an_effect(has_faults);
                None
            }
            _ => take_any(&mut self.results, random),
        };
        self.now += Duration::from_millis(self.random.u64(..20));
        if let Some(input) = input {
            self.planner.take(input, self.now);
        }
        self.effects.extend(self.planner.plan(self.now));
    }

    fn carry_out_an_effect(&mut self, has_faults: bool) {
        let Some(effect) = take_any(&mut self.effects, &mut self.random) else { return };
        let mut fate = Fate::Succeeds;
        if has_faults && one_in(6, &mut self.random) {
            fate = pick(&[Fate::LandsUnheard, Fate::Fails], &mut self.random);
        }
        let succeeds = fate == Fate::Succeeds;
        let result = match effect {
            Effect::Report { .. } => return,
            Effect::MarkForCniPlugin { .. } => panic!("this cluster has no CNI plugin"),
            Effect::ListServices { namespace } => {
                let services = succeeds.then(|| self.kubernetes.services.values().cloned().collect());
                Input::ServicesListed { namespace, services }
            }
            Effect::ReadNode { node } => Input::NodeRead { contents: succeeds.then(|| self.consul.read(&node)), node },
            Effect::SetConditions { pod, version, conditions } => {
                let has_landed = fate != Fate::Fails && self.set_conditions(&pod, version, conditions);
                Input::ConditionsSet { uid: pod.uid, stored: succeeds && has_landed }
            }
            Effect::OpenGate { pod, gate } => {
                self.assert_was_listed_as_passing(&pod);
                let has_landed = fate != Fate::Fails && self.set_conditions(&pod, None, vec![gate]);
                self.catalog_only_gates_opened += usize::from(has_landed);
                Input::GateOpened { uid: pod.uid, stored: succeeds && has_landed }
            }
            Effect::Write { node, write } => Input::Written { outcome: self.write(&node, &write, fate), node, write },
        };
        self.results.push(result);
    }

    /// Gives `false` where the API server would refuse, because the pod has gone or changed.
    fn set_conditions(&mut self, target: &Subject, version: Option<String>, conditions: Vec<Condition>) -> bool {
        let Some(before) = self.kubernetes.pods.get(&target.name) else { return false };
        if before.metadata.uid != target.uid
            || version.is_some_and(|version| version != before.metadata.resource_version)
        {
            return false;
        }
        let mut after = before.clone();
        for condition in conditions {
            set_condition(&mut after, condition);
        }

        if let Some(identity) = Identity::recorded(before) {
            assert_eq!(Identity::recorded(&after), Some(identity), "an identity changed");
        }
        for gate in [keys::REGISTERED, keys::katalog::GATE] {
            assert!(after.has_true_condition(gate) || !before.has_true_condition(gate), "a gate closed");
        }
        self.kubernetes.put_pod(after);
        true
    }

    /// Every catalog-only pod has an entry under `APP-admin`, which no other source gives it.
    fn assert_was_listed_as_passing(&self, pod: &Subject) {
        let suffix = format!("-admin_ns_{}_{}", pod.name, pod.uid);
        assert!(self.ever_passing.iter().any(|id| id.ends_with(&suffix)), "a gate opened before Consul listed its pod");
    }

    fn write(&mut self, node: &str, write: &Write, fate: Fate) -> WriteOutcome {
        self.writes += 1;
        if fate != Fate::Fails {
            self.land(node, write);
        }
        match (fate, write) {
            (Fate::Succeeds, Write::Register(_)) => WriteOutcome::Registered(NewerFields::ALL),
            (Fate::Succeeds, _) => WriteOutcome::Removed,
            (Fate::LandsUnheard, _) => WriteOutcome::Unknown,
            (Fate::Fails, _) if self.random.bool() => WriteOutcome::Rejected("no".into()),
            (Fate::Fails, _) => {
                self.stray_writes.push(StrayWrite { node: node.into(), write: write.clone() });
                WriteOutcome::Unknown
            }
        }
    }

    fn land(&mut self, node: &str, write: &Write) {
        self.consul.apply(node, write);
        if let Write::Register(entry) = write
            && entry.check.status == Status::Passing
        {
            self.ever_passing.insert(entry.instance.id.clone());
        }
        // Each pod's connect-init looks after every write, which is the worst case.
        for pod in self.kubernetes.pods.values() {
            let Some(name) = name_that_connect_init_finds(pod, &self.consul) else { continue };
            let uid = &pod.metadata.uid;
            let is_rightful = self.rightful_names.get(uid).is_some_and(|names| names.contains(&name));
            assert!(is_rightful, "a pod with a conflict started");
            let identity = Identity::recorded(pod).expect("a proxy came before the identity's record");
            assert_eq!(identity.names(), [name.as_str()]);
            let first_name = self.started.entry(uid.clone()).or_insert(name.clone());
            assert_eq!(*first_name, name, "a pod started under two names");
        }
    }
}

fn name_that_connect_init_finds(pod: &Pod, consul: &Consul) -> Option<String> {
    let on_node = consul.services(&cluster().node_name(&pod.spec.node_name));
    let own = OwnPod { uid: pod.metadata.uid.clone(), ..OwnPod::default() };
    match own.progress(&on_node.services) {
        Progress::Registered(proxies) => Some(proxies[0].proxy.destination_service_name.clone()),
        Progress::Blocked(_) | Progress::Waiting => None,
    }
}

fn take_any<T>(items: &mut Vec<T>, random: &mut Rng) -> Option<T> {
    if items.is_empty() { None } else { Some(items.swap_remove(random.usize(..items.len()))) }
}
