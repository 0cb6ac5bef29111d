//! Writes a pod's redirect rules into the kernel.

mod netlink;
mod nftables;
pub mod rules;
