//! Verdicts on whole workloads and installations, and warnings about what will not do what its author meant.

pub mod accept;
pub mod assess;
pub mod audit;
pub mod call;
pub mod cilium;
pub mod cross_workload;
pub mod discovery;
pub mod graph;
pub mod keys;
pub mod layer_seven;
pub mod mismatch;
pub mod network_policy;
pub mod parity;
pub mod pod;
pub mod preflight;
pub mod resources;
pub mod traffic;
