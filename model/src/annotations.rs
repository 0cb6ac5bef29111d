//! Reads a pod's annotations into typed settings, and reports each one that cannot work.

pub mod catalog_only;
pub mod consul_cni;
pub mod dataplane;
pub mod dependencies;
pub mod openshift;
pub mod own_cni;
pub mod port;
pub mod prometheus;
pub mod settings;
pub mod upstreams;
