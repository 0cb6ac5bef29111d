//! The tasks that run for as long as the sidecar does.

use tokio::task::JoinSet;

/// None of them ends by itself, so the end of one ends the sidecar.
pub type BackgroundTasks = JoinSet<()>;
