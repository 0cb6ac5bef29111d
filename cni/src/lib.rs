//! What the CNI plugin's DaemonSet runs on each node. It keeps the plugin installed, and writes the rules of the pods that
//! the plugin has missed. The plugin itself is a copy of connect-init.

mod agent;
mod files;
mod installation;
mod network_config;
mod pods;
mod repair;
mod uninstall;

pub use agent::{Options, check_ready, run};
pub use installation::{Installation, State};
