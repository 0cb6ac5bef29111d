//! What only Consul 1.16 or later does, on the server that `LAB_CONSUL` names. Our binaries run as processes.

mod acls;
mod catalog;
mod envoy;
mod gateways;
mod peers;
mod proxies;
mod record;
mod resources;
mod sidecar;
