//! What Moorline's CNI plugin, its DaemonSet and the pods that rely on it hand to each other. A node can have another
//! release of the plugin than a pod was injected by, so these are stored formats.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddrV4},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{injected_pod::OUTBOUND_PORT, redirect::Redirect};

/// The name of its binary on a node, of its folder there, and of its NetworkAttachmentDefinition.
pub const NAME: &str = "moorline-cni";
/// The versions of the CNI specification that it follows, oldest first. Earlier ones have no chains of plugins.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
/// With this capability a runtime gives a plugin the pod's annotations.
pub const ANNOTATIONS_CAPABILITY: &str = "io.kubernetes.cri.pod-annotations";

/// The argument with which connect-init holds a pod back until it has its rules.
pub const AWAIT_ARGUMENT: &str = "await-redirect";
/// Nothing listens here, and only our rules bring a connection from here to the sidecar's port. They are written in one
/// transaction, so this one shows them all, whatever the pod excludes, and no packet leaves the pod for the test.
pub const TEST_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(127, 0, 0, 2), OUTBOUND_PORT);

/// The DaemonSet leaves this in a file for each pod of its node, for a runtime that hands no annotations to a plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodRules {
    pub redirect: Redirect,
    /// The pod's first name server, where that can be told before the pod runs.
    pub name_server: Option<IpAddr>,
}

/// Gives `None` for text that is no pod's UID.
pub fn rules_file(folder: &Path, pod_uid: &str) -> Option<PathBuf> {
    let is_uid = !pod_uid.is_empty() && pod_uid.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    is_uid.then(|| folder.join(pod_uid))
}

/// The plugin's entry in a network's configuration. `rules_folder` is a path on the node.
pub fn config(rules_folder: &Path) -> Value {
    json!({"type": NAME, "rulesDir": rules_folder, "capabilities": {ANNOTATIONS_CAPABILITY: true, "dns": true}})
}
