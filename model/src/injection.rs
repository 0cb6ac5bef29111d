//! Whether the webhook changes a pod, and the rules for what it changes.

pub mod decision;
pub mod hooks;
pub mod non_mesh;
pub mod probes;
pub mod shutdown_delay;
