//! Changing what has been charged: refunds, resets, and the settling of estimates.

use super::access::{CounterMut, own_refunds};
use super::bucket::Bucket;
use super::cells::{Cell, Cells};
use super::change::Change;
use super::estimates::{Estimates, Receipt, Reserving};
use super::level::Level;
use super::notes::{Note, Remark, Returns};
use crate::amount::Amount;
use crate::error::Result;
use crate::policy::Policy;
use crate::time::{Instant, NEVER};

/// A correction, up or down, of an earlier charge.
#[derive(Debug, Clone, Copy)]
pub struct Amendment {
    /// Until when the charge counts.
    pub until: Instant,
    /// A reservation from version 0.1.0 has none.
    pub receipt: Option<Receipt>,
    pub by: Amount,
}

impl<C: Cells> CounterMut<'_, C> {
    /// Gives back `amount`, newest charges first. Slots are never refunded.
    pub fn refund(&mut self, amount: Amount) {
        if !self.is_shaper() && !matches!(self.counter.level, Level::Tally(_)) {
            self.give_back(amount.0);
        }
    }

    pub fn reset(&mut self) {
        self.give_back(i128::MAX);
    }

    fn is_shaper(&self) -> bool {
        matches!(self.counter.level, Level::Bucket(Bucket { shaper: true, .. }))
    }

    /// Takes from the newest cells first, and never what other transactions hold.
    fn give_back(&mut self, amount: i128) {
        match &mut self.counter.level {
            _ if amount == 0 => {}
            Level::Tally(_) => self.empty_lines(),
            Level::Bucket(bucket) if bucket.live_level() == 0 => {}
            &mut Level::Bucket(bucket) => {
                let level = bucket.own_amount(&self.hold.change());
                let wiped = self.counter.estimates.share_of_fall(level, (level - amount).max(0));
                self.record(None, bucket.refund(amount));
                self.note_refund(amount, wiped);
            }
            Level::Window(window) => {
                let refunds = own_refunds(self.hold, window, self.cells);
                let mut view = window.view(self.cells, Some(refunds));
                let mut left = amount.min(view.total());
                let mut next = view.last_charged().map(|(cell, _)| cell);
                while let Some(cell) = next
                    && left > 0
                {
                    left -= self.refund_from(cell, left);
                    next = self.cells.before(cell);
                }
            }
        }
    }

    /// Takes up to `amount` from one cell of a window, and returns what it had and what was taken.
    fn take_from(&mut self, at: C::Ref, amount: i128) -> (i128, i128) {
        let (Level::Window(window), Some(cell)) = (&self.counter.level, self.cells.get(at)) else {
            return (0, 0);
        };
        let had = own_refunds(self.hold, window, self.cells).refundable(at, &cell);
        let taken = amount.min(had);
        if taken > 0 {
            self.record(Some(at), Change::refund(taken, 0, 1));
        }
        (had, taken)
    }

    /// The same for a refund, which may take what is an estimate. Returns what was taken.
    fn refund_from(&mut self, at: C::Ref, amount: i128) -> i128 {
        let ((had, taken), estimates) = (self.take_from(at, amount), self.counter.estimates);
        if taken > 0 {
            let is_newer =
                self.cells.get(at).is_some_and(|cell| cell.expires_at > estimates.last_cell);
            let wiped = if is_newer { 0 } else { estimates.share_of_fall(had, had - taken) };
            self.note_refund(taken, wiped);
        }
        taken
    }

    fn note_refund(&mut self, amount: i128, wiped: i128) {
        let mut returns = self.returns();
        returns.refunded = returns.refunded.saturating_add(amount);
        returns.wiped = returns.wiped.saturating_add(wiped);
        self.hold.note(Note {
            owner: self.owner,
            remark: Remark::Refunded,
            returns: Some(returns),
        });
    }

    fn returns(&self) -> Returns {
        self.hold.returns().unwrap_or_else(|| Returns::new(self.counter.odometer()))
    }

    /// Makes an estimate of the charge that has just been made, and that counts until `until`.
    pub(crate) fn reserve(
        &mut self,
        cost: Amount,
        until: Instant,
        reserving: Reserving,
    ) -> Option<Receipt> {
        if self.is_shaper() {
            return None;
        }
        let (mut expires_at, wiped) = (NEVER.min(self.counter.at + reserving.ttl), self.wiped());
        let estimates = &mut self.counter.estimates;
        if let Level::Window(_) = self.counter.level {
            expires_at = expires_at.min(until);
            estimates.last_cell = until.max(estimates.last_cell);
        }
        let receipt = estimates.open(cost.0, expires_at, reserving.nonce, wiped);
        // The receipt relies on a loss of at least this much.
        let returns = self.hold.returns().map(|returns| Returns { wiped, ..returns });
        self.hold.note(Note { owner: self.owner, remark: Remark::Opened(receipt), returns });
        Some(receipt)
    }

    /// Advances the counter, and does all that can fail of an [`Self::amend`]. A bucket that has
    /// a level keeps its rate, which may be from a later call than the one that is amended.
    pub fn prepare_amendment(
        &mut self,
        policy: &Policy,
        now: Instant,
        amendment: &Amendment,
    ) -> Result<()> {
        let any_rate = Policy { rate: None, ..*policy };
        self.advance(&any_rate, now);
        if matches!(self.counter.level, Level::Bucket(bucket) if bucket.live_level() == 0) {
            self.advance(policy, now);
        }
        match self.counter.level {
            _ if amendment.by <= Amount::ZERO => Ok(()),
            Level::Window(_) if amendment.until <= self.counter.at => Ok(()),
            _ => self.prepare(&any_rate, amendment.by, amendment.until).map(|_| ()),
        }
    }

    /// Corrects a charge, and closes its estimate. What has expired, drained or been wiped is not
    /// given back, since others have had the use of it.
    pub fn amend(&mut self, policy: &Policy, &Amendment { until, receipt, by }: &Amendment) {
        let left = until - self.counter.at;
        match self.counter.level {
            Level::Tally(_) => return,
            _ if by <= Amount::ZERO => {}
            Level::Bucket(_) => _ = self.charge(by, None, None),
            Level::Window(_) if left <= 0 => {}
            Level::Window(_) => {
                let at = self.counter.at;
                let latest = policy.shape.is_quota().then(|| self.latest_policy(policy, at));
                self.charge(by, self.cells.first_from(until), None);
                if let Some(latest) = latest {
                    self.note_cover(&latest, by);
                }
            }
        }
        let excess = (-by.0).max(0);
        match (receipt, policy.rate) {
            (Some(receipt), _) => self.close(policy, until, receipt, excess),
            (None, _) if left <= 0 => {}
            (None, Some(rate)) => self.refund(Amount(excess).min(rate.amount_in(left))),
            (None, None) => {
                if let Some(at) = self.cell_of(policy, until) {
                    self.refund_from(at, excess);
                }
            }
        }
    }

    /// How much of an estimate can still come back.
    pub(crate) fn left_of(&self, receipt: &Receipt) -> i128 {
        let at_risk = match &self.counter.level {
            Level::Bucket(bucket) => bucket.at_risk(self.hold.change().gross),
            Level::Window(_) | Level::Tally(_) => 0,
        };
        (self.counter.estimates.left_of(receipt, self.wiped(), self.counter.at) - at_risk).max(0)
    }

    /// Swaps an estimate for one with a new `ttl`, of as much as is left of it. The counter must
    /// have been advanced.
    pub fn renew(&mut self, until: Instant, receipt: Receipt, reserving: Reserving) -> Receipt {
        let left = self.left_of(&receipt);
        if left == 0 {
            return receipt;
        }
        self.record(None, Change::none(self.counter.scale()));
        let renewed = self.reserve(Amount(left), until, reserving).unwrap_or(receipt);
        let (remark, returns) = (Remark::Closed(receipt), self.hold.returns());
        self.hold.note(Note { owner: self.owner, remark, returns });
        renewed
    }

    fn close(&mut self, policy: &Policy, until: Instant, receipt: Receipt, excess: i128) {
        let mut returns = self.returns();
        let due = excess.min(self.left_of(&receipt));
        let given = match self.counter.level {
            _ if due == 0 => 0,
            Level::Bucket(bucket) => {
                self.record(None, bucket.refund(due));
                due
            }
            Level::Window(_) | Level::Tally(_) => {
                self.cell_of(policy, until).map_or(0, |at| self.take_from(at, due).1)
            }
        };
        if given > 0 {
            returns.settled += given;
            // An estimate that ends with its cell leaves nothing that others could have filled.
            if receipt.expires_at < until || policy.shape.is_bucket() {
                returns.expires_at = returns.expires_at.min(receipt.expires_at);
            }
        } else if self.counter.estimates.is_empty() {
            return;
        } else {
            // Only a hold with a step is committed or rolled back.
            self.record(None, Change::none(self.counter.scale()));
        }
        let remark = Remark::Closed(receipt);
        self.hold.note(Note { owner: self.owner, remark, returns: Some(returns) });
    }

    /// The cell of a charge that counts until `until`, if it is still there.
    fn cell_of(&self, policy: &Policy, until: Instant) -> Option<C::Ref> {
        let is_own = |cell: Cell| policy.shape.are_neighbours(cell.expires_at, until);
        self.cells.first_from(until).filter(|&at| self.cells.get(at).is_some_and(is_own))
    }

    /// What this transaction's refunds take out of estimates.
    pub(super) fn wiped(&self) -> i128 {
        let Some(returns) = self.hold.returns() else { return 0 };
        let most = self.counter.estimates.total().max(returns.wiped);
        returns.wiped_by(self.counter.odometer()).min(most)
    }

    /// The estimates as committing the hold will leave them.
    pub(super) fn committed_estimates(&self) -> Estimates {
        let mut estimates = self.counter.estimates;
        estimates.add_loss(self.wiped());
        for note in &self.hold.notes {
            if let Remark::Closed(receipt) = &note.remark {
                estimates.close(receipt, self.counter.at);
            }
        }
        estimates
    }
}
