//! Who may connect, judged at layer 4.

use serde::{Deserialize, de::IgnoredAny};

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
    permissions: Vec<IgnoredAny>,
    #[serde(rename = "JWT")]
    jwt: Option<IgnoredAny>,
}

impl Intention {
    pub fn denying(source: &str) -> Self {
        Self { source_name: source.into(), action: "deny".into(), ..Self::default() }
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
    NeedsLayerSeven,
}

impl Denial {
    pub fn reason(self) -> &'static str {
        match self {
            Self::ByIntention => "an intention denies it",
            Self::ByDefault => "no intention allows it",
            Self::NeedsLayerSeven => {
                "[needs-dataplane] its intention has HTTP permissions or a JWT rule, which layer 4 cannot check"
            }
        }
    }
}

impl Policy {
    pub fn admit(&self, source: &str) -> Result<(), Denial> {
        match self.intentions.iter().find(|intention| intention.covers(source)) {
            Some(intention) if !intention.permissions.is_empty() || intention.jwt.is_some() => {
                Err(Denial::NeedsLayerSeven)
            }
            Some(intention) if intention.action == "allow" => Ok(()),
            Some(_) => Err(Denial::ByIntention),
            None if self.allow_by_default => Ok(()),
            None => Err(Denial::ByDefault),
        }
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
