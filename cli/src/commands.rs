//! One module for each subcommand, with its flags and its `run`.

pub mod acl_setup;
pub mod check;
pub mod cni;
pub mod explain;
pub mod graph;
pub mod inject;
pub mod purge;
pub mod serve;
