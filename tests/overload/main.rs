//! The sidecar and the replicas at their limits.

#![allow(clippy::unwrap_used)]

mod replica;
mod sidecar;
