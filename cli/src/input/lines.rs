//! The line of each part of a document, in little memory.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Stands for a JSON pointer.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path(u64);

impl Path {
    pub fn child(self, key: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.0, key).hash(&mut hasher);
        Self(hasher.finish())
    }
}

#[derive(Default)]
pub struct Lines(Box<[(Path, usize)]>);

impl Lines {
    pub(super) fn new(mut lines: Vec<(Path, usize)>) -> Self {
        lines.sort_unstable();
        Self(lines.into())
    }

    /// The line, from 1, of what `pointer` names, or else of the nearest thing around it.
    pub fn of(&self, pointer: &str) -> usize {
        let keys = pointer.split('/').skip(1).map(|key| key.replace("~1", "/").replace("~0", "~"));
        let inner = keys.scan(Path::default(), |path, key| {
            *path = path.child(&key);
            Some(*path)
        });
        // Of a repeated key the last counts.
        let line = |path: Path| {
            self.0[..self.0.partition_point(|(known, _)| *known <= path)].last().filter(|(known, _)| *known == path)
        };
        [Path::default()].into_iter().chain(inner).filter_map(line).last().map_or(1, |(_, line)| *line)
    }
}
