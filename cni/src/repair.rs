//! Writes the rules of a pod that the plugin has missed, into its running sandbox.
//!
//! The way to its network is through the process that waits there. Any container can start a process of that name, so the
//! kernel says which pod a process is of, and the API server which rules that pod has.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Read,
    net::IpAddr,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use moorline_model::contract::cni_plugin::AWAIT_ARGUMENT;
use moorline_netfilter::PodNetwork;
use rustix::fs::OFlags;

use crate::pods::MeshedPod;

/// Kubernetes allows a pod's search list 2,048 letters, and the rest of the file is shorter.
const MAX_RESOLV_CONF: u64 = 8192;

/// Gives each pod that was found waiting, and how its repair went.
pub(crate) fn repair_waiting(pods: &HashMap<String, MeshedPod>) -> Vec<(&MeshedPod, anyhow::Result<()>)> {
    let waiting: Vec<(&String, &MeshedPod)> = pods.iter().filter(|(_, pod)| pod.is_waiting).collect();
    let mut outcomes = Vec::new();
    if waiting.is_empty() {
        return outcomes;
    }
    for process in waiting_processes() {
        // The network is opened first, so that it cannot be that of a later process with the same id.
        let Ok(network) = PodNetwork::open(&process.join("ns/net")) else { continue };
        let cgroups = fs::read_to_string(process.join("cgroup")).unwrap_or_default();
        if let Some((_, pod)) = waiting.iter().find(|(uid, _)| pod_uid_in(&cgroups).as_ref() == Some(uid)) {
            outcomes.push((*pod, network.write_rules(&pod.rules.rules, name_server_of(&process))));
        }
    }
    outcomes
}

/// The folders in `/proc` of the node's processes that have this short name.
pub(crate) fn processes_named(name: &str) -> impl Iterator<Item = PathBuf> {
    let all = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    all.filter(move |process| fs::read_to_string(process.join("comm")).is_ok_and(|found| found.trim_end() == name))
}

fn waiting_processes() -> impl Iterator<Item = PathBuf> {
    let command_line = format!("/bin/connect-init\0{AWAIT_ARGUMENT}\0");
    processes_named("connect-init")
        .filter(move |process| fs::read_to_string(process.join("cmdline")).is_ok_and(|found| found == command_line))
}

/// The kubelet names a pod's cgroup `podUID`, or under systemd `…-podUID.slice` with underscores in the UID. A container may
/// be able to make cgroups below its own, so the first such name counts.
fn pod_uid_in(cgroups: &str) -> Option<String> {
    const UID_LENGTH: usize = 36;
    cgroups.split(['/', '\n']).find_map(|name| {
        let (_, uid) = name.trim_end_matches(".slice").rsplit_once("pod")?;
        (uid.len() == UID_LENGTH).then(|| uid.replace('_', "-"))
    })
}

/// The file is the container's, which could have made it a pipe or a link.
fn name_server_of(process: &Path) -> Option<IpAddr> {
    let path = process.join("root/etc/resolv.conf");
    if !path.symlink_metadata().ok()?.is_file() {
        return None;
    }
    let flags = (OFlags::NONBLOCK | OFlags::NOFOLLOW).bits().cast_signed();
    let mut text = String::new();
    File::options()
        .read(true)
        .custom_flags(flags)
        .open(path)
        .ok()?
        .take(MAX_RESOLV_CONF)
        .read_to_string(&mut text)
        .ok()?;
    moorline_process::env::first_name_server(&text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_known_by_the_first_cgroup_that_is_named_after_one() {
        const UID: &str = "0b5c1f9e-8a54-4c0f-9d3e-2f6a7b8c9d0e";
        let escaped = UID.replace('-', "_");
        for cgroups in [
            format!("12:memory:/kubepods/burstable/pod{UID}/4f2a\n0::/\n"),
            format!(
                "0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{escaped}.slice/crio-4f2a.scope\n"
            ),
            format!("0::/../../pod{UID}/4f2a/pod11111111-1111-1111-1111-111111111111\n"),
        ] {
            assert_eq!(pod_uid_in(&cgroups).as_deref(), Some(UID), "{cgroups}");
        }
        assert_eq!(pod_uid_in("0::/system.slice/podman.service\n"), None);
    }
}
