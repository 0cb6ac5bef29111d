//! The entries that Consul's catalog should hold for pods and Services, and what connect-init makes of them.

pub mod catalog_only;
pub mod mesh;
pub mod pod_state;
pub mod port_map;
pub mod startup;
pub mod sync;
