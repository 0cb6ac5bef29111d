//! Where the sidecar serves its metrics, and where it finds the app's.

use serde::{Deserialize, Serialize};

use crate::text::json::is_default;

/// The sidecar reads this from its environment, as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scrape {
    pub own: Location,
    /// The app's metrics, to merge in.
    pub app: Option<Location>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Location {
    pub port: u16,
    pub path: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tls: bool,
}
