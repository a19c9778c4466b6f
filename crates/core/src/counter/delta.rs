//! What one commit changes, in the form that the journal keeps, and replaying such changes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::access::CounterMut;
use super::attempts::{Attempt, Charged};
use super::cells::Cells;
use super::change::{Change, rescale};
use super::cover::Cover;
use super::estimates::Estimates;
use super::level::Level;
use super::state::{KeptLevel, State, Surplus};
use crate::amount::Amount;
use crate::line::{Label, Posting};
use crate::policy::Shape;
use crate::sequence::Sequence;
use crate::terms::is_sum;
use crate::time::{Instant, NEVER};

/// A window with fewer cells is as quickly saved whole.
const FEWEST_CELLS_FOR_TAIL: usize = 64;

/// One commit's change to one counter. Its size depends on what the transaction did, not on what
/// the counter holds. Stored by position: see [`crate::encoding`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delta {
    pub(super) at: Instant,
    pub(super) change: LevelChange,
    /// The estimates as the commit leaves them. `wiped` is what its refunds take out of them.
    pub(super) estimates: Option<Estimates>,
    pub(super) wiped: i128,
    /// It gives something back, and only by settling.
    pub(super) settles: bool,
    pub(super) cover: Option<Cover>,
    /// More was used than that covers, with what transactions held.
    pub(super) has_debt: bool,
    /// These come before `change`.
    pub(super) attempts: Vec<Attempt>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum LevelChange {
    /// Part of a charge may have drained by the time of its commit, so a sum alone would be too
    /// high. The level afterwards is at least `least`, which counts what was final, and at most
    /// `most`, which counts other open transactions too. With none of those, both are exact.
    Bucket { add: i128, least: i128, most: i128, rate: i128, scale: i64 },
    /// Each cell's expiry, what is added to it, and the least that it holds afterwards.
    Window(SmallVec<[(Instant, i128, i128); 1]>),
    /// What is added to each line, and the least that it has before that.
    Tally(Vec<(Posting, i128)>),
    /// These cells replace all of a window that expire at `from` or later.
    Tail { from: Instant, cells: Vec<(Instant, i128)> },
    /// This is added.
    Surplus(Box<Surplus>),
}

impl<C: Cells> CounterMut<'_, C> {
    /// What committing the hold will change.
    pub fn delta(&self) -> Delta {
        let change = match self.counter.level {
            Level::Bucket(mut bucket) => {
                let own = self.hold.change();
                let most = bucket.level(&own);
                bucket.commit(&own);
                let (least, scale) = (bucket.kept_level(), bucket.scale() as i64);
                LevelChange::Bucket { add: own.add, least, most, rate: bucket.rate, scale }
            }
            Level::Window(_) => {
                let steps = self.hold.cell_steps().filter_map(|(cell, change)| {
                    let cell = self.cells.get(cell)?;
                    Some((cell.expires_at, change.add, change.mark))
                });
                LevelChange::Window(steps.collect())
            }
            Level::Tally(_) => LevelChange::Tally(self.postings()),
        };
        Delta {
            at: self.counter.at,
            change,
            estimates: self.committed_estimates().stored(),
            wiped: self.wiped(),
            settles: self.hold.returns().is_some_and(|it| it.settled > 0 && it.refunded == 0),
            cover: self.committed_cover().stored(),
            has_debt: self.has_debt(),
            attempts: self.attempts(),
        }
    }

    /// For whoever is about to save the counter: the cells of a long window that have changed since
    /// it was last saved. `None` if the counter is to be saved whole.
    pub fn take_tail(&mut self) -> Option<Delta> {
        let Level::Window(window) = &mut self.counter.level else { return None };
        let from = window.changed_from;
        window.changed_from = NEVER;
        // A holder's record may come before this one, which would then replace what that adds.
        if self.counter.holders > 0 || self.cells.count() < FEWEST_CELLS_FOR_TAIL {
            return None;
        }
        let changed =
            self.cells.iter_back(self.cells.back()).map(|(_, cell)| (cell.expires_at, cell.kept));
        let cells: Vec<_> = changed.take_while(|&(expires_at, _)| expires_at >= from).collect();
        if cells.len() > self.cells.count() / 2 {
            return None;
        }
        Some(self.final_delta(LevelChange::Tail { from, cells }))
    }

    /// The change that adds the newest `amount` of what is final in a window.
    pub fn newest_charges(&self, amount: i128) -> Delta {
        let steps = self.newest(amount).map(|(expires_at, taken)| (expires_at, taken, 0));
        self.final_delta(LevelChange::Window(steps.collect()))
    }

    /// The expiry of each cell that has a part of that amount, and the part.
    pub(super) fn newest(&self, mut amount: i128) -> impl Iterator<Item = (Instant, i128)> {
        let cells = self.cells.iter_back(self.cells.back()).filter(|(_, cell)| cell.kept > 0);
        cells.map_while(move |(_, cell)| {
            let taken = amount.min(cell.kept);
            amount -= taken;
            (taken > 0).then_some((cell.expires_at, taken))
        })
    }

    fn final_delta(&self, change: LevelChange) -> Delta {
        Delta {
            at: self.counter.at,
            change,
            estimates: self.counter.estimates.stored(),
            wiped: 0,
            settles: false,
            cover: self.cover().stored(),
            has_debt: self.has_debt(),
            attempts: Vec::new(),
        }
    }
}

