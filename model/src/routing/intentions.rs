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
use crate::{consul::peering, text::json::or_default};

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

    /// The name for logs and metrics.
    pub fn name(&self) -> &str {
        &self.name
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

impl Policy {
    fn best_for(&self, source: &Source) -> Option<&Intention> {
        self.intentions.iter().find(|intention| intention.covers(source))
    }

    /// Whether `source` may send any bytes that it likes.
    pub fn admit(&self, source: &Source) -> Result<(), Denial> {
        match self.best_for(source) {
            Some(intention) if intention.judges_requests() => Err(Denial::NeedsLayerSeven),
            Some(intention) if intention.action == "allow" => Ok(()),
            Some(_) => Err(Denial::ByIntention),
            None if self.allow_by_default => Ok(()),
            None => Err(Denial::ByDefault),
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
        let Some(intention) = self.best_for(source).filter(|intention| intention.judges_requests()) else {
            return self.admit(source);
        };
        let path = request.uri.path();
        match intention.verdict(request, path, tokens) {
            // As in Envoy, a rule that does not apply leaves the decision to the default, and not to a lower intention.
            Err(Denial::NoPermissionMatches | Denial::NoValidToken) if self.allow_by_default => {}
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
        for permission in &self.permissions {
            let Permission::Checkable { allows, conditions, jwt } = permission else { return Err(Denial::Uncheckable) };
            let matches =
                if *allows { conditions.holds_with_path(request, path) } else { conditions.may_hold(request, path) };
            if matches {
                check_token(jwt, tokens)?;
                return if *allows { self.check_own_rule(tokens) } else { Err(Denial::ByPermission) };
            }
        }
        Err(Denial::NoPermissionMatches)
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
