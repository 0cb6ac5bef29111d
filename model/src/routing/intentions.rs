//! Who may connect, and which requests they may make.

use http::request::Parts;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{http_match::HttpMatch, path};
use crate::text::json::or_default;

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
    jwt: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
enum Permission {
    Allow(HttpMatch),
    Deny(HttpMatch),
    /// This holds why the permission cannot be checked. Every request that gets as far as this one is denied.
    Uncheckable(String),
}

impl From<Value> for Permission {
    fn from(written: Value) -> Self {
        if !written["JWT"].is_null() {
            return Self::Uncheckable("it has a JWT rule".into());
        }
        match HttpMatch::parse(&written["HTTP"]) {
            Ok(conditions) if written["Action"] == "allow" => Self::Allow(conditions),
            Ok(conditions) => Self::Deny(conditions),
            Err(cause) => Self::Uncheckable(cause),
        }
    }
}

impl Intention {
    pub fn denying(source: &str) -> Self {
        Self { source_name: source.into(), action: "deny".into(), ..Self::default() }
    }

    pub fn judges_requests(&self) -> bool {
        !self.permissions.is_empty() || self.jwt.is_some()
    }

    pub fn covers(&self, source: &str) -> bool {
        // Namespaces and partitions other than the default belong to Consul Enterprise, and hold none of our callers.
        let is_local = |scope: &str| matches!(scope, "" | "default" | "*");
        (self.source_name == "*" || self.source_name == source)
            && is_local(&self.source_namespace)
            && is_local(&self.source_partition)
            && self.source_peer.is_empty()
            && self.source_sameness_group.is_empty()
    }
}

/// The intentions toward one service, best match first, and what holds where none matches.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub intentions: Vec<Intention>,
    pub allow_by_default: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    ByIntention,
    ByDefault,
    ByPermission,
    NoPermissionMatches,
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
            Self::NeedsLayerSeven => {
                "its intention has HTTP permissions or a JWT rule, which admit only HTTP requests to the registered port"
            }
            Self::Uncheckable => {
                "[needs-dataplane] its intention has a JWT rule, or a permission that this sidecar cannot check"
            }
        }
    }
}

impl Policy {
    fn best_for(&self, source: &str) -> Option<&Intention> {
        self.intentions.iter().find(|intention| intention.covers(source))
    }

    /// Whether `source` may send any bytes that it likes.
    pub fn admit(&self, source: &str) -> Result<(), Denial> {
        match self.best_for(source) {
            Some(intention) if intention.judges_requests() => Err(Denial::NeedsLayerSeven),
            Some(intention) if intention.action == "allow" => Ok(()),
            Some(_) => Err(Denial::ByIntention),
            None if self.allow_by_default => Ok(()),
            None => Err(Denial::ByDefault),
        }
    }

    /// Whether it depends on the request if `source` is let in.
    pub fn judges_requests_of(&self, source: &str) -> bool {
        self.admit(source) == Err(Denial::NeedsLayerSeven)
    }

    /// The request's path must be normalised.
    pub fn admit_request(&self, source: &str, request: &Parts) -> Result<(), Denial> {
        let Some(intention) = self.best_for(source).filter(|_| self.judges_requests_of(source)) else {
            return self.admit(source);
        };
        if intention.jwt.is_some() {
            return Err(Denial::Uncheckable);
        }
        let path = request.uri.path();
        let verdict = intention.first_match(request, path);
        verdict.unwrap_or(if self.allow_by_default { Ok(()) } else { Err(Denial::NoPermissionMatches) })?;

        // Apps differ in what they make of `//admin` or `/public/..%2Fadmin`, and a deny must hold for all of them.
        if path.contains("//") || path.contains(['%', ';']) {
            return intention.first_match(request, &path::lenient_reading(path)).unwrap_or(Ok(()));
        }
        Ok(())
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
    /// What the first permission that matches says, if one does.
    fn first_match(&self, request: &Parts, path: &str) -> Option<Result<(), Denial>> {
        for permission in &self.permissions {
            match permission {
                Permission::Allow(conditions) if conditions.holds_with_path(request, path) => return Some(Ok(())),
                Permission::Deny(conditions) if conditions.may_hold(request, path) => {
                    return Some(Err(Denial::ByPermission));
                }
                Permission::Uncheckable(_) => return Some(Err(Denial::Uncheckable)),
                Permission::Allow(_) | Permission::Deny(_) => {}
            }
        }
        None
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
        let policy = Policy { intentions: serde_json::from_value(intentions).unwrap(), allow_by_default: true };
        assert_eq!(policy.admit("web"), Ok(()));
        assert_eq!(["remote", "Web"].map(|source| policy.admit(source)), [Err(Denial::ByIntention); 2]);
        assert_eq!(["paths", "signed"].map(|source| policy.admit(source)), [Err(Denial::NeedsLayerSeven); 2]);
        assert_eq!(Policy::default().admit("web"), Err(Denial::ByDefault));
    }
}