impl Delta {
    /// Has a replay add this change to whatever it finds, for when there may be charges that the
    /// commit knew nothing of.
    pub fn lift_upper_bound(&mut self) {
        if let LevelChange::Bucket { most, scale, .. } = &mut self.change {
            *most = Amount::MAX_USAGE * i128::from(*scale);
        }
    }

    /// See [`State::is_retained`].
    pub fn is_retained(&self) -> bool {
        self.cover.is_some_and(|cover| cover.is_retained())
    }

    /// Leaves out the attempts that a row with this horizon has.
    pub(crate) fn drop_attempts_before(&mut self, horizon: Sequence) {
        self.attempts.retain(|attempt| attempt.number >= horizon);
    }

    /// Whether a counter of this shape could have made this change. Rows can be written by hand.
    pub fn is_sound(&self, shape: Shape) -> bool {
        if self.wiped < 0
            || self.estimates.is_some_and(|estimates| !estimates.is_sound())
            || self.cover.is_some_and(|cover| !cover.is_sound())
            || !self.attempts.iter().all(|attempt| attempt.is_sound(shape))
        {
            return false;
        }
        match self.change {
            LevelChange::Bucket { least, most, rate, scale, .. } => [least, most]
                .map(|level| KeptLevel::Bucket { level, rate, scale })
                .map(|level| State { at: self.at, level, estimates: None, cover: None })
                .iter()
                .all(|state| state.is_sound(shape)),
            LevelChange::Window(ref steps) => {
                let is_sound = |&(expires_at, _, least): &(Instant, i128, i128)| {
                    (1..=NEVER).contains(&expires_at) && (0..=Amount::MAX_USAGE).contains(&least)
                };
                shape.is_window() && (0..=NEVER).contains(&self.at) && steps.iter().all(is_sound)
            }
            LevelChange::Tail { ref cells, .. } => {
                let is_sound = |&(expires_at, amount): &(Instant, i128)| {
                    (0..=NEVER).contains(&expires_at) && (0..=Amount::MAX_USAGE).contains(&amount)
                };
                shape.is_window() && (0..=NEVER).contains(&self.at) && cells.iter().all(is_sound)
            }
            LevelChange::Tally(ref postings) => {
                let is_sound = postings.iter().all(|(it, least)| it.is_sound() && is_sum(*least));
                shape.is_tally() && (0..=NEVER).contains(&self.at) && is_sound
            }
            LevelChange::Surplus(ref surplus) => surplus.state.is_sound(shape),
        }
    }
}

/// A bucket's level, with the rate and scale that it is in.
#[derive(Clone, Copy)]
struct BucketLevel {
    level: i128,
    rate: i128,
    scale: i64,
}

impl BucketLevel {
    /// The level after draining for `elapsed`, in another scale and rounded up.
    fn after(self, shape: Shape, elapsed: i64, scale: i64) -> i128 {
        let pace = if shape == Shape::Shaper { self.scale.into() } else { self.rate };
        let left = (self.level - pace.saturating_mul(elapsed.into())).max(0);
        rescale(left, self.scale.into(), scale.into(), true)
    }
}

/// Rebuilds what is final from a stored state and the deltas that it lacks. Given sound input, the
/// result never has less used than was committed.
pub struct Replay {
    shape: Shape,
    at: Instant,
    bucket: Option<BucketLevel>,
    cells: BTreeMap<Instant, i128>,
    /// What settlements have not found in each cell. A subscriber's surplus gets its record when
    /// the publisher's row arrives, and so may bring their estimates after them.
    unreturned: BTreeMap<Instant, i128>,
    lines: BTreeMap<Label, Posting>,
    estimates: Estimates,
    cover: Option<Cover>,
}

impl Replay {
    pub fn new(shape: Shape, state: Option<&State>) -> Self {
        let at = state.map_or(0, State::time);
        let estimates = state.and_then(|state| state.estimates).unwrap_or_default();
        let (cells, unreturned, lines) = Default::default();
        let cover = state.and_then(|state| state.cover);
        let mut replay =
            Self { shape, at, bucket: None, cells, unreturned, lines, estimates, cover };
        match state.map(|state| &state.level) {
            Some(&KeptLevel::Bucket { level, rate, scale }) => {
                replay.bucket = Some(BucketLevel { level, rate, scale });
            }
            Some(KeptLevel::Window(cells)) => {
                let expiries = cells.iter().scan(0, |expires_at, &(gap, amount)| {
                    *expires_at += gap;
                    Some((*expires_at, amount.0))
                });
                replay.cells = expiries.collect();
            }
            Some(KeptLevel::Tally(lines)) => {
                replay.lines = lines.iter().map(|&line| (line.label, line)).collect();
            }
            None => {}
        }
        replay
    }

