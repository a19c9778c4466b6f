//! The operations on a counter, as one transaction sees it.

use super::bucket::Bucket;
use super::cells::Cells;
use super::change::Change;
use super::hold::{Hold, Step};
use super::level::{Counter, Level};
use super::notes::{Entry, Owner, Returns};
use super::refunds::Refunds;
use super::tally;
use super::window::Window;
use crate::amount::Amount;
use crate::error::{Error, Result};
use crate::policy::{Policy, Shape};
use crate::time::{Instant, NEVER};

/// How many cells a call looks through only to report when more comes free.
const REFILL_CELLS: usize = 32;

/// What an operation did to the final state, which is all that is ever stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    Unchanged,
    Grew,
    /// The counter may now expire sooner than a stored copy does.
    Shrank,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Reading {
    pub used: Amount,
    pub remaining: Option<Amount>,
    pub reset_at: Instant,
}

impl Reading {
    pub fn unlimited(now: Instant) -> Self {
        Self { used: Amount::ZERO, remaining: None, reset_at: now }
    }

    /// Nothing is left to a key that is blocked.
    pub fn block(&mut self, until: Instant) {
        self.reset_at = self.reset_at.max(until);
        self.remaining = self.remaining.map(|_| Amount::ZERO);
    }
}

/// When a cost fits.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Fit {
    /// The first instant at which it fits, if it does not now.
    pub wait_until: Option<Instant>,
    /// The start of the next free slot, if this is a shaper with a queue.
    pub slot: Option<Instant>,
}

/// Exclusive access to a counter, on behalf of one transaction.
pub struct CounterMut<'a, C: Cells> {
    pub(super) counter: &'a mut Counter,
    pub(super) cells: &'a mut C,
    pub(super) hold: &'a mut Hold<C::Ref>,
    pub(super) owner: Owner,
    pub effect: Effect,
    /// What is final and expires after this is not pruned, since time may yet go back to it.
    pub keep_after: Instant,
}

impl<'a, C: Cells> CounterMut<'a, C> {
    /// Changes go into `hold`, as steps of `owner`, and are final after [`Self::commit`].
    pub fn new(
        counter: &'a mut Counter,
        cells: &'a mut C,
        hold: &'a mut Hold<C::Ref>,
        owner: Owner,
    ) -> Self {
        let mut this =
            Self { counter, cells, hold, owner, effect: Effect::Unchanged, keep_after: NEVER };
        this.update_forfeited(0);
        this
    }

    /// Works out what the hold's settlements will have forfeited by `now`.
    fn update_forfeited(&mut self, now: Instant) {
        if let Some(returns) = self.hold.returns() {
            self.forfeit(&returns, now);
        }
    }

    fn forfeit(&mut self, returns: &Returns, now: Instant) {
        let mut counter = *self.counter;
        counter.pass_time(counter.time(now), true);
        let forfeited = returns.forfeited_by(counter.progress(), counter.at);
        if std::mem::replace(&mut self.hold.forfeited, forfeited) != forfeited {
            self.hold.by_cell = None;
        }
    }

    pub fn time(&self, now: Instant) -> Instant {
        self.counter.time(now)
    }

    /// Brings the counter up to `now`, and a bucket up to the policy's rate, if it has one. Every
    /// change comes after this.
    pub fn advance(&mut self, policy: &Policy, now: Instant) {
        let now = self.time(now);
        let held = self.counter.holders > 0;
        self.counter.pass_time(now, held);
        match &mut self.counter.level {
            Level::Window(window) => window.prune(self.cells, now, held, self.keep_after),
            Level::Tally => tally::prune(self.cells, now.min(self.keep_after)),
            Level::Bucket(bucket) => {
                if policy.rate.is_some_and(|rate| bucket.speed_up(rate)) {
                    self.effect = Effect::Shrank;
                }
            }
        }
        self.update_forfeited(now);
    }

    /// A copy of a bucket as [`Self::advance`] would leave it.
    fn advanced(&self, mut bucket: Bucket, policy: &Policy, now: Instant) -> Bucket {
        bucket.drain(now - self.counter.at, true);
        policy.rate.map(|rate| bucket.speed_up(rate));
        bucket
    }

    pub fn read(&mut self, policy: &Policy, now: Instant) -> Reading {
        self.judge(policy, now, None).0
    }

