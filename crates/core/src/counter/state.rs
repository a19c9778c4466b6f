//! What is final of a counter, in the form that a row keeps.

use serde::{Deserialize, Serialize};

use super::access::CounterMut;
use super::bucket::Bucket;
use super::cells::{Cell, Cells};
use super::cover::Cover;
use super::estimates::Estimates;
use super::level::{Counter, Level};
use super::lines::Lines;
use super::tally::Tally;
use super::window::Window;
use crate::amount::Amount;
use crate::error::Result;
use crate::line::{Label, Line, Posting};
use crate::policy::Shape;
use crate::rate::MAX_SCALE;
use crate::time::{Instant, NEVER, Span};

/// Stored by position: see [`crate::encoding`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub(super) at: Instant,
    pub(super) level: KeptLevel,
    pub(super) estimates: Option<Estimates>,
    pub(super) cover: Option<Cover>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum KeptLevel {
    Bucket {
        level: i128,
        rate: i128,
        scale: i64,
    },
    /// Each cell's amount, and how long after the one before it expires.
    Window(Vec<(Span, Amount)>),
    /// In the order of their labels.
    Tally(Vec<Posting>),
}

/// See [`super::surplus`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Surplus {
    /// The subscription's OID. The publisher of a later one may have these charges already.
    pub subscription: u32,
    pub state: State,
}

impl KeptLevel {
    /// From each cell's expiry and amount, in order. Empty cells are left out.
    pub fn window(cells: impl Iterator<Item = (Instant, i128)>) -> Self {
        let mut previous = 0;
        let charged = cells.filter(|&(_, amount)| amount > 0).map(|(expires_at, amount)| {
            (expires_at - std::mem::replace(&mut previous, expires_at), Amount(amount))
        });
        Self::Window(charged.collect())
    }

    /// From lines in order. Those that are empty or have expired are left out.
    pub fn tally(lines: impl Iterator<Item = Posting>, now: Instant) -> Self {
        Self::Tally(lines.filter(|line| line.amount > 0 && !line.label.has_expired(now)).collect())
    }
}

impl State {
    /// From when on there is nothing left of this state; `None` if there is nothing now.
    pub fn expires_at(&self, shape: Shape) -> Option<Instant> {
        match self.level {
            KeptLevel::Bucket { level, rate, scale } => {
                Bucket::restore(shape == Shape::Shaper, level, rate, scale)
                    .time_to(self.at, level, 0)
            }
            KeptLevel::Window(_) => {
                let last_cell = Some(self.last_expiry()).filter(|&at| at > 0);
                last_cell.max(self.cover.and_then(|cover| cover.lasts_until()))
            }
            KeptLevel::Tally(ref lines) => {
                lines.iter().map(|line| line.item.lasts_until(line.label)).max()
            }
        }
    }

    /// Whether an account may have yet to learn this counter's sum.
    pub fn is_retained(&self) -> bool {
        self.cover.is_some_and(|cover| cover.is_retained())
    }

    /// The sum of a window's cells.
    pub(super) fn total(&self) -> i128 {
        match &self.level {
            KeptLevel::Window(cells) => cells.iter().map(|(_, amount)| amount.0).sum(),
            _ => 0,
        }
    }

    /// That of a window's last cell.
    pub(super) fn last_expiry(&self) -> Instant {
        match &self.level {
            KeptLevel::Window(cells) => cells.iter().map(|&(gap, _)| gap).sum(),
            _ => 0,
        }
    }

    pub(super) fn has_debt(&self) -> bool {
        self.cover.is_some_and(|cover| cover.has_debt(self.total()))
    }

    /// The time of the latest call.
    pub fn time(&self) -> Instant {
        self.at
    }

