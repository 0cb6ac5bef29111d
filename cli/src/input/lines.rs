//! The line of each part of a document, in little memory.

use std::hash::{DefaultHasher, Hash, Hasher};

/// A digest that stands for a JSON pointer.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path(u64);

impl Path {
    pub fn child(self, key: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.0, key).hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Each path with its line, sorted by both.
#[derive(Default)]
pub struct Lines(Box<[(Path, usize)]>);

impl Lines {
    pub(super) fn new(mut lines: Vec<(Path, usize)>) -> Self {
        lines.sort_unstable();
        Self(lines.into())
    }

    /// The line, from 1, of what `pointer` names, or else of the nearest thing around it.
    pub fn of(&self, pointer: &str) -> usize {
        let mut path = Path::default();
        let mut line = self.of_path(path).unwrap_or(1);
        for key in pointer.split('/').skip(1) {
            path = path.child(&key.replace("~1", "/").replace("~0", "~"));
            line = self.of_path(path).unwrap_or(line);
        }
        line
    }

    /// Of a key that is repeated, the last counts.
    fn of_path(&self, path: Path) -> Option<usize> {
        let end = self.0.partition_point(|(known, _)| *known <= path);
        let &(last, line) = self.0[..end].last()?;
        (last == path).then_some(line)
    }
}
