//! A counter: what is final for one key, and what open transactions hold on it.
//!
//! A [`Counter`] and its [`Cells`] are shared by all transactions. Each transaction keeps its own
//! [`Hold`]. A [`Tally`] puts the three together for one operation, and the caller sees to it
//! that there is one tally at a time.

mod admit;
mod bucket;
mod cells;
mod hold;
mod state;
mod tally;
mod window;

pub use admit::Admission;
pub use cells::{Cell, Cells};
pub use hold::{Hold, Owner};
pub use state::State;
pub use tally::{Effect, Reading, Tally};

use crate::policy::Shape;
use crate::time::Instant;
use bucket::Bucket;
use window::Window;

#[derive(Debug, Clone, Copy)]
pub struct Counter {
    /// The time of the latest call. A counter's time never steps back.
    at: Instant,
    /// How many transactions have a hold.
    holders: u32,
    level: Level,
}

#[derive(Debug, Clone, Copy)]
enum Level {
    Bucket(Bucket),
    Window(Window),
}

impl Counter {
    pub fn new(shape: Shape) -> Self {
        let level = match shape.is_bucket() {
            true => Level::Bucket(Bucket::new(shape == Shape::Shaper)),
            false => Level::Window(Window::default()),
        };
        Self { at: 0, holders: 0, level }
    }

    /// The time at which a call made at `now` is judged.
    pub fn time(&self, now: Instant) -> Instant {
        self.at.max(now)
    }

    /// From when on this counter is no different from a new one, unless it is charged again.
    pub fn expires_at<R: Copy>(&self, cells: &dyn Cells<R>) -> Instant {
        match &self.level {
            Level::Bucket(bucket) => bucket.time_to(self.at, bucket.live_level(), 0),
            Level::Window(window) => window.empty_at(cells),
        }
        .unwrap_or(0)
    }
}
