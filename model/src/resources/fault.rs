//! A mistake in one field of a resource.

use crate::text::{json::pointer, quoting::truncate};

/// A key of a map can be of any length, and a message has to stay readable.
const MAX_SHOWN_KEY: usize = 80;

/// The way to a field, from the top of its resource.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Path {
    /// Such as `/spec/routes/0/match`.
    pub pointer: String,
    /// Such as `spec.routes[0].match`.
    pub shown: String,
}

impl Path {
    pub fn spec() -> Self {
        Self::default().field("spec")
    }

    pub fn field(&self, name: &str) -> Self {
        let dot = if self.shown.is_empty() { "" } else { "." };
        let shown = format!("{}{dot}{}", self.shown, truncate(name, MAX_SHOWN_KEY).escape_debug());
        Self { pointer: pointer(&self.pointer, name), shown }
    }

    pub fn item(&self, index: usize) -> Self {
        Self { pointer: format!("{}/{index}", self.pointer), shown: format!("{}[{index}]", self.shown) }
    }

    /// `problem` continues a sentence that begins with the field's name.
    pub fn fault(&self, problem: impl Into<String>, fix: impl Into<String>) -> Fault {
        Fault { path: self.clone(), problem: problem.into(), fix: fix.into() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub path: Path,
    pub problem: String,
    pub fix: String,
}
