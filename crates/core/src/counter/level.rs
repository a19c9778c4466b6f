//! The part of a counter that all transactions share, apart from its cells.

use super::bucket::Bucket;
use super::cells::Cells;
use super::estimates::Estimates;
use super::notes::Odometer;
use super::tally::Tally;
use super::window::Window;
use crate::policy::Shape;
use crate::time::Instant;

#[derive(Debug, Clone, Copy)]
pub struct Counter {
    /// The time of the latest call. A counter's time never steps back.
    pub(super) at: Instant,
    /// How many transactions have a hold.
    pub(super) holders: u32,
    /// How many have committed one. Wraps around.
    pub(super) commits: u32,
    pub(super) level: Level,
    pub(super) estimates: Estimates,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Level {
    Bucket(Bucket),
    Window(Window),
    Tally(Tally),
}

impl Counter {
    pub fn new(shape: Shape) -> Self {
        let level = if shape.is_bucket() {
            Level::Bucket(Bucket::new(shape == Shape::Shaper))
        } else if shape.is_tally() {
            Level::Tally(Tally::default())
        } else {
            Level::Window(Window::default())
        };
        Self { at: 0, holders: 0, commits: 0, level, estimates: Estimates::default() }
    }

    /// Lets time pass, up to an instant that is not before the counter's own. Cells are not pruned.
    pub(super) fn pass_time(&mut self, now: Instant, is_held: bool) {
        let has_estimates = !self.estimates.is_empty();
        if has_estimates {
            self.estimates.expire(now);
        }
        if let Level::Bucket(bucket) = &mut self.level {
            let before = (has_estimates && now > self.at).then(|| bucket.live_amount());
            bucket.drain(now - self.at, is_held);
            if let Some(before) = before
                && !self.estimates.is_empty()
            {
                bucket.check_reliance_on_holds(self.estimates.total());
                self.estimates.add_loss(self.estimates.share_of_fall(before, bucket.live_amount()));
            }
        }
        self.at = now;
    }

    /// The scale of the counter's marks.
    pub(super) fn scale(&self) -> i128 {
        match &self.level {
            Level::Bucket(bucket) => bucket.scale(),
            Level::Window(_) | Level::Tally(_) => 1,
        }
    }

    pub(super) fn odometer(&self) -> Odometer {
        let drained = match &self.level {
            Level::Bucket(bucket) => bucket.drained_amount(),
            Level::Window(_) | Level::Tally(_) => 0,
        };
        Odometer { commits: self.commits, drained, lost: self.estimates.lost() }
    }

    /// The time at which a call made at `now` is judged.
    pub fn time(&self, now: Instant) -> Instant {
        self.at.max(now)
    }

    /// Differs from an earlier value if anything has become final since.
    pub fn commits(&self) -> u32 {
        self.commits
    }

    pub fn is_held(&self) -> bool {
        self.holders > 0
    }

    /// Whether an account may have yet to learn this counter's sum.
    pub fn is_retained(&self) -> bool {
        matches!(self.level, Level::Window(window) if window.cover.is_retained())
    }

    /// The time of the latest call, if more than one has been charged.
    pub fn reused_at(&self) -> Option<Instant> {
        (self.commits > 1).then_some(self.at)
    }

    /// From when on this counter is no different from a new one, unless it is charged again.
    pub fn expires_at<C: Cells>(&self, cells: &C) -> Instant {
        match &self.level {
            Level::Bucket(bucket) => bucket.time_to(self.at, bucket.live_level(), 0),
            &Level::Window(mut window) => {
                window.view(cells, None).empty_at().max(window.cover.lasts_until())
            }
            Level::Tally(tally) => tally.expires_at(),
        }
        .unwrap_or(0)
    }
}
