//! The operations on a counter, as one transaction sees it.

use super::bucket::Bucket;
use super::cells::Cells;
use super::change::Change;
use super::hold::{HeldChange, Hold};
use super::level::{Counter, Level};
use super::lines::Lines;
use super::notes::{Owner, Remark};
use super::refunds::Refunds;
use super::window::Window;
use crate::amount::Amount;
use crate::error::{Error, Result};
use crate::policy::{Policy, Shape};
use crate::terms::Standing;
use crate::time::{Instant, NEVER};

/// How many cells a call looks through only to report when more comes free.
const REFILL_CELLS: usize = 32;

/// What an operation did to the final state, which is all that is ever stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum StateChange {
    Unchanged,
    Grew,
    /// A stored copy may now have too much, or outlast the counter, so adding to it will not do.
    NeedsRewrite,
}

/// What an operation did to the sum of a window's final cells.
#[derive(Debug, Clone, Copy, Default)]
pub struct Growth {
    /// All earlier charges had expired.
    pub is_from_empty: bool,
    /// What its commit has added, less what that has taken, in millionths.
    pub added: i128,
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

    pub(crate) fn of_account(standing: Standing, policy: &Policy, now: Instant) -> Self {
        let used = Amount(standing.used());
        let remaining = policy.limit.map(|limit| Amount(standing.balance(limit.0).max(0)));
        Self { used, remaining, reset_at: if used > Amount::ZERO { standing.until } else { now } }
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

type HoldOn<C> = Hold<<C as Cells>::Ref, <<C as Cells>::Lines as Lines>::Pin>;

/// Exclusive access to a counter, on behalf of one transaction.
pub struct CounterMut<'a, C: Cells> {
    pub(super) counter: &'a mut Counter,
    pub(super) cells: &'a mut C,
    pub(super) hold: &'a mut HoldOn<C>,
    pub(super) owner: Owner,
    pub effect: StateChange,
    pub growth: Growth,
    /// What is final and expires after this is not pruned, since time may yet go back to it.
    pub keep_after: Instant,
    /// Set for an attempt on an account whose rule this subtransaction has cleared. The account
    /// outlives the clearing and learns of it from the attempt, which therefore cannot be final. It is
    /// held, but only the clearer's rollback drops it. Like any attempt, it takes the transaction's
    /// other changes for another's.
    pub clearer: Option<Owner>,
}

impl<'a, C: Cells> CounterMut<'a, C> {
    /// Changes go into `hold`, as steps of `owner`, and are final after [`Self::commit`].
    pub fn new(
        counter: &'a mut Counter,
        cells: &'a mut C,
        hold: &'a mut HoldOn<C>,
        owner: Owner,
    ) -> Self {
        let (effect, growth) = (StateChange::Unchanged, Growth::default());
        let mut this =
            Self { counter, cells, hold, owner, effect, growth, keep_after: NEVER, clearer: None };
        this.update_lapsed(0);
        this
    }