    /// Whether a counter of this shape could have been in this state. Rows can be written by hand.
    pub fn is_sound(&self, shape: Shape) -> bool {
        (0..=NEVER).contains(&self.at)
            && self.estimates.is_none_or(|estimates| estimates.is_sound())
            && self.cover.is_none_or(|cover| cover.is_sound())
            && match self.level {
                KeptLevel::Bucket { level, rate, scale } => {
                    shape.is_bucket()
                        && (1..=Amount::MAX_USAGE * MAX_SCALE).contains(&rate)
                        && (1..=MAX_SCALE).contains(&scale.into())
                        && (0..=Amount::MAX_USAGE * i128::from(scale)).contains(&level)
                }
                KeptLevel::Window(ref cells) => {
                    let sum = cells.iter().try_fold((0, 0), |(at, total), &(gap, amount)| {
                        let in_range = (1..=NEVER - at).contains(&gap)
                            && (1..=Amount::MAX_USAGE - total).contains(&amount.0);
                        in_range.then(|| (at + gap, total + amount.0))
                    });
                    shape.is_window() && sum.is_some()
                }
                KeptLevel::Tally(ref lines) => {
                    shape.is_tally() && lines.iter().all(|line| line.is_sound() && line.amount > 0)
                }
            }
    }
}

impl<C: Cells> CounterMut<'_, C> {
    /// What is final.
    pub fn state(&self) -> State {
        self.state_with(|kept, _| kept, Bucket::kept_level)
    }

    /// The same, counting what open transactions hold as well.
    pub fn live_state(&self) -> State {
        self.state_with(|kept, held| kept + held, Bucket::live_level)
    }

    fn state_with(&self, amount: fn(i128, i128) -> i128, of_bucket: fn(&Bucket) -> i128) -> State {
        let mut estimates = self.counter.estimates;
        let level = match self.counter.level {
            Level::Bucket(bucket) => {
                // A crash rolls back what is held.
                estimates.add_loss(bucket.at_risk(0));
                let (rate, scale) = (bucket.rate, bucket.scale() as i64);
                KeptLevel::Bucket { level: of_bucket(&bucket), rate, scale }
            }
            Level::Window(_) => KeptLevel::window(
                self.cells.iter().map(|(_, cell)| (cell.expires_at, amount(cell.kept, cell.held))),
            ),
            Level::Tally(_) => {
                let lines = self.cells.lines().lines_from(Label::FIRST).map(|line| {
                    let Line { label, item, kept, held, .. } = line;
                    Posting { label, item, amount: amount(kept, held) }
                });
                KeptLevel::tally(lines, self.counter.at)
            }
        };
        let (estimates, cover) = (estimates.stored(), self.cover().stored());
        State { at: self.counter.at, level, estimates, cover }
    }

    /// Puts a counter that nobody holds into a sound `state`, or empties it. If memory is full,
    /// the counter is left incomplete and has to be restored again.
    pub fn restore(&mut self, shape: Shape, state: Option<&State>) -> Result<()> {
        while self.cells.count() > 0 {
            self.cells.pop();
        }
        Tally::default().clear(self.cells.lines_mut());
        *self.counter = Counter::new(shape);
        let Some(state) = state else { return Ok(()) };
        let level = match state.level {
            KeptLevel::Bucket { level, rate, scale } => {
                Level::Bucket(Bucket::restore(shape == Shape::Shaper, level, rate, scale))
            }
            KeptLevel::Window(ref cells) => {
                let (mut expires_at, mut total) = (0, 0);
                for &(gap, amount) in cells {
                    expires_at += gap;
                    total += amount.0;
                    self.cells.push(Cell { expires_at, kept: amount.0, held: 0 })?;
                }
                Level::Window(Window {
                    total,
                    charged_until: expires_at,
                    changed_from: NEVER,
                    cover: state.cover.unwrap_or_default(),
                    ..Window::default()
                })
            }
            KeptLevel::Tally(ref lines) => {
                let mut tally = Tally::default();
                for &Posting { label, item, amount } in lines {
                    tally.put(self.cells.lines_mut(), Line::new(label, item, amount))?;
                }
                Level::Tally(tally)
            }
        };
        let estimates = state.estimates.unwrap_or_default();
        *self.counter = Counter { at: state.at, level, estimates, ..*self.counter };
        Ok(())
    }
}
