//! The node's pods that rely on the plugin, and the files that tell the plugin their rules.

use std::{
    collections::HashMap,
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
};

use moorline_cluster::Change;
use moorline_model::{
    annotations::own_cni,
    contract::cni_plugin::{self, PodRules},
};
use serde_json::Value;

use crate::files;

pub(crate) struct MeshedPod {
    /// As `namespace/name`.
    pub path: String,
    pub rules: PodRules,
    /// Whether connect-init's test of its rules is running.
    pub is_waiting: bool,
}

pub(crate) struct Pods {
    pub by_uid: HashMap<String, MeshedPod>,
    folder: PathBuf,
    /// The name server of the cluster's DNS, as this node gives it to pods.
    cluster_dns: Option<IpAddr>,
}

impl Pods {
    pub fn new(folder: PathBuf, cluster_dns: Option<IpAddr>) -> Self {
        Self { by_uid: HashMap::new(), folder, cluster_dns }
    }

    pub fn apply(&mut self, change: Change<Value>) -> anyhow::Result<()> {
        let field = |pod: &Value, name: &str| pod["metadata"][name].as_str().unwrap_or_default().to_owned();
        match change {
            Change::Put(pod) => {
                let Some(rules) = own_cni::rules_in_spec(&pod) else { return Ok(()) };
                let rules = PodRules { rules, name_server: own_cni::expected_name_server(&pod, self.cluster_dns) };
                let written = write_rules(&self.folder, &field(&pod, "uid"), &rules);
                let path = format!("{}/{}", field(&pod, "namespace"), field(&pod, "name"));
                self.by_uid
                    .insert(field(&pod, "uid"), MeshedPod { path, rules, is_waiting: own_cni::is_waiting(&pod) });
                written
            }
            Change::Gone(pod) => {
                self.by_uid.remove(&field(&pod, "uid"));
                cni_plugin::rules_file(&self.folder, &field(&pod, "uid")).map_or(Ok(()), |file| files::remove(&file))
            }
            Change::Listed(uids) => {
                self.by_uid.retain(|uid, _| uids.contains(uid));
                // These are of pods that have gone while we were away.
                for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
                    if !uids.contains(&*entry.file_name().to_string_lossy()) {
                        files::remove(&entry.path())?;
                    }
                }
                Ok(())
            }
        }
    }
}

fn write_rules(folder: &Path, pod_uid: &str, rules: &PodRules) -> anyhow::Result<()> {
    let Some(file) = cni_plugin::rules_file(folder, pod_uid) else { return Ok(()) };
    let content = serde_json::to_vec(rules)?;
    if fs::read(&file).is_ok_and(|found| found == content) {
        return Ok(());
    }
    fs::create_dir_all(folder)?;
    files::replace(&file, &content, 0o600)
}