    /// Works out how much the hold's settlements can no longer give back at `now`.
    fn update_lapsed(&mut self, now: Instant) {
        let Some(returns) = self.hold.returns() else { return };
        let mut counter = *self.counter;
        counter.pass_time(counter.time(now), true);
        let lapsed = returns.lapsed_by(counter.odometer(), counter.at);
        if std::mem::replace(&mut self.hold.lapsed, lapsed) != lapsed {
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
        let is_held = self.counter.holders > 0;
        self.counter.pass_time(now, is_held);
        match &mut self.counter.level {
            Level::Window(window) => {
                window.prune(self.cells, now, is_held, self.keep_after);
                self.growth.is_from_empty |= window.charged_until <= now;
            }
            Level::Tally(_) => self.advance_tally(now),
            Level::Bucket(bucket) => {
                if policy.rate.is_some_and(|rate| bucket.speed_up(rate)) {
                    self.effect = StateChange::NeedsRewrite;
                }
            }
        }
        self.update_lapsed(now);
    }

    /// A copy of a bucket as [`Self::advance`] would leave it.
    fn advanced(&self, mut bucket: Bucket, policy: &Policy, now: Instant) -> Bucket {
        bucket.drain(now - self.counter.at, true);
        if let Some(rate) = policy.rate {
            bucket.speed_up(rate);
        }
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
        self.update_lapsed(at);
        let target = policy
            .limit
            .zip(cost)
            .map(|(limit, cost)| Amount((limit.0 + policy.overage.0 - cost.0).max(0)));
        let (used, empty_at, fit) = match &mut self.counter.level {
            &mut Level::Bucket(bucket) => {
                let bucket = self.advanced(bucket, policy, at);
                let level = bucket.level(&self.hold.change());
                let empty_at = bucket.time_to(at, level, 0);
                let target = target.map(|target| bucket.size(target));
                let wait_until = target.and_then(|target| bucket.time_to(at, level, target));
                let booked = if bucket.shaper { cost } else { None };
                let slot = booked.and_then(|cost| {
                    let ahead = Amount((policy.burst.0 - cost.0).max(0));
                    bucket.time_to(at, level, bucket.size(ahead))
                });
                (bucket.amount(level), empty_at, Fit { wait_until, slot })
            }
            Level::Tally(_) => return self.judge_slots(policy, now, target),
            Level::Window(window) => {
                let refunds = self.hold.refunds.then(|| own_refunds(self.hold, window, self.cells));
                let within = window.cover.within;
                let mut view = window.view(self.cells, refunds);
                let used = view.used(policy.shape, at);
                // What a quota's plan covered before a downgrade is no debt.
                let covered = policy.limit.map_or(0, |limit| (within.min(used) - limit.0).max(0));
                let wait_until = target.and_then(|target| {
                    view.time_to(policy.shape, at, target.0 + covered, usize::MAX)
                });
                let empty_at = view.empty_at().filter(|&empty_at| empty_at > at);
                (Amount(used), empty_at, Fit { wait_until, slot: None })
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
        self.update_lapsed(at);
        let refill_at = match &mut self.counter.level {
            _ if target <= 0 => None,
            Level::Tally(_) => None,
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
            self.effect = StateChange::NeedsRewrite;
        }
        self.check_room(cost)?;
        let is_held = self.counter.holders > 0;
        match &mut self.counter.level {
            Level::Bucket(_) | Level::Tally(_) => Ok(None),
            Level::Window(window) => {
                window.open(self.cells, policy.shape, expires_at, is_held).map(Some)
            }
        }
    }

    fn check_room(&self, cost: Amount) -> Result<()> {
        let fits = match &self.counter.level {
            Level::Window(window) => window.total + cost.0 <= Amount::MAX_USAGE,
            Level::Bucket(bucket) => bucket.has_room(cost, self.counter.at),
            Level::Tally(_) => true,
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
                if let Some(cell) = cell {
                    window.charge(self.cells, cell, cost.0);
                }
                let change = Change { add: cost.0, mark: cost.0, gross: cost.0, ..Change::NONE };
                (change, cell.and_then(|cell| self.cells.get(cell)).map(|cell| cell.expires_at))
            }
            Level::Tally(_) => return at,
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
        let mut step = HeldChange { owner: self.owner, cell, expires_at: 0, change };
        if let Some((at, cell)) = cell.and_then(|at| Some((at, self.cells.get(at)?))) {
            step.expires_at = cell.expires_at;
            if let Some(refunds) = &mut self.hold.by_cell {
                refunds.add(at, &cell, &change);
            }
        }
        // A quota's steps outlive their cells, in case this is a subscriber: see `held_surplus`.
        let is_quota = self.is_quota();
        self.hold.push(step, |cell| is_quota || self.cells.get(cell).is_some());
    }

    /// Makes the hold final, and empties it. Neither allocates nor fails.
    pub fn commit(&mut self) {
        if self.hold.is_empty() {
            return;
        }
        if !self.hold.notes.is_empty() {
            self.counter.estimates = self.committed_estimates();
        }
        if !self.hold.cover_changes.is_empty() {
            self.set_cover(self.committed_cover());
        }
        self.counter.commits = self.counter.commits.wrapping_add(1);
        match &mut self.counter.level {
            Level::Bucket(bucket) => bucket.commit(&self.hold.change()),
            Level::Window(window) => {
                for (cell, change) in self.hold.cell_steps() {
                    window.commit(self.cells, cell, &change);
                    self.growth.added = self.growth.added.saturating_add(change.add);
                }
            }
            Level::Tally(tally) => {
                if let Some(lines) = self.hold.lines.take() {
                    lines.commit(tally, self.cells.lines_mut());
                }
            }
        }
        self.effect = self.effect.max(if self.hold.refunds {
            StateChange::NeedsRewrite
        } else {
            StateChange::Grew
        });
        self.hold.steps.clear();
        self.release();
    }

    /// Drops the steps of `owner` and of all that started after it. Neither allocates nor fails.
    pub fn roll_back(&mut self, owner: Owner) {
        if self.hold.is_empty() {
            return;
        }
        while let Some(note) = self.hold.notes.pop_if(|note| note.owner >= owner) {
            if let Remark::Opened(receipt) = &note.remark {
                self.counter.estimates.close(receipt, self.counter.at);
            }
        }
        while self.hold.cover_changes.pop_if(|change| change.owner >= owner).is_some() {}
        self.hold.lapsed = 0;
        self.update_lapsed(0);
        let gross = self.hold.change().gross;
        while let Some(&step) = self.hold.steps.last().filter(|step| step.owner >= owner) {
            self.hold.steps.pop();
            self.hold.by_cell = None;
            if let (Level::Window(window), Some(cell)) = (&mut self.counter.level, step.cell) {
                window.update(self.cells, cell, |cell| cell.held -= step.change.gross);
            }
        }
        if let (Level::Tally(tally), Some(lines)) = (&mut self.counter.level, &mut self.hold.lines)
        {
            lines.replay = None;
            lines.roll_back(tally, self.cells.lines_mut(), owner);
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
        (self.hold.refunds, self.hold.by_cell) = (false, None);
        self.hold.attempts.clear();
        self.hold.notes.clear();
        self.hold.cover_changes.clear();
        self.hold.lines = None;
        self.hold.lapsed = 0;
        self.counter.holders = self.counter.holders.saturating_sub(1);
    }
}

pub(super) fn too_much_debt() -> Error {
    Error::past_limit("the counter cannot take on more debt")
}

/// The hold's index of its refunds, brought up to date.
pub(super) fn own_refunds<'a, C: Cells>(
    hold: &'a mut HoldOn<C>,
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
