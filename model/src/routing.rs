//! Where a call goes, and whether it may: discovery chains and intentions.

pub mod chain;
pub mod defaults;
pub mod intentions;
pub mod mesh_entry;