    /// Reads the counter, and finds when `cost` fits, given that it is within the limit.
    pub(crate) fn judge(
        &mut self,
        policy: &Policy,
        now: Instant,
        cost: Option<Amount>,
    ) -> (Reading, Fit) {
        let at = self.time(now);
        self.update_forfeited(at);
        let target = policy.limit.zip(cost).map(|(limit, cost)| Amount((limit.0 - cost.0).max(0)));
        let (used, empty_at, fit) = match &mut self.counter.level {
            &mut Level::Bucket(bucket) => {
                let bucket = self.advanced(bucket, policy, at);
                let level = bucket.level(&self.hold.change());
                let empty_at = bucket.time_to(at, level, 0);
                let target = target.map(|target| bucket.size(target));
                let wait_until = target.and_then(|target| bucket.time_to(at, level, target));
                let slot = cost.filter(|_| bucket.shaper).and_then(|cost| {
                    let ahead = Amount((policy.burst.0 - cost.0).max(0));
                    bucket.time_to(at, level, bucket.size(ahead))
                });
                (bucket.amount(level), empty_at, Fit { wait_until, slot })
            }
            Level::Tally => return self.judge_slots(policy, now, target),
            Level::Window(window) => {
                let refunds = self.hold.refunds.then(|| own_refunds(self.hold, window, self.cells));
                let mut view = window.view(self.cells, refunds);
                let wait_until =
                    target.and_then(|target| view.time_to(policy.shape, at, target.0, usize::MAX));
                let empty_at = view.empty_at().filter(|&empty_at| empty_at > at);
                (Amount(view.used(policy.shape, at)), empty_at, Fit { wait_until, slot: None })
            }
        };
        let remaining = policy.remaining(used);
        (Reading { used, remaining, reset_at: empty_at.unwrap_or(now) }, fit)
    }

    /// Until when a window counts a charge, given the reading at `now`.
    pub(crate) fn expiry(&self, policy: &Policy, now: Instant, reading: &Reading) -> Instant {
        match policy.shape {
            Shape::FirstCallWindow { .. } if reading.used > Amount::ZERO => reading.reset_at,
            _ => policy.expiry(self.time(now)),
        }
    }

    /// When the next whole unit of a limit comes free, given the reading at `now`. Where that
    /// is too much work to find, a later time.
    pub(crate) fn refill_at(
        &mut self,
        policy: &Policy,
        now: Instant,
        reading: &Reading,
    ) -> Instant {
        let (Some(limit), Some(remaining)) = (policy.limit, reading.remaining) else {
            return reading.reset_at;
        };
        let (at, target) = (self.time(now), limit.0 - remaining.whole_units().0 - Amount::ONE.0);
        self.update_forfeited(at);
        let refill_at = match &mut self.counter.level {
            _ if target <= 0 => None,
            Level::Tally => None,
            &mut Level::Bucket(bucket) => {
                let bucket = self.advanced(bucket, policy, at);
                bucket.time_to(at, bucket.level(&self.hold.change()), bucket.size(Amount(target)))
            }
            Level::Window(window) => {
                let refunds = self.hold.refunds.then(|| own_refunds(self.hold, window, self.cells));
                window.view(self.cells, refunds).time_to(policy.shape, at, target, REFILL_CELLS)
            }
        };
        refill_at.unwrap_or(reading.reset_at)
    }

    /// Does all that can fail of a charge that a window counts until `expires_at`, and returns
    /// the cell to charge.
    pub(crate) fn prepare(
        &mut self,
        policy: &Policy,
        cost: Amount,
        expires_at: Instant,
    ) -> Result<Option<C::Ref>> {
        if let Level::Bucket(bucket) = &mut self.counter.level
            && let (Some(rate), Some(capacity)) = (policy.rate, policy.limit)
            && bucket.slow_down(rate, capacity)
        {
            self.effect = Effect::Shrank;
        }
        self.check_room(cost)?;
        let held = self.counter.holders > 0;
        match &mut self.counter.level {
            Level::Bucket(_) | Level::Tally => Ok(None),
            Level::Window(window) => {
                window.open(self.cells, policy.shape, expires_at, held).map(Some)
            }
        }
    }

    fn check_room(&self, cost: Amount) -> Result<()> {
        let fits = match &self.counter.level {
            Level::Window(window) => window.total + cost.0 <= Amount::MAX_USAGE,
            Level::Bucket(bucket) => bucket.has_room(cost, self.counter.at),
            Level::Tally => true,
        };
        fits.then_some(()).ok_or_else(too_much_debt)
    }

    /// Charges a prepared cost. A shaper's slot starts no sooner than `start`. Returns until
    /// when the charge counts, which is what [`Self::amend`] needs.
    pub(crate) fn charge(
        &mut self,
        cost: Amount,
        cell: Option<C::Ref>,
        start: Option<Instant>,
    ) -> Instant {
        let at = self.counter.at;
        let (change, until) = match &mut self.counter.level {
            Level::Bucket(bucket) => {
                let delay = start.map_or(0, |start| (start - at).max(0));
                let change = bucket.charge(&self.hold.change(), cost, delay);
                (change, bucket.time_to(at, bucket.live_level(), 0))
            }
            Level::Window(window) => {
                cell.inspect(|&cell| window.charge(self.cells, cell, cost.0));
                let change = Change { add: cost.0, mark: cost.0, gross: cost.0, ..Change::NONE };
                (change, cell.and_then(|cell| self.cells.get(cell)).map(|cell| cell.expires_at))
            }
            Level::Tally => return at,
        };
        self.record(cell, change);
        until.unwrap_or(at)
    }

