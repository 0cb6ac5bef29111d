//! The init containers that run before connect-init, and so outside the mesh.

use std::collections::BTreeSet;

use super::{Reader, Settings};
use crate::{
    config::Config,
    contract::{
        keys,
        redirect::{Redirect, Span},
    },
    finding::{Code, Finding, Place},
    kubernetes::Pod,
    text::value,
};

/// Under a CNI plugin each of them can cost a rule, as an exclusion does.
const MAX_CONTAINERS: usize = 64;
/// Kubernetes takes no higher `runAsUser`.
const MAX_USER: i64 = i32::MAX as i64;

/// Gives how many containers the annotation names. Init containers run in their order, so these must be the first.
fn count(text: &str, pod: &Pod) -> Result<usize, String> {
    let names: BTreeSet<&str> = value::list(text).collect();
    let containers = &pod.spec.init_containers;
    let named = containers.iter().filter(|container| names.contains(container.name.as_str()));
    if names.len() > MAX_CONTAINERS || named.count() != names.len() {
        return Err(format!("up to {MAX_CONTAINERS} names of this pod's init containers"));
    }
    for container in &containers[..names.len()] {
        let name = &container.name;
        if !names.contains(name.as_str()) {
            return Err(format!(
                "the pod's first init containers, as they keep their order: name {name} too, or move it after them"
            ));
        }
        if container.is_native_sidecar() {
            return Err(format!(
                "only containers that end, but {name} runs on; to keep it outside the mesh, put its user id into {}",
                keys::EXCLUDE_UIDS
            ));
        }
    }
    Ok(names.len())
}

impl Reader<'_> {
    /// Sets `before_mesh`, and has a CNI plugin's rules pass those containers by.
    pub(super) fn before_mesh(&mut self, settings: &mut Settings, config: &Config) {
        let pod = self.pod;
        // Other webhooks may have added containers since.
        if pod.is_injected_by_us() {
            let is_named = pod.metadata.annotation(keys::BEFORE_MESH).is_some();
            let first_of_ours = pod.spec.init_containers.iter().position(|container| container.is_ours());
            settings.before_mesh = if is_named { first_of_ours.unwrap_or(0) } else { 0 };
            return;
        }
        settings.before_mesh = self.annotation(keys::BEFORE_MESH, |text| count(text, pod)).unwrap_or(0);
        if let Some(redirect) = &mut settings.redirect
            && config.connect_inject.cni.enabled
        {
            self.exempt_users(settings.before_mesh, redirect);
        }
    }

    /// A CNI plugin's rules precede every container, and tell one from another only by its user id.
    fn exempt_users(&mut self, count: usize, redirect: &mut Redirect) {
        let pod = self.pod;
        let (before, after) = pod.spec.init_containers.split_at(count);
        // A container that names no user most often runs as root.
        let users_in_the_mesh: BTreeSet<i64> =
            after.iter().chain(&pod.spec.containers).map(|container| pod.user_of(container).unwrap_or(0)).collect();

        for (index, container) in before.iter().enumerate() {
            match pod.user_of(container) {
                Some(user) if redirect.exempts_user(user) => {}
                Some(user @ 1..=MAX_USER) if !users_in_the_mesh.contains(&user) => {
                    redirect.users.push(Span { low: user as u32, high: user as u32 });
                }
                _ => self.findings.push(needs_its_own_user(&container.name, index)),
            }
        }
    }
}

fn needs_its_own_user(container: &str, index: usize) -> Finding {
    let message = format!(
        "container {container} is in {}, but the CNI plugin redirects the pod before any container runs, and can leave \
         out only a user id",
        keys::BEFORE_MESH
    );
    let fix = "give it an id that is not 0, and that no other container or image of the pod uses:\n  \
               securityContext: {runAsUser: 5998}";
    Finding::new(Code::InvalidPod, message, fix).at([Place::Pod(format!("/spec/initContainers/{index}"))])
}
