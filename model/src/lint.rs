//! Warnings: what can be deployed, but will not do what its author meant.

pub mod keys;
pub mod layer_seven;
pub mod network_policy;
pub mod pod;
pub mod reach;