    /// Makes a [`crate::Shape::Block`] counter block until `until`, or longer if it already does.
    pub fn block(&mut self, until: Instant) -> Result<()> {
        let cell = self.prepare(&Policy::BLOCK, Amount(1), until.min(NEVER))?;
        self.charge(Amount(1), cell, None);
        Ok(())
    }

    /// When the block on a [`crate::Shape::Block`] counter ends, if there is one.
    pub fn blocked_until(&mut self, now: Instant) -> Option<Instant> {
        let reading = self.read(&Policy::BLOCK, now);
        (reading.used > Amount::ZERO).then_some(reading.reset_at)
    }

    pub(super) fn record(&mut self, cell: Option<C::Ref>, change: Change) {
        self.counter.holders += u32::from(self.hold.is_empty());
        if let (Some(refunds), Some(at)) = (&mut self.hold.by_cell, cell) {
            self.cells.get(at).inspect(|cell| refunds.add(at, cell, &change));
        }
        let step = Step { owner: self.owner, cell, change };
        self.hold.push(step, |cell| self.cells.get(cell).is_some());
    }

    /// Makes the hold final, and empties it. Neither allocates nor fails.
    pub fn commit(&mut self) {
        if self.hold.is_empty() {
            return;
        }
        if !self.hold.notes.is_empty() {
            self.counter.estimates = self.committed_estimates();
        }
        self.counter.commits = self.counter.commits.wrapping_add(1);
        match &mut self.counter.level {
            Level::Bucket(bucket) => bucket.commit(&self.hold.change()),
            Level::Window(window) => {
                for (cell, change) in self.hold.cell_steps() {
                    window.commit(self.cells, cell, &change);
                }
            }
            Level::Tally => {
                for (cell, change) in self.hold.cell_steps() {
                    tally::finish(self.cells, cell, &change, true);
                }
            }
        }
        self.effect =
            self.effect.max(if self.hold.refunds { Effect::Shrank } else { Effect::Grew });
        self.hold.steps.clear();
        self.release();
    }

    /// Drops the steps of `owner` and of all that started after it. Neither allocates nor fails.
    pub fn roll_back(&mut self, owner: Owner) {
        if self.hold.is_empty() {
            return;
        }
        while let Some(note) = self.hold.notes.pop_if(|note| note.owner >= owner) {
            if let Entry::Opened(receipt) = &note.entry {
                self.counter.estimates.close(receipt, self.counter.at);
            }
        }
        self.hold.forfeited = 0;
        self.update_forfeited(0);
        let gross = self.hold.change().gross;
        while let Some(&step) = self.hold.steps.last().filter(|step| step.owner >= owner) {
            self.hold.steps.pop();
            self.hold.by_cell = None;
            match (&mut self.counter.level, step.cell) {
                (Level::Window(window), Some(cell)) => {
                    window.update(self.cells, cell, |cell| cell.held -= step.change.gross);
                }
                (Level::Tally, Some(cell)) => tally::finish(self.cells, cell, &step.change, false),
                _ => {}
            }
        }
        if let Level::Bucket(bucket) = &mut self.counter.level {
            let remaining = self.hold.change();
            let dropped = gross - remaining.gross;
            let estimates = &mut self.counter.estimates;
            estimates.add_loss(dropped.min(bucket.at_risk(0)).min(estimates.total()));
            bucket.roll_back(dropped, &remaining);
        }
        if self.hold.is_empty() {
            self.release();
        }
    }

    fn release(&mut self) {
        (self.hold.refunds, self.hold.vouches, self.hold.by_cell) = (false, false, None);
        self.hold.notes.clear();
        self.hold.forfeited = 0;
        self.counter.holders = self.counter.holders.saturating_sub(1);
    }
}

pub(super) fn too_much_debt() -> Error {
    Error::past_limit("the counter cannot take on more debt")
}

/// The hold's index of its refunds, brought up to date.
pub(super) fn own_refunds<'a, C: Cells>(
    hold: &'a mut Hold<C::Ref>,
    window: &Window,
    cells: &C,
) -> &'a mut Refunds<C::Ref> {
    let known = hold.by_cell.take().filter(|own| own.versions.refunds == window.versions.refunds);
    let own =
        known.unwrap_or_else(|| Box::new(Refunds::new(hold.cell_steps(), cells, window.versions)));
    let own = hold.by_cell.insert(own);
    if own.versions.charges != window.versions.charges {
        (own.versions, own.charged_until) = (window.versions, Instant::MAX);
    }
    own.forget_expired(cells);
    own
}
