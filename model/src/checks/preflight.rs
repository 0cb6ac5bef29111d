//! What a consul-k8s in the same cluster would do to us, and what a move from it changes.

pub mod hand_over;
mod settings;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
pub use settings::settings_differ;

use crate::{
    config::Config,
    finding::{Code, Finding},
    injection::decision,
    kubernetes::{Meta, selector::Selector, workload},
    text::json::items,
    text::quoting::{quoted, shell_word},
};

/// A dozen names show what is meant, and still fit on a line or two.
const MAX_LISTED: usize = 12;

fn listed<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let left_out = names.len().saturating_sub(MAX_LISTED);
    let mut shown: Vec<String> = names.take(MAX_LISTED).cloned().collect();
    if left_out > 0 {
        shown.push(format!("and {left_out} more"));
    }
    shown.join(", ")
}

/// The command line of one of consul-k8s's Deployments, which its chart writes as a shell script.
#[derive(Default)]
pub struct Component {
    path: String,
    words: Vec<String>,
    variables: BTreeMap<String, String>,
    ca_secret: Option<SecretKey>,
}

struct SecretKey {
    name: String,
    key: String,
}

/// The Secret from which their pods mount Consul's CA.
fn ca_secret(pod_spec: &Value) -> Option<SecretKey> {
    let volume = items(&pod_spec["volumes"]).iter().find(|volume| volume["name"] == "consul-ca-cert")?;
    let secret = &volume["secret"];
    let key = secret["items"][0]["key"].as_str().unwrap_or("tls.crt");
    Some(SecretKey { name: secret["secretName"].as_str()?.into(), key: key.into() })
}

impl Component {
    /// Gives `None` unless the Deployment runs that subcommand of consul-k8s, and has a replica.
    pub fn read(deployment: &Value, subcommand: &str) -> Option<Self> {
        let pod_spec = deployment.pointer("/spec/template/spec")?;
        let path = workload::read::<Meta>(deployment, "/metadata").ok()?.path();
        let mut this = Self { path, ca_secret: ca_secret(pod_spec), ..Self::default() };
        for container in items(&pod_spec["containers"]) {
            for part in items(&container["command"]).iter().chain(items(&container["args"])) {
                if let Some(text) = part.as_str()
                    && let Some(words) = shlex::split(text)
                {
                    this.words.extend(words);
                }
            }
            for variable in items(&container["env"]) {
                if let (Some(name), Some(text)) = (variable["name"].as_str(), variable["value"].as_str()) {
                    this.variables.insert(name.into(), text.into());
                }
            }
        }
        let runs_it = this.words.iter().any(|word| word == subcommand);
        (runs_it && deployment["spec"]["replicas"] != 0).then_some(this)
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    /// Every value that is given as `-name=value`.
    fn flag<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.words.iter().filter_map(move |word| {
            let (flag, value) = word.trim_start_matches('-').split_once('=')?;
            (flag == name).then_some(value)
        })
    }

    fn serves(&self, namespace: &str) -> bool {
        // An injector whose Deployment was not found may serve any namespace.
        let allows = self.words.is_empty()
            || self.flag("allow-k8s-namespace").any(|allowed| allowed == "*" || allowed == namespace);
        allows && !self.flag("deny-k8s-namespace").any(|denied| denied == namespace)
    }

    pub fn sync_node(&self) -> &str {
        self.flag("consul-node-name").next().unwrap_or("k8s-sync")
    }
}

/// The namespace selectors of consul-k8s's injectors in a MutatingWebhookConfiguration.
pub fn their_selectors(configuration: &Value) -> Vec<Selector> {
    let mut selectors = Vec::new();
    for webhook in items(&configuration["webhooks"]) {
        let name = webhook["name"].as_str().unwrap_or_default();
        if name.ends_with("connect-injector.consul.hashicorp.com")
            && let Ok(selector) = workload::read(webhook, "/namespaceSelector")
        {
            selectors.push(selector);
        }
    }
    selectors
}

pub fn injector_overlap<'a>(
    selectors: &[Selector],
    injector: &Component,
    namespaces: impl Iterator<Item = &'a Meta>,
    config: &Config,
) -> Option<Finding> {
    let has_both = |namespace: &&Meta| {
        let selects = |selector: &Selector| !selector.rules_out_namespace(&namespace.name, Some(namespace));
        decision::excluded_namespace(&namespace.name, config).is_none()
            && selects(&config.connect_inject.namespace_selector)
            && selectors.iter().any(selects)
            && injector.serves(&namespace.name)
    };
    let both: BTreeSet<String> = namespaces.filter(has_both).map(|namespace| namespace.name.clone()).collect();
    let example = both.first()?;
    let message = format!(
        "consul-k8s and Moorline both inject in: {}\nwhichever the API server calls first takes each pod",
        listed(both.iter())
    );
    let fix = format!(
        "set both charts' connectInject.namespaceSelector as in docs/migrating.md, and then move a namespace with:\n  \
         kubectl label namespace {} moorline.dev/injector=moorline",
        shell_word(example)
    );
    Some(Finding::new(Code::InjectorOverlap, message, fix))
}

/// Their sync removes, from any node, each instance that has its tag and the name of a Service that it syncs.
pub fn sync_overlap(sync: &Component, config: &Config) -> Option<Finding> {
    let tag = sync.flag("consul-k8s-tag").next().unwrap_or("k8s");
    let both_export = config.sync_catalog.exports() && sync.flag("to-consul").all(|on| on != "false");
    if !both_export || tag != config.sync_catalog.k8s_tag {
        return None;
    }
    let message =
        format!("consul-k8s's catalog sync {} removes every entry with the tag {}, ours too", sync.path, quoted(tag));
    let fix = "switch it off first, or give Moorline another syncCatalog.k8sTag";
    Some(Finding::new(Code::SyncOverlap, message, fix))
}

/// `theirs` are the names that consul-k8s has registered, `ours` those that Moorline would, and `all` Consul's now.
pub fn catalog_change(theirs: &BTreeSet<String>, ours: &BTreeSet<String>, all: &BTreeSet<String>) -> Option<Finding> {
    let added: Vec<&String> = ours.difference(all).collect();
    let taken_away: Vec<&String> = theirs.difference(ours).collect();
    if added.is_empty() && taken_away.is_empty() {
        return None;
    }
    let mut message = String::from("a move to Moorline changes the names in Consul:");
    if !added.is_empty() {
        message += &format!("\n  added: {}", listed(added.into_iter()));
    }
    if !taken_away.is_empty() {
        message += &format!("\n  taken away: {}", listed(taken_away.into_iter()));
    }
    let fix = "see that no caller, intention or DNS name needs those that go; connect-service keeps a name";
    Some(Finding::new(Code::CatalogChange, message, fix))
}
