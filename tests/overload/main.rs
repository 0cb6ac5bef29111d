//! The sidecar and the replicas at their limits.

#![allow(clippy::unwrap_used)]

mod layer_seven;
mod replica;
mod sidecar;
