//! Other webhooks that add containers to a pod, and get in the way of ours.

use crate::{
    contract::{keys, redirect::Redirect},
    finding::{Code, Finding, Place},
    identity::Candidate,
    kubernetes::Meta,
    text::value,
};

/// An annotation or a label with which a pod or its namespace asks for a mesh that redirects its traffic too.
struct Switch {
    key: &'static str,
    /// The values that turn it on. If there are none, any value does.
    on: &'static [&'static str],
    /// The keys and values with which a pod or its namespace stays out of that mesh all the same.
    unless: &'static [(&'static str, &'static str)],
}

/// Istio reads this label only on namespaces.
const ISTIO_INJECTION: &str = "istio-injection";
const ISTIO_OFF: &[(&str, &str)] = &[("sidecar.istio.io/inject", "false"), (ISTIO_INJECTION, "disabled")];
const OTHER_MESHES: [Switch; 6] = [
    Switch { key: "sidecar.istio.io/inject", on: &["true"], unless: ISTIO_OFF },
    Switch { key: ISTIO_INJECTION, on: &["enabled"], unless: ISTIO_OFF },
    Switch { key: "istio.io/rev", on: &[], unless: ISTIO_OFF },
    Switch { key: "istio.io/dataplane-mode", on: &["ambient"], unless: &[] },
    Switch { key: keys::LINKERD_INJECT, on: &["enabled", "ingress"], unless: &[] },
    Switch { key: "kuma.io/sidecar-injection", on: &["enabled", "true"], unless: &[] },
];
const VAULT_INIT_FIRST: &str = "vault.hashicorp.com/agent-init-first";
const VAULT_USER: &str = "vault.hashicorp.com/agent-run-as-user";
const VAULT_SAME_USER: &str = "vault.hashicorp.com/agent-run-as-same-user";
const VAULTS_DEFAULT_USER: i64 = 100;

fn label_or_annotation<'a>(meta: &'a Meta, key: &str) -> Option<&'a str> {
    meta.label(key).or(meta.annotation(key))
}

/// The value that another mesh reads on the pod itself.
fn value_on_pod<'a>(pod: &'a Meta, key: &str) -> Option<&'a str> {
    if key == ISTIO_INJECTION { None } else { label_or_annotation(pod, key) }
}

/// A pod's own value overrides its namespace's.
fn value_for<'a>(pod: &'a Meta, namespace: Option<&'a Meta>, key: &str) -> Option<&'a str> {
    match value_on_pod(pod, key) {
        Some(own) => Some(own),
        None => label_or_annotation(namespace?, key),
    }
}

impl Switch {
    fn is_on(&self, pod: &Meta, namespace: Option<&Meta>) -> bool {
        let Some(value) = value_for(pod, namespace, self.key) else { return false };
        let asks = self.on.is_empty() || self.on.contains(&value);
        let stays_out = self.unless.iter().any(|&(key, off)| value_for(pod, namespace, key) == Some(off));
        asks && !stays_out
    }
}

pub(crate) fn other_mesh(Candidate { pod, settings, .. }: &Candidate<'_>, namespace: Option<&Meta>) -> Option<Finding> {
    // A pod that is not redirected leaves its traffic to the other mesh.
    settings.redirect.as_ref()?;
    let key = OTHER_MESHES.iter().find(|switch| switch.is_on(&pod.metadata, namespace))?.key;

    let (source, place) = match namespace {
        Some(namespace) if value_on_pod(&pod.metadata, key).is_none() => {
            (format!("{key} on namespace {}", namespace.name), Place::object("Namespace", namespace, "/metadata"))
        }
        _ => (key.to_owned(), Place::annotation(key)),
    };
    let message = format!("{source} asks for a second mesh, and two sidecars cannot both take this pod's traffic");
    let fix = format!("remove it, or keep the pod out of this mesh:\n  {}: \"false\"", keys::INJECT);
    Some(Finding::new(Code::OtherInjector, message, fix).at([place]))
}

/// Vault's webhook may put its init container before ours. With our own rules that is harmless, as they come later.
pub(super) fn vault_before_the_sidecar(
    Candidate { pod, config, .. }: &Candidate<'_>,
    redirect: &Redirect,
) -> Option<Finding> {
    let meta = &pod.metadata;
    let is_true = |key| meta.annotation(key).is_some_and(|text| value::boolean(text) == Ok(true));
    let chosen_user = if is_true(VAULT_SAME_USER) {
        pod.spec.containers.first().and_then(|app| pod.user_of(app))
    } else {
        meta.annotation(VAULT_USER).and_then(|user| user.parse().ok())
    };
    let user = chosen_user.unwrap_or(VAULTS_DEFAULT_USER);
    let comes_first = is_true(VAULT_INIT_FIRST);
    if !comes_first || !config.connect_inject.cni.enabled || redirect.exempts_user(user) {
        return None;
    }
    let message = format!(
        "{VAULT_INIT_FIRST} starts Vault's agent before the sidecar, to which the CNI plugin sends its calls, so the pod \
         would wait for ever"
    );
    let fix = format!(
        "remove that annotation,\nor let whatever runs as the agent's user call anything, with no mTLS, by adding it to:\n  {}: \"{user}\"",
        keys::EXCLUDE_UIDS
    );
    Some(Finding::new(Code::OtherInjector, message, fix).at([Place::annotation(VAULT_INIT_FIRST)]))
}
