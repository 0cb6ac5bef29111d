//! The names and formats that outlive a release, because users' manifests and running pods hold them.

pub mod caller_address;
pub mod cni_plugin;
pub mod hook;
pub mod injected_pod;
pub mod keys;
pub mod probe;
pub mod redirect;
pub mod scrape;
pub mod service_name;
pub mod trace;
pub mod traffic;
pub mod user_ids;
