//! What Moorline's CNI plugin, its DaemonSet and the pods that rely on it hand to each other. A node can have another
//! release of the plugin than a pod was injected by, so these are stored formats.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use twox_hash::XxHash64;

use super::{injected_pod::OUTBOUND_PORT, redirect::Redirect};

/// The name of its binary on a node, of its folder there, and of its NetworkAttachmentDefinition.
pub const NAME: &str = "moorline-cni";
/// The versions of the CNI specification that it follows, oldest first. Earlier ones have no chains of plugins.
pub const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
/// With this capability a runtime gives a plugin the pod's annotations.
pub const ANNOTATIONS_CAPABILITY: &str = "io.kubernetes.cri.pod-annotations";

/// The argument with which connect-init holds a pod back until it has its rules.
pub const AWAIT_ARGUMENT: &str = "await-redirect";

/// A pod's redirect rules, as the very text that the webhook has written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rules {
    pub redirect: Redirect,
    text: String,
}

impl Rules {
    /// Nothing listens here, and only these rules bring a connection from here to the sidecar's port. The address follows
    /// from their text, and they are written in one transaction. So one connection shows that a pod has all its rules
    /// and no others, whatever it excludes, and no packet leaves the pod for that.
    pub fn test_address(&self) -> SocketAddr {
        let [second, third, fourth, ..] = XxHash64::oneshot(0, self.text.as_bytes()).to_be_bytes();
        // This keeps clear of 127.0.0.1 and of the broadcast address.
        SocketAddr::new(Ipv4Addr::new(127, 1 + second % 254, third, fourth).into(), OUTBOUND_PORT)
    }
}

impl FromStr for Rules {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self { redirect: serde_json::from_str(text)?, text: text.into() })
    }
}

impl TryFrom<String> for Rules {
    type Error = serde_json::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Rules> for String {
    fn from(rules: Rules) -> Self {
        rules.text
    }
}

/// The DaemonSet leaves this in a file for each pod of its node, for a runtime that hands no annotations to a plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodRules {
    pub rules: Rules,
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
