//! The tasks that run for as long as the sidecar does.

use tokio::task::JoinSet;

/// The tasks that must run as long as the proxy does.
pub type BackgroundTasks = JoinSet<()>;
