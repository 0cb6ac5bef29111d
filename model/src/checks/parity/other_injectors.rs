//! Other webhooks that add containers to a pod, and get in the way of ours.

use crate::{
    contract::{keys, redirect::Redirect},
    finding::{Code, Finding, Place},
    identity::Candidate,
    text::value,
};

/// The annotations and labels with which a pod asks for a mesh that redirects its traffic too.
const OTHER_MESHES: [(&str, &str); 4] = [
    ("sidecar.istio.io/inject", "true"),
    ("linkerd.io/inject", "enabled"),
    ("linkerd.io/inject", "ingress"),
    ("kuma.io/sidecar-injection", "enabled"),
];
const VAULT_INIT_FIRST: &str = "vault.hashicorp.com/agent-init-first";
const VAULT_USER: &str = "vault.hashicorp.com/agent-run-as-user";
const VAULTS_DEFAULT_USER: i64 = 100;

pub(super) fn other_mesh(Candidate { pod, .. }: &Candidate<'_>) -> Option<Finding> {
    let meta = &pod.metadata;
    let (key, _) =
        OTHER_MESHES.into_iter().find(|&(key, on)| meta.annotation(key) == Some(on) || meta.label(key) == Some(on))?;
    let message = format!("{key} asks for a second mesh, and two sidecars cannot both take this pod's traffic");
    let fix = format!("remove it, or keep the pod out of this mesh:\n  {}: \"false\"", keys::INJECT);
    Some(Finding::new(Code::OtherInjector, message, fix).at([Place::annotation(key)]))
}

/// Vault's webhook may put its init container before ours. With our own rules that is harmless, as they come later.
pub(super) fn vault_before_the_sidecar(
    Candidate { pod, config, .. }: &Candidate<'_>,
    redirect: &Redirect,
) -> Option<Finding> {
    let meta = &pod.metadata;
    let user = meta.annotation(VAULT_USER).and_then(|user| user.parse().ok()).unwrap_or(VAULTS_DEFAULT_USER);
    let comes_first = meta.annotation(VAULT_INIT_FIRST).is_some_and(|text| value::boolean(text) == Ok(true));
    if !comes_first || !config.connect_inject.cni.enabled || redirect.exempts_user(user) {
        return None;
    }
    let message = format!(
        "{VAULT_INIT_FIRST} starts Vault's agent before the sidecar, to which the CNI plugin sends its calls, so the pod \
         would wait for ever"
    );
    let fix = format!(
        "remove that annotation,\nor let the agent's user call anything, with no mTLS, by adding it to:\n  {}: \"{user}\"",
        keys::EXCLUDE_UIDS
    );
    Some(Finding::new(Code::OtherInjector, message, fix).at([Place::annotation(VAULT_INIT_FIRST)]))
}
