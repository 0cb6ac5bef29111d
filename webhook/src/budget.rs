//! The memory that all reviews under way may take together.

use tokio::sync::{Semaphore, SemaphorePermit};

/// Nearly every review takes less than this, both as text and parsed.
const ORDINARY: usize = 1 << 20;
/// Both parts together are under half of the chart's default memory limit.
const FOR_ORDINARY_REVIEWS: usize = 64 << 20;
const FOR_LARGE_REVIEWS: usize = 128 << 20;
/// A parsed JSON value takes up to about this many bytes, beside its text.
const PARSED_VALUE: usize = 256;

/// Large reviews have a part of their own, so that a flood of them leaves room for the others.
pub(crate) struct Budget {
    ordinary: Semaphore,
    large: Semaphore,
}

/// Memory that is given back on drop.
pub(crate) struct Reserved<'a> {
    pub is_large: bool,
    _permit: SemaphorePermit<'a>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Shortage {
    /// Other reviews hold the memory.
    ForNow,
    /// The whole budget would not be enough.
    ForGood,
}

impl Budget {
    pub fn new() -> Self {
        Self { ordinary: Semaphore::new(FOR_ORDINARY_REVIEWS), large: Semaphore::new(FOR_LARGE_REVIEWS) }
    }

    pub fn reserve(&self, bytes: usize) -> Result<Reserved<'_>, Shortage> {
        if bytes > FOR_LARGE_REVIEWS {
            return Err(Shortage::ForGood);
        }
        let is_large = bytes > ORDINARY;
        let part = if is_large { &self.large } else { &self.ordinary };
        match part.try_acquire_many(bytes as u32) {
            Ok(permit) => Ok(Reserved { is_large, _permit: permit }),
            Err(_) => Err(Shortage::ForNow),
        }
    }
}

/// An upper bound for the memory that `json` takes once it is parsed. A value of two bytes takes a hundred times that.
pub(crate) fn parsed_size(json: &[u8]) -> usize {
    let values = json.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
    json.len() + values * PARSED_VALUE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_reviews_run_out_of_room_and_leave_that_of_ordinary_ones() {
        let budget = Budget::new();
        let flood: Vec<_> = std::iter::from_fn(|| budget.reserve(6 << 20).ok()).collect();
        assert_eq!(flood.len(), 21);
        assert_eq!(budget.reserve(6 << 20).err(), Some(Shortage::ForNow));
        assert!(budget.reserve(10_000).is_ok());

        drop(flood);
        assert!(budget.reserve(6 << 20).is_ok());
    }

    #[test]
    fn a_body_of_tiny_values_is_too_large_to_parse() {
        let json = format!("[{}0]", "0,".repeat(1 << 20));
        assert_eq!(Budget::new().reserve(parsed_size(json.as_bytes())).err(), Some(Shortage::ForGood));
    }
}
