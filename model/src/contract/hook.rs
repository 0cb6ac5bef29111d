//! A pod's `httpGet` lifecycle hooks, as the webhook describes them to the sidecar.

use serde::{Deserialize, Serialize};

use super::probe::HttpGet;

/// The kubelet calls the sidecar on this port, at the path `/INDEX`. Only a pod with such hooks listens there.
pub const PORT: u16 = 20700;
/// Anyone can reach that port, and a hook may stop the app. So a request must have the pod's token in this header.
pub const TOKEN_HEADER: &str = "moorline-hook-token";

/// The sidecar reads this from its environment, as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hooks {
    pub token: String,
    pub hooks: Vec<Hook>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hook {
    /// The app's port.
    pub port: u16,
    pub request: HttpGet,
}
