//! What this sidecar has learnt of the instances that get its requests: their connections, their load and their failures.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use moorline_model::{
    registration::port_map::DialPort,
    routing::{
        load_balancer::{self, BalancingPolicy, LoadBalancer},
        upstream_config::{self, PassiveHealthCheck, Tally},
    },
};
use moorline_stream::answer::Host;
use tokio::time::Instant;

use super::balance::{self, Candidate};
use crate::layer_seven::pool::Pool;

/// An instance's failures and ejections are remembered for this long after the last has ended.
const MEMORY_OF_EJECTIONS: Duration = Duration::from_secs(300);

/// A gateway stands for many instances at one address, each of which has connections of its own.
type ByAddress = HashMap<(Host, DialPort), Vec<Arc<Instance>>>;

#[derive(Default)]
pub struct Instances(Mutex<ByAddress>);

pub struct Instance {
    /// The identity that the pool's connections have proved.
    service: String,
    datacenter: String,
    sni: String,
    host: Host,
    pub pool: Arc<Pool>,
    /// Each of its requests holds one clone of this.
    requests: Arc<()>,
    health: Mutex<Health>,
}

#[derive(Default)]
struct Health {
    failures_in_a_row: u32,
    /// This counts from the last comparison of success rates.
    tally: Tally,
    /// The target and the check of the last request that has failed.
    last_failure: Option<(String, PassiveHealthCheck)>,
    last_failed_at: Option<Instant>,
    ejections: u32,
    /// When the last ejection ends, and from which target it is.
    ejected: Option<(Instant, String)>,
}

/// Counts one request as an instance's until it is dropped.
pub struct Busy {
    _request: Arc<()>,
}

/// What decides which instance gets one request.
pub struct Preference<'a> {
    pub load_balancer: &'a LoadBalancer,
    pub hash: Option<u64>,
    /// The instance with which this request has just failed.
    pub failed: Option<&'a Arc<Instance>>,
}

impl Instance {
    fn health(&self) -> MutexGuard<'_, Health> {
        self.health.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is(&self, candidate: &Candidate<'_>) -> bool {
        self.service == candidate.service && self.datacenter == candidate.datacenter && self.sni == candidate.sni
    }

    fn is_ejected(&self) -> bool {
        self.health().ejected.as_ref().is_some_and(|(until, _)| Instant::now() < *until)
    }

    fn is_ejected_from(&self, target: &str) -> bool {
        self.is_ejected() && self.health().ejected.as_ref().is_some_and(|(_, from)| from == target)
    }

    pub fn begin_request(&self) -> Busy {
        Busy { _request: self.requests.clone() }
    }

    fn requests(&self) -> usize {
        Arc::strong_count(&self.requests) - 1
    }

    /// Gives whether anything of it is left.
    fn tidy(&self, patience: Duration) -> bool {
        let has_connections = self.pool.close_idle(patience);
        let health = self.health();
        let last_trouble = health.ejected.as_ref().map(|(until, _)| *until).max(health.last_failed_at);
        let is_remembered = last_trouble.is_some_and(|end| end.elapsed() < MEMORY_OF_EJECTIONS);
        has_connections || is_remembered || self.requests() > 0
    }

    pub fn note_success(&self) {
        let mut health = self.health();
        health.failures_in_a_row = 0;
        health.tally.successes += 1;
    }

    fn eject(&self, target: &str, check: &PassiveHealthCheck) {
        let mut health = self.health();
        let forgiven = health.ejected.as_ref().map_or(0, |(until, _)| check.ejections_forgiven(until.elapsed()));
        health.ejections = health.ejections.saturating_sub(forgiven) + 1;
        let time = check.ejection_time(health.ejections);
        health.ejected = Some((Instant::now() + time, target.into()));
        tracing::warn!(upstream = target, instance = %self.host, "ejected an instance that keeps failing, for {time:?}");
    }
}

fn find<'a>(known: &'a ByAddress, candidate: &Candidate<'_>) -> Option<&'a Arc<Instance>> {
    known.get(&(candidate.host.clone(), candidate.port))?.iter().find(|instance| instance.is(candidate))
}

