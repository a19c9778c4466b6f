//! When a rule has been cleared.
//!
//! An account learns of a clearing at its key's next call. What rolled over meanwhile depends on the
//! first clearing since its last charge, so the latest alone will not do.

use std::rc::Rc;

use rate_limit_core::time::Instant;
use serde::{Deserialize, Serialize};

/// So many of a rule's clearings are remembered.
const MOST_CLEARINGS: usize = 32;

/// Oldest first.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored")]
pub struct Clearings(Vec<Instant>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Stored {
    /// As version 0.2.0 has it.
    Latest(Instant),
    All(Vec<Instant>),
}

impl From<Stored> for Clearings {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::Latest(at) => Self(vec![at]),
            Stored::All(times) => Self(times),
        }
    }
}

impl Clearings {
    pub fn latest(&self) -> Option<Instant> {
        self.0.last().copied()
    }

    pub fn times(&self) -> Rc<[Instant]> {
        self.0.as_slice().into()
    }

    pub fn push(&mut self, at: Instant) {
        self.0.push(at);
        self.keep_latest(MOST_CLEARINGS);
    }

    pub fn keep_latest(&mut self, count: usize) {
        self.0.drain(..self.0.len().saturating_sub(count));
    }
}
