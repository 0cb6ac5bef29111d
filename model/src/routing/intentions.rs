//! Who may connect, and which requests they may make.

use std::collections::BTreeSet;

use http::request::Parts;
use serde::Deserialize;
use serde_json::Value;

use super::{
    http_match::HttpMatch,
    jwt::{JwtProvider, JwtRule, Tokens},
    path,
};
use crate::{consul::peering, contract::trace::Decision, text::json::or_default};

/// The service that has called.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    service: String,
    /// This is empty for our own cluster. It has several if they share a trust domain, as federated datacenters do.
    peers: Vec<String>,
    name: String,
}

impl Source {
    pub fn local(service: &str) -> Self {
        Self { service: service.into(), peers: Vec::new(), name: service.into() }
    }

    /// Gives `None` without a peer.
    pub fn in_peers(service: &str, peers: Vec<String>) -> Option<Self> {
        Some(Self { service: service.into(), name: peering::qualified_name(service, peers.first()?), peers })
    }

    /// `peer` is empty for our own cluster.
    pub fn in_cluster(service: &str, peer: &str) -> Self {
        let peers = if peer.is_empty() { Vec::new() } else { vec![peer.into()] };
        Self::in_peers(service, peers).unwrap_or_else(|| Self::local(service))
    }

    /// The name for logs and metrics.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn service(&self) -> &str {
        &self.service
    }

    /// This is empty for our own cluster.
    pub fn peer(&self) -> &str {
        self.peers.first().map_or("", String::as_str)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Intention {
    source_name: String,
    #[serde(rename = "SourceNS")]
    source_namespace: String,
    source_partition: String,
    source_peer: String,
    source_sameness_group: String,
    destination_name: String,
    action: String,
    #[serde(deserialize_with = "or_default")]
    permissions: Vec<Permission>,
    #[serde(rename = "JWT")]
    jwt: Option<JwtRule>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
enum Permission {
    Checkable {
        allows: bool,
        conditions: HttpMatch,
        jwt: JwtRule,
    },
    /// This holds why the permission cannot be checked. Every request that gets as far as this one is denied.
    Uncheckable(String),
}

impl From<Value> for Permission {
    fn from(written: Value) -> Self {
        match (HttpMatch::parse(&written["HTTP"]), or_default(&written["JWT"])) {
            (Ok(conditions), Ok(jwt)) => Self::Checkable { allows: written["Action"] == "allow", conditions, jwt },
            (Err(cause), _) => Self::Uncheckable(cause),
            (_, Err(error)) => Self::Uncheckable(format!("its JWT rule cannot be read: {error}")),
        }
    }
}

impl Intention {
    pub fn denying(source: &str, peer: &str) -> Self {
        Self { source_name: source.into(), source_peer: peer.into(), action: "deny".into(), ..Self::default() }
    }

    pub fn judges_requests(&self) -> bool {
        !self.permissions.is_empty() || self.jwt.is_some()
    }

    /// A deny for every source is how a mesh moves to default deny without ACLs.
    fn is_wildcard_deny(&self) -> bool {
        self.source_name == "*" && self.action != "allow" && self.permissions.is_empty()
    }

    pub fn covers(&self, source: &Source) -> bool {
        // Namespaces and partitions other than the default belong to Consul Enterprise, and hold none of our callers.
        let is_local = |scope: &str| matches!(scope, "" | "default" | "*");
        // An intention without a peer covers only our own services, even with a wildcard.
        let is_of_its_cluster = if self.source_peer.is_empty() {
            source.peers.is_empty()
        } else {
            source.peers.contains(&self.source_peer)
        };
        (self.source_name == "*" || self.source_name == source.service)
            && is_local(&self.source_namespace)
            && is_local(&self.source_partition)
            && is_of_its_cluster
            && self.source_sameness_group.is_empty()
    }
}

/// The intentions toward one service, best match first, and what holds where none matches.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub intentions: Vec<Intention>,
    pub allow_by_default: bool,
    /// The entries of those among [`Self::named_jwt_providers`] that exist.
    pub jwt_providers: Vec<JwtProvider>,
    /// In audit mode, a call that only the default policy or a deny for every source would refuse is let in.
    pub is_audited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    ByIntention,
    ByDefault,
    ByPermission,
    NoPermissionMatches,
    AmbiguousPath,
    NoValidToken,
    NoKeys,
    /// The intention judges requests, and this call is not read as HTTP.
    NeedsLayerSeven,
    Uncheckable,
}

impl Denial {
    /// Whether `text` is the reason of a denial. Each of those speaks of an intention.
    pub fn is_reason(text: &str) -> bool {
        text.contains(" intention")
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::ByIntention => "an intention denies it",
            Self::ByDefault => "no intention allows it",
            Self::ByPermission => "a permission of its intention denies it",
            Self::NoPermissionMatches => "no permission of its intention allows it",
            Self::AmbiguousPath => {
                "its path hides a `..`, so the permissions of its intention cannot tell where it leads"
            }
            Self::NoValidToken => "its intention asks for a valid JWT with certain claims",
            Self::NoKeys => "its intention asks for a JWT of a provider whose keys this sidecar has not got",
            Self::NeedsLayerSeven => {
                "its intention has HTTP permissions or a JWT rule, which admit only HTTP requests to the registered port"
            }
            Self::Uncheckable => "[needs-dataplane] its intention has a permission that this sidecar cannot check",
        }
    }
}