fn is_ejected(known: &ByAddress, candidate: &Candidate<'_>) -> bool {
    find(known, candidate).is_some_and(|instance| instance.is_ejected())
}

impl Instances {
    fn known(&self) -> MutexGuard<'_, ByAddress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An address that another service has taken over starts afresh, with no connections.
    pub fn get(&self, candidate: &Candidate<'_>) -> Arc<Instance> {
        let mut known = self.known();
        if let Some(instance) = find(&known, candidate) {
            return instance.clone();
        }
        let instance = Arc::new(Instance {
            service: candidate.service.into(),
            datacenter: candidate.datacenter.into(),
            sni: candidate.sni.into(),
            host: candidate.host.clone(),
            pool: Arc::default(),
            requests: Arc::default(),
            health: Mutex::default(),
        });
        known.entry((candidate.host.clone(), candidate.port)).or_default().push(instance.clone());
        instance
    }

    pub fn are_all_ejected(&self, candidates: &[Candidate<'_>]) -> bool {
        let known = self.known();
        candidates.iter().all(|candidate| is_ejected(&known, candidate))
    }

    /// Puts the instance that should get the request first, and those that have failed last. The candidates come in the
    /// order of their turns.
    pub fn arrange(&self, candidates: &mut [Candidate<'_>], preference: &Preference<'_>) {
        let known = self.known();
        let has_failed = |candidate: &Candidate<'_>| {
            find(&known, candidate).is_some_and(|instance| {
                instance.is_ejected() || preference.failed.is_some_and(|failed| Arc::ptr_eq(failed, instance))
            })
        };
        let failed_count = candidates.iter().filter(|candidate| has_failed(candidate)).count();
        let mut sound = candidates;
        if (1..sound.len()).contains(&failed_count) {
            sound.sort_by_cached_key(has_failed);
            let sound_count = sound.len() - failed_count;
            sound = &mut sound[..sound_count];
        }
        let sound = balance::nearest(sound);

        match (preference.load_balancer.policy, preference.hash) {
            (BalancingPolicy::Hash, Some(hash)) => put_in_order_of_score(sound, hash),
            (BalancingPolicy::LeastRequest, _) => {
                let requests = |candidate: &Candidate<'_>| find(&known, candidate).map_or(0, |known| known.requests());
                put_least_busy_first(sound, preference.load_balancer.choice_count(), requests);
            }
            (BalancingPolicy::RoundRobin, _) if failed_count == 0 => {}
            // With turns, the instance after an ejected one would get the share of both.
            _ => balance::put_random_first(sound),
        }
    }

    /// `target` names the set of instances that this one is among, and `among` is its size.
    pub fn note_failure(&self, instance: &Instance, target: &str, among: usize, check: &PassiveHealthCheck) {
        if instance.is_ejected() {
            return;
        }
        let mut health = instance.health();
        health.failures_in_a_row += 1;
        health.tally.failures += 1;
        health.last_failure = Some((target.into(), *check));
        health.last_failed_at = Some(Instant::now());
        if health.failures_in_a_row < check.max_failures() {
            return;
        }
        health.failures_in_a_row = 0;
        drop(health);

        let is_of_target = |other: &&Arc<Instance>| other.service == instance.service && other.is_ejected_from(target);
        let already_ejected = self.known().values().flatten().filter(is_of_target).count();
        if check.ejects(already_ejected, among, fastrand::u32(..100)) {
            instance.eject(target, check);
        }
    }

    /// Ejects the instances that have failed far more often than their target's others since the last call of this.
    pub fn compare_success_rates(&self) {
        let known = self.known();
        let mut by_target: HashMap<(&str, &str, &str), Vec<&Instance>> = HashMap::new();
        for instance in known.values().flatten() {
            by_target.entry((&instance.service, &instance.datacenter, &instance.sni)).or_default().push(instance);
        }
        for instances in by_target.values() {
            eject_outliers(instances);
        }
    }

    /// Closes the connections that have been idle for `patience`, and forgets the instances of which nothing is left.
    pub fn tidy(&self, patience: Duration) {
        self.known().retain(|_, at_address| {
            at_address.retain(|instance| instance.tidy(patience));
            !at_address.is_empty()
        });
    }
}

/// `instances` are those of one target.
fn eject_outliers(instances: &[&Instance]) {
    let mut judged = Vec::new();
    let mut rates = Vec::new();
    for instance in instances {
        let rate = std::mem::take(&mut instance.health().tally).success_rate();
        if let Some(rate) = rate
            && !instance.is_ejected()
        {
            judged.push(instance);
            rates.push(rate);
        }
    }
    let Some(lowest_usual) = upstream_config::lowest_usual_success_rate(&rates) else { return };

    let mut already_ejected = instances.iter().filter(|instance| instance.is_ejected()).count();
    for (instance, rate) in judged.into_iter().zip(rates) {
        let last_failure = instance.health().last_failure.clone();
        if let Some((target, check)) = last_failure
            && rate < lowest_usual
            && check.has_room(already_ejected, instances.len())
        {
            instance.eject(&target, &check);
            already_ejected += 1;
        }
    }
}

/// All are sorted, so that the requests for an instance that cannot be reached agree on the next one too.
fn put_in_order_of_score(candidates: &mut [Candidate<'_>], hash: u64) {
    candidates.sort_by_cached_key(|candidate| {
        // The bits of positive numbers sort as the numbers do.
        std::cmp::Reverse(load_balancer::score(hash, candidate.address().as_bytes(), candidate.weight).to_bits())
    });
}

fn put_least_busy_first(candidates: &mut [Candidate<'_>], choices: usize, requests: impl Fn(&Candidate<'_>) -> usize) {
    let choices = choices.min(candidates.len());
    for start in 0..choices {
        balance::put_random_first(&mut candidates[start..]);
    }
    let load = |candidate: &Candidate<'_>| requests(candidate) as f64 / f64::from(candidate.weight);
    candidates[..choices].sort_by(|left, right| load(left).total_cmp(&load(right)));
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of that many instances are ejected after so many requests each, if every other one of the first's has failed.
    fn ejected_after(count: usize, requests: usize) -> Vec<usize> {
        let hosts: Vec<Host> = (0..count).map(|number| Host::parse(&format!("10.0.0.{number}"))).collect();
        let known = Instances::default();
        let instance_at = |host| known.get(&Candidate::at("api", host, DialPort::Mesh(20000)));
        let instances: Vec<Arc<Instance>> = hosts.iter().map(instance_at).collect();
        for request in 0..requests {
            for (number, instance) in instances.iter().enumerate() {
                if number == 0 && request % 2 == 0 {
                    known.note_failure(instance, "api", count, &PassiveHealthCheck::default());
                } else {
                    instance.note_success();
                }
            }
        }
        known.compare_success_rates();
        (0..count).filter(|number| instances[*number].is_ejected()).collect()
    }

    #[test]
    fn failures_add_up_though_the_instance_has_no_connection_between_them() {
        let host = Host::parse("10.0.0.1");
        let candidate = Candidate::at("api", &host, DialPort::Mesh(20000));
        let known = Instances::default();
        for _ in 0..5 {
            known.note_failure(&known.get(&candidate), "api", 2, &PassiveHealthCheck::default());
            known.tidy(Duration::ZERO);
        }
        assert!(known.get(&candidate).is_ejected());
    }

    #[test]
    fn least_request_takes_the_less_busy_of_two() {
        let hosts = ["10.0.0.1", "10.0.0.2"].map(Host::parse);
        let candidates = || hosts.each_ref().map(|host| Candidate::at("api", host, DialPort::Mesh(20000)));
        let known = Instances::default();
        let _busy = known.get(&candidates()[0]).begin_request();

        let load_balancer = serde_json::from_value(serde_json::json!({"Policy": "least_request"})).unwrap();
        for _ in 0..20 {
            let mut arranged = candidates();
            known.arrange(&mut arranged, &Preference { load_balancer: &load_balancer, hash: None, failed: None });
            assert_eq!(*arranged[0].host, hosts[1]);
        }
    }

    #[test]
    fn an_instance_that_fails_far_more_often_than_enough_others_is_ejected() {
        assert_eq!(ejected_after(5, 100), [0]);
        assert!(ejected_after(4, 100).is_empty());
        assert!(ejected_after(5, 99).is_empty());
    }
}