    /// A `late` delta was made before the stored state was saved, but committed afterwards. The
    /// state may then have charges that the delta knows nothing of.
    pub fn apply(&mut self, delta: &Delta, late: bool) {
        let now = self.at.max(delta.at);
        let attempted = self.add_attempts(&delta.attempts);
        match delta.change {
            LevelChange::Bucket { add, least, most, rate, scale } => {
                let add = add.saturating_add(attempted);
                let own = BucketLevel { level: 0, rate, scale };
                let before = self.bucket.unwrap_or(own);
                let unit = if late { before } else { own };
                let bound = |level| {
                    BucketLevel { level, ..own }.after(self.shape, now - delta.at, unit.scale)
                };
                let scale = unit.scale.into();
                let change = Change { add, mark: bound(least), scale, ..Change::NONE };
                let level =
                    change.apply(before.after(self.shape, now - self.at, unit.scale), scale);
                let most = if late { Amount::MAX_USAGE * scale } else { bound(most) };
                self.bucket = Some(BucketLevel { level: level.min(most), ..unit });
            }
            LevelChange::Window(ref steps) => {
                for &(expires_at, add, mark) in steps {
                    let amount = self.cells.entry(expires_at).or_default();
                    let plain_sum = amount.saturating_add(add);
                    *amount = Change { add, mark, ..Change::NONE }.apply(*amount, 1);
                    if delta.settles && *amount > plain_sum {
                        let rest = self.unreturned.entry(expires_at).or_default();
                        *rest = rest.saturating_add(amount.saturating_sub(plain_sum));
                    }
                }
            }
            LevelChange::Tail { from, ref cells } => {
                self.cells.split_off(&from);
                for &(expires_at, amount) in cells {
                    let total = self.cells.entry(expires_at).or_default();
                    *total = total.saturating_add(amount);
                }
            }
            LevelChange::Tally(ref postings) => {
                for &(posting, least) in postings {
                    let line = self.line_for(posting);
                    line.amount = line.amount.max(least).saturating_add(posting.amount).max(0);
                }
            }
            LevelChange::Surplus(ref surplus) => {
                let mut added = Self::new(self.shape, Some(&surplus.state));
                for (expires_at, rest) in std::mem::take(&mut self.unreturned) {
                    added.cells.entry(expires_at).and_modify(|it| *it -= rest.min(*it));
                }
                return self.add(added, 1);
            }
        }
        self.estimates.merge(&delta.estimates.unwrap_or_default(), delta.wiped, late);
        if !late || self.cover.is_none() {
            self.cover = delta.cover;
        }
        self.pass_time(now);
    }

    /// Returns what is left to add to a bucket, which has to go between its record's bounds.
    fn add_attempts(&mut self, attempts: &[Attempt]) -> i128 {
        let mut to_bucket = 0;
        for attempt in attempts {
            let (sum, amount) = match attempt.charge {
                Charged::Usage { amount, .. } if self.shape.is_bucket() => (&mut to_bucket, amount),
                Charged::Usage { amount, until } => (self.cells.entry(until).or_default(), amount),
                Charged::Line(posting) => (&mut self.line_for(posting).amount, posting.amount),
            };
            *sum = sum.saturating_add(amount);
        }
        to_bucket
    }

    fn line_for(&mut self, posting: Posting) -> &mut Posting {
        let line = self.lines.entry(posting.label).or_insert(Posting { amount: 0, ..posting });
        line.item = line.item.updated(posting.item);
        line
    }

    /// Adds the cells and lines of another counter, times `sign`. Nothing falls below 0.
    pub(super) fn add(&mut self, other: Self, sign: i128) {
        let now = self.at.max(other.at);
        let sum = |ours: i128, theirs: i128| ours.saturating_add(sign * theirs).max(0);
        for (expires_at, amount) in other.cells {
            let cell = self.cells.entry(expires_at).or_default();
            *cell = sum(*cell, amount);
        }
        for posting in other.lines.into_values() {
            // What is subtracted is older, and so does not say what the line is of.
            let line = match self.lines.get_mut(&posting.label) {
                Some(line) if sign < 0 => line,
                _ => self.line_for(posting),
            };
            line.amount = sum(line.amount, posting.amount);
        }
        self.pass_time(now);
    }

    fn pass_time(&mut self, now: Instant) {
        let past = self.cover.unwrap_or_default().time(now);
        while let Some(first) = self.cells.first_entry().filter(|cell| *cell.key() <= past) {
            first.remove();
        }
        self.at = now;
    }

    /// `None` for a bucket of which nothing is known.
    pub fn finish(self) -> Option<State> {
        let level = match self.bucket {
            Some(BucketLevel { level, rate, scale }) => KeptLevel::Bucket { level, rate, scale },
            None if self.shape.is_bucket() => return None,
            None if self.shape.is_tally() => KeptLevel::tally(self.lines.into_values(), self.at),
            None => KeptLevel::window(self.cells.into_iter()),
        };
        Some(State { at: self.at, level, estimates: self.estimates.stored(), cover: self.cover })
    }
}
