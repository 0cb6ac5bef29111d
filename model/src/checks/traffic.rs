//! Who has called whom, from the counts of many sidecars.

pub mod intentions;

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    net::IpAddr,
};

use super::call::name_of;
use crate::{
    consul::peering,
    contract::traffic::{Calls, Counts, Ends, Failure, Traffic},
    identity::Identity,
    kubernetes::Pod,
};

/// What one pod's sidecar has answered.
pub struct Report<'a> {
    pub pod: &'a Pod,
    pub traffic: Traffic,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    /// A Consul service. One of a cluster peer has that peer in its name.
    Service(String),
    /// A caller without mTLS, or a destination outside the mesh.
    Outside(String),
}

/// All the calls from one node to another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Edge {
    /// These count from each sidecar's start.
    pub total: Counts,
    /// The recent calls a second.
    pub rate: f64,
    pub last_failure: Option<Failure>,
}

impl fmt::Display for Node {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Service(name) | Self::Outside(name)) = self;
        name.fmt(formatter)
    }
}

impl Report<'_> {
    /// A pod could claim to be any service, so it is believed only about the names that the controller has given it.
    fn is_service(&self, name: &str) -> bool {
        Identity::recorded(self.pod).is_some_and(|identity| identity.services.iter().any(|own| *own.name == *name))
    }
}

impl Edge {
    fn add(&mut self, calls: &Calls, recent_seconds: u64) {
        self.total += calls.total;
        self.rate += calls.recent.calls() as f64 / recent_seconds.max(1) as f64;
        if let Some(failure) = &calls.last_failure
            && self.last_failure.as_ref().is_none_or(|other| failure.seconds_ago < other.seconds_ago)
        {
            self.last_failure = Some(failure.clone());
        }
    }

    /// Both ends count the same calls, and either may have pods that are younger or were not asked. So the end that has
    /// seen more is taken.
    fn of_both_ends(at_caller: Self, at_callee: Self) -> Self {
        let (caller, callee) = (at_caller.total, at_callee.total);
        // To the caller, a connection that the callee has denied looks like any other that was reset.
        let denied_unseen = callee.denied.saturating_sub(caller.denied);
        let total = Counts {
            errors: callee.errors.max(caller.errors.saturating_sub(denied_unseen)),
            denied: callee.denied.max(caller.denied),
            audited: callee.audited,
            ..if caller.calls() > callee.calls() { caller } else { callee }
        };
        Self {
            total,
            rate: at_caller.rate.max(at_callee.rate),
            last_failure: at_callee.last_failure.or(at_caller.last_failure),
        }
    }
}

/// The edges by their caller and their callee. `owners` names the pods and Services behind addresses.
pub fn edges(reports: &[Report<'_>], owners: &HashMap<IpAddr, String>) -> BTreeMap<(Node, Node), Edge> {
    let describe = |address: IpAddr, written: String| match owners.get(&address) {
        Some(owner) => Node::Outside(format!("{owner} at {written}")),
        None => Node::Outside(written),
    };
    // Each edge is kept as its callers see it, and as its callees do.
    let mut seen = BTreeMap::<(Node, Node), (Edge, Edge)>::new();
    for report in reports {
        let own = Node::Service(name_of(report.pod).unwrap_or_else(|| report.pod.metadata.path()));
        for calls in report.traffic.calls.iter().filter(|calls| calls.total.calls() > 0) {
            let edge = match &calls.ends {
                Ends::FromService { service, .. } | Ends::FromAddress { service, .. }
                    if !report.is_service(service) =>
                {
                    continue;
                }
                Ends::FromService { caller, peer, service } => {
                    let caller = if peer.is_empty() { caller.clone() } else { peering::qualified_name(caller, peer) };
                    &mut seen.entry((Node::Service(caller), Node::Service(service.clone()))).or_default().1
                }
                Ends::FromAddress { caller, service } => {
                    &mut seen
                        .entry((describe(*caller, caller.to_string()), Node::Service(service.clone())))
                        .or_default()
                        .1
                }
                Ends::ToService(callee) => &mut seen.entry((own.clone(), Node::Service(callee.clone()))).or_default().0,
                Ends::ToAddress(callee) => {
                    &mut seen.entry((own.clone(), describe(callee.ip(), callee.to_string()))).or_default().0
                }
            };
            edge.add(calls, report.traffic.recent_seconds);
        }
    }
    seen.into_iter().map(|(ends, (at_caller, at_callee))| (ends, Edge::of_both_ends(at_caller, at_callee))).collect()
}

/// A span of time in its largest two units, such as `3 h 20 min`.
pub fn span(seconds: u64) -> String {
    let (minutes, hours, days) = (seconds / 60, seconds / 3600, seconds / 86400);
    if days > 0 {
        format!("{days} d {} h", hours % 24)
    } else if hours > 0 {
        format!("{hours} h {} min", minutes % 60)
    } else if minutes > 0 {
        format!("{minutes} min {} s", seconds % 60)
    } else {
        format!("{seconds} s")
    }
}