/// Whether a verdict is that of audit mode.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Enforce,
    Audit,
}

impl Policy {
    fn mode(&self) -> Mode {
        if self.is_audited { Mode::Audit } else { Mode::Enforce }
    }

    fn best_for(&self, source: &Source, mode: Mode) -> Option<&Intention> {
        let counts = |intention: &Intention| mode == Mode::Enforce || !intention.is_wildcard_deny();
        self.intentions.iter().find(|intention| intention.covers(source) && counts(intention))
    }

    fn allows_by_default(&self, mode: Mode) -> bool {
        self.allow_by_default || mode == Mode::Audit
    }

    /// Whether `source` may send any bytes that it likes.
    pub fn admit(&self, source: &Source) -> Result<(), Denial> {
        self.admit_in(self.mode(), source)
    }

    fn admit_in(&self, mode: Mode, source: &Source) -> Result<(), Denial> {
        match self.best_for(source, mode) {
            Some(intention) if intention.judges_requests() => Err(Denial::NeedsLayerSeven),
            Some(intention) if intention.action == "allow" => Ok(()),
            Some(_) => Err(Denial::ByIntention),
            None if self.allows_by_default(mode) => Ok(()),
            None => Err(Denial::ByDefault),
        }
    }

    /// For a connection that is let in: why it would be refused without audit mode.
    pub fn would_deny(&self, source: &Source) -> Option<Denial> {
        if self.is_audited { self.admit_in(Mode::Enforce, source).err() } else { None }
    }

    /// The same for a request.
    pub fn would_deny_request(&self, source: &Source, request: &Parts, tokens: &Tokens) -> Option<Denial> {
        if self.is_audited { self.admit_request_in(Mode::Enforce, source, request, tokens).err() } else { None }
    }

    /// Whether an allow for `source` would override nothing but the default policy, an allow, or a deny for every source.
    pub fn is_safe_to_allow(&self, source: &Source) -> bool {
        self.admit_in(Mode::Audit, source).is_ok()
    }

    /// The verdict on one call, with the rule behind it. `request` is `None` for a call that is not read as HTTP.
    pub fn decide(&self, source: &Source, request: Option<&Parts>, tokens: &Tokens) -> Decision {
        let verdict_in = |mode| match request {
            Some(request) => self.admit_request_in(mode, source, request, tokens),
            None => self.admit_in(mode, source),
        };
        let denial = verdict_in(self.mode()).err();
        let is_audited = denial.is_none() && verdict_in(Mode::Enforce).is_err();
        // For a call that only audit mode lets in, the rule of interest is the one that would refuse it.
        let intention = self.best_for(source, if is_audited { Mode::Enforce } else { self.mode() });
        Decision {
            rule: intention.map_or_else(|| "the default policy".into(), |intention| intention.describe(request)),
            judges_requests: intention.is_some_and(Intention::judges_requests),
            denial: denial.map(|denial| denial.reason().into()),
            is_refused_otherwise: false,
            is_audited,
        }
    }

    /// Whether it depends on the request if `source` is let in.
    pub fn judges_requests_of(&self, source: &Source) -> bool {
        self.admit(source) == Err(Denial::NeedsLayerSeven)
    }

    /// Whether any call of `source` can be let in.
    pub fn may_admit(&self, source: &Source) -> bool {
        matches!(self.admit(source), Ok(()) | Err(Denial::NeedsLayerSeven))
    }

    /// The request's path must be normalised.
    pub fn admit_request(&self, source: &Source, request: &Parts, tokens: &Tokens) -> Result<(), Denial> {
        self.admit_request_in(self.mode(), source, request, tokens)
    }

    fn admit_request_in(&self, mode: Mode, source: &Source, request: &Parts, tokens: &Tokens) -> Result<(), Denial> {
        let Some(intention) = self.best_for(source, mode).filter(|intention| intention.judges_requests()) else {
            return self.admit_in(mode, source);
        };
        let path = request.uri.path();
        match intention.verdict(request, path, tokens) {
            // As in Envoy, a rule that does not apply leaves the decision to the default, and not to a lower intention.
            Err(Denial::NoPermissionMatches) if self.allows_by_default(mode) => {}
            // Audit mode does not stand in for a token.
            Err(Denial::NoValidToken) if self.allow_by_default => {}
            verdict => verdict?,
        }

        // Apps differ in what they make of `//admin` or `/admin%2Fusers`, and a deny or a JWT rule must hold for all.
        if !intention.permissions.is_empty() && (path.contains("//") || path.contains(['%', ';'])) {
            let lenient = path::lenient_reading(path).ok_or(Denial::AmbiguousPath)?;
            match intention.verdict(request, &lenient, tokens) {
                Err(Denial::NoPermissionMatches) => {}
                Err(Denial::NoValidToken) if self.allow_by_default => {}
                verdict => verdict?,
            }
        }
        Ok(())
    }

