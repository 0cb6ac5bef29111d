//! Writes a pod's redirect rules into the kernel.

mod namespace;
mod netlink;
mod nftables;
pub mod rules;

pub use namespace::PodNetwork;
