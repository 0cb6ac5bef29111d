//! How the `moorline` command reads manifests and prints. These are a library so that they can be fuzzed.

pub mod input;
pub mod output;