    pub fn named_jwt_providers(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        for intention in &self.intentions {
            names.extend(intention.jwt.iter().flat_map(JwtRule::providers));
            for permission in &intention.permissions {
                if let Permission::Checkable { jwt, .. } = permission {
                    names.extend(jwt.providers());
                }
            }
        }
        names
    }

    /// Why each permission that cannot be checked cannot be.
    pub fn uncheckable(&self) -> Vec<&str> {
        let mut causes = Vec::new();
        for permission in self.intentions.iter().flat_map(|intention| &intention.permissions) {
            if let Permission::Uncheckable(cause) = permission {
                causes.push(cause.as_str());
            }
        }
        causes
    }
}

impl Intention {
    /// The first permission whose conditions match decides, if its JWT rule holds. One that allows also needs the entry's own.
    fn verdict(&self, request: &Parts, path: &str, tokens: &Tokens) -> Result<(), Denial> {
        if self.permissions.is_empty() {
            return if self.action == "allow" { self.check_own_rule(tokens) } else { Err(Denial::ByIntention) };
        }
        match self.deciding_permission(request, path) {
            None => Err(Denial::NoPermissionMatches),
            Some((_, Permission::Uncheckable(_))) => Err(Denial::Uncheckable),
            Some((_, Permission::Checkable { allows, jwt, .. })) => {
                check_token(jwt, tokens)?;
                if *allows { self.check_own_rule(tokens) } else { Err(Denial::ByPermission) }
            }
        }
    }

    /// Gives the permission with its index.
    fn deciding_permission(&self, request: &Parts, path: &str) -> Option<(usize, &Permission)> {
        self.permissions.iter().enumerate().find(|(_, permission)| match permission {
            Permission::Checkable { allows: true, conditions, .. } => conditions.holds_with_path(request, path),
            Permission::Checkable { conditions, .. } => conditions.may_hold(request, path),
            Permission::Uncheckable(_) => true,
        })
    }

    fn describe(&self, request: Option<&Parts>) -> String {
        let intention = format!("the intention from {} to {}", self.source_name, self.destination_name);
        let Some(request) = request.filter(|_| !self.permissions.is_empty()) else { return intention };
        match self.deciding_permission(request, request.uri.path()) {
            Some((index, _)) => format!("permission {} of {intention}", index + 1),
            None => format!("the default policy, as no permission of {intention} matches"),
        }
    }

    fn check_own_rule(&self, tokens: &Tokens) -> Result<(), Denial> {
        self.jwt.as_ref().map_or(Ok(()), |rule| check_token(rule, tokens))
    }
}

fn check_token(rule: &JwtRule, tokens: &Tokens) -> Result<(), Denial> {
    match rule.holds(tokens) {
        Some(true) => Ok(()),
        Some(false) => Err(Denial::NoValidToken),
        None => Err(Denial::NoKeys),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_best_local_match_decides() {
        let intentions = json!([
            {"SourceName": "remote", "SourcePeer": "partner", "Action": "allow"},
            {"SourceName": "web", "SourceNS": "default", "Action": "allow", "Permissions": null},
            {"SourceName": "paths", "Permissions": [{"Action": "allow"}]},
            {"SourceName": "signed", "Action": "allow", "JWT": {"Providers": []}},
            {"SourceName": "*", "Action": "deny"},
        ]);
        let policy = Policy {
            intentions: serde_json::from_value(intentions).unwrap(),
            allow_by_default: true,
            ..Policy::default()
        };
        assert_eq!(policy.admit(&Source::local("web")), Ok(()));
        assert_eq!(["remote", "Web"].map(|source| policy.admit(&Source::local(source))), [Err(Denial::ByIntention); 2]);
        assert_eq!(
            ["paths", "signed"].map(|source| policy.admit(&Source::local(source))),
            [Err(Denial::NeedsLayerSeven); 2]
        );
        assert_eq!(Policy::default().admit(&Source::local("web")), Err(Denial::ByDefault));
    }

    #[test]
    fn a_peers_service_is_covered_only_by_an_intention_that_names_its_peer() {
        let intentions = json!([
            {"SourceName": "remote", "SourcePeer": "partner", "Action": "allow"},
            {"SourceName": "*", "Action": "allow"},
        ]);
        let policy = Policy { intentions: serde_json::from_value(intentions).unwrap(), ..Policy::default() };
        let verdict = |service, peer: &str| policy.admit(&Source::in_peers(service, vec![peer.into()]).unwrap());
        assert_eq!(verdict("remote", "partner"), Ok(()));
        assert_eq!([verdict("remote", "other"), verdict("web", "partner")], [Err(Denial::ByDefault); 2]);
    }
}
