//! The lab's first node, as its administrator sees it.

use std::{collections::BTreeMap, fs, path::PathBuf, process::Command};

use moorline_tests::*;
use serde_json::Value;

pub fn folder(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("LAB_DIR").unwrap()).join(name)
}

pub fn configuration() -> PathBuf {
    folder("cni/lab.conflist")
}

pub fn plugin() -> PathBuf {
    folder("cni-bin/moorline-cni")
}

pub fn names_the_plugin() -> bool {
    fs::read_to_string(configuration()).unwrap().contains("moorline-cni")
}

/// Each name in the two folders, with the content of the configurations.
pub fn files() -> BTreeMap<PathBuf, String> {
    let mut files = BTreeMap::new();
    for entry in ["cni", "cni-bin"].into_iter().flat_map(|name| fs::read_dir(folder(name)).unwrap()) {
        let path = entry.unwrap().path();
        let content = if path.starts_with(folder("cni")) { fs::read_to_string(&path).ok() } else { None };
        files.insert(path, content.unwrap_or_default());
    }
    files
}

/// The ids of the running containers that have these labels.
fn running(labels: &str) -> Vec<String> {
    let tasks = run(Command::new("ctr").args(["tasks", "list"]));
    let containers = run(Command::new("ctr").args(["containers", "list", "--quiet", labels]));
    let runs = |id: &&str| tasks.lines().any(|task| task.starts_with(id) && task.contains("RUNNING"));
    containers.lines().filter(runs).map(String::from).collect()
}

/// The running containers of a pod. Its sandbox is one of them.
pub fn containers_of(pod: &str) -> Vec<String> {
    running(&format!(r#"labels."io.kubernetes.pod.name"=={pod}"#))
}

/// Ends a pod's sandbox and its containers at one blow, as a reboot does. The kubelet then makes a new sandbox.
pub fn pull_the_plug_on(pod: &str) {
    for id in containers_of(pod) {
        output(Command::new("ctr").args(["tasks", "kill", "--signal=KILL", &id]), "");
    }
}

/// The nftables rules of a running pod.
pub fn rules_of(pod: &str) -> String {
    let sandbox =
        running(&format!(r#"labels."io.kubernetes.pod.name"=={pod},labels."io.cri-containerd.kind"==sandbox"#));
    let info: Value =
        serde_json::from_str(&run(Command::new("ctr").args(["containers", "info", &sandbox[0]]))).unwrap();
    let namespaces = items(&info["Spec"]["linux"]["namespaces"]);
    let network = namespaces.iter().find(|namespace| namespace["type"] == "network").unwrap();
    let init = fs::read_to_string(folder("init.pid")).unwrap();
    let enter = format!("--net={}", text(&network["path"]));
    run(Command::new("nsenter").args([
        "--mount",
        "--pid",
        "--target",
        init.trim(),
        "nsenter",
        &enter,
        "nft",
        "list",
        "ruleset",
    ]))
}
