//! Reads manifests as kubectl does.

mod lines;
mod objects;
mod read_ahead;
mod scalar;
mod source;
mod yaml;

pub use lines::Lines;
pub use objects::{Object, objects};
pub use read_ahead::for_each_object;
pub use source::{Document, Source, gather};

/// Empty input is an error, so that a step which failed before the pipe does not pass.
pub const EMPTY: &str = "the input holds no Kubernetes object";
