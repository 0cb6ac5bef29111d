//! The user ids of the injected containers, by which the redirect rules tell their traffic from the app's.

use serde::{Deserialize, Serialize};

use super::injected_pod::{INIT_UID, SIDECAR_UID, WAIT_UID};

/// Each container also runs in the group of that number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UserIds {
    pub sidecar: i64,
    pub init: i64,
    pub wait: i64,
}

impl Default for UserIds {
    fn default() -> Self {
        Self { sidecar: SIDECAR_UID, init: INIT_UID, wait: WAIT_UID }
    }
}
