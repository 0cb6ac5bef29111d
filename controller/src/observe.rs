//! Turns what Consul's watches see into inputs for the planner.

pub(crate) mod catalog;
pub(crate) mod foreign_entries;
