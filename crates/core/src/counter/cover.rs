//! What a quota's counter of usage knows beside its sum, for the sake of the key's account.
//!
//! A key with no account has only that sum. An account that opens in mid-period has to split it
//! into allowance and debt, and [`Cover::within`] says where. One figure can do that for as long as
//! a debt and a change of limit do not meet, so the charge that would make them meet opens the account.

use serde::{Deserialize, Serialize};

use super::access::CounterMut;
use super::cells::Cells;
use super::change::Change;
use super::delta::Delta;
use super::level::{Counter, Level};
use super::notes::Owner;
use super::state::State;
use crate::amount::Amount;
use crate::policy::Policy;
use crate::terms::{UNLIMITED, is_amount, is_instant};
use crate::time::{Instant, NEVER};

/// Amounts are in millionths. Stored by position.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(8))]
pub(super) struct Cover {
    /// The usage up to this much was within the plan, and stays so after a downgrade.
    pub within: i128,
    /// That of the latest charge to commit.
    pub limit: i128,
    /// The account takes the key's charges, and reports find the key by this counter until then.
    pub listed_until: Instant,
    /// Set while the account has yet to learn what became of the holds that were here when it
    /// opened. No cell expires meanwhile.
    pub retained_at: Instant,
}

/// What a transaction's commit does to the cover. Each includes those before it.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct CoverChange {
    pub owner: Owner,
    limit: Option<i128>,
    /// `listed_until` as an erasure has left it.
    unlists: Option<Instant>,
}

impl Cover {
    /// Stands for `within` in what version 0.2.0 stored.
    pub const UNKNOWN: i128 = -1;

    /// `None` unless a quota has been charged, which is how that is stored.
    pub fn stored(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }

    pub fn is_retained(&self) -> bool {
        self.retained_at > 0
    }

    /// The time as of which cells have expired.
    pub fn time(&self, now: Instant) -> Instant {
        if self.is_retained() { now.min(self.retained_at) } else { now }
    }

    /// Until when the counter is needed even if it is empty.
    pub fn lasts_until(&self) -> Option<Instant> {
        if self.is_retained() { Some(NEVER) } else { Some(self.listed_until).filter(|&at| at > 0) }
    }

    pub fn is_sound(&self) -> bool {
        (self.within == Self::UNKNOWN || is_amount(self.within))
            && is_amount(self.limit)
            && is_instant(self.listed_until)
            && is_instant(self.retained_at)
    }

    /// How much of `total` was within the plan, as far as a charge under `limit` can tell. In what
    /// version 0.2.0 stored, a debt cannot be told from a downgrade until a limit covers it.
    fn within_of(&self, total: i128, limit: i128) -> Option<i128> {
        match self.within {
            Self::UNKNOWN => (total <= self.limit.max(limit)).then_some(total),
            within => Some(within.min(total)),
        }
    }
}

impl<C: Cells> CounterMut<'_, C> {
    pub(super) fn cover(&self) -> Cover {
        match self.counter.level {
            Level::Window(window) => window.cover,
            _ => Cover::default(),
        }
    }

    pub(super) fn set_cover(&mut self, cover: Cover) {
        if let Level::Window(window) = &mut self.counter.level {
            window.cover = cover;
        }
    }

    /// The cover as committing the hold will leave it.
    pub(super) fn committed_cover(&self) -> Cover {
        let (cover, own) = (self.cover(), self.hold.cover_change());
        let cover = Cover { limit: own.limit.unwrap_or(cover.limit), ..cover };
        if own.unlists == Some(cover.listed_until) {
            return Cover { listed_until: 0, retained_at: 0, ..cover };
        }
        cover
    }

    /// Adds to the latest step.
    fn change_cover(&mut self, change: CoverChange) {
        self.hold.cover_changes.pop_if(|last| last.owner >= self.owner);
        self.hold.cover_changes.push(CoverChange { owner: self.owner, ..change });
    }

    /// The most that any outcome of the open transactions leaves used.
    fn total(&mut self, policy: &Policy, now: Instant) -> i128 {
        let at = self.time(now);
        match &mut self.counter.level {
            Level::Window(window) => window.view(self.cells, None).used(policy.shape, at),
            _ => 0,
        }
    }

    /// The policy that an overrun is charged under.
    pub fn latest_policy(&mut self, reserved: &Policy, now: Instant) -> Policy {
        if !self.usage(now).is_sure(self.time(now)) {
            return *reserved;
        }
        Policy { limit: Some(Amount(self.committed_cover().limit)), ..*reserved }
    }

    /// Whether only an account could tell, after this charge, what a rollback or a cancellation
    /// leaves of a debt: the charge pays one off with a higher limit, or makes one under a lower.
    pub fn outgrows_sum(&mut self, policy: &Policy, cost: Amount, now: Instant) -> bool {
        let (cover, limit) = (self.cover(), policy.limit.map_or(UNLIMITED, |limit| limit.0));
        let total = self.total(policy, now);
        let Some(within) = cover.within_of(total, limit) else { return false };
        cost > Amount::ZERO && (within > limit || within < total.min(limit))
    }

    pub(crate) fn fits(&mut self, policy: &Policy, cost: Amount, now: Instant) -> bool {
        let used = self.read(policy, now).used;
        policy.limit.is_none_or(|limit| used.0 + cost.0 <= limit.0 + policy.overage.0)
    }

    /// Notes that a quota has just been charged `cost`, and so has no account.
    pub(crate) fn note_cover(&mut self, policy: &Policy, cost: Amount) {
        let limit = policy.limit.map_or(UNLIMITED, |limit| limit.0);
        let total = self.total(policy, self.counter.at);
        let mut cover = Cover { listed_until: 0, retained_at: 0, ..self.cover() };
        let Some(within) = cover.within_of(total - cost.0, limit) else {
            return self.set_cover(cover);
        };
        cover.within = within.max(total.min(limit));
        if total == cost.0 {
            cover.limit = limit;
        }
        self.set_cover(cover);
        if self.hold.cover_change().limit.unwrap_or(cover.limit) != limit {
            self.change_cover(CoverChange { limit: Some(limit), ..self.hold.cover_change() });
        }
    }

    /// Has the counter last until then, and this transaction save it.
    pub(crate) fn keep_listed(&mut self, until: Instant, is_retained: bool, now: Instant) {
        self.advance(&Policy::ACCOUNT, now);
        let cover = self.cover();
        let retained_at = if is_retained { cover.time(self.counter.at) } else { 0 };
        self.set_cover(Cover { listed_until: until.max(cover.listed_until), retained_at, ..cover });
        self.record(None, Change::NONE);
    }

    /// Undoes that as of the commit, unless the key is charged meanwhile.
    pub fn unlist(&mut self) {
        let cover = self.cover();
        if cover.lasts_until().is_none() {
            return;
        }
        // It no longer lasts through the period, so any charge lists the key anew.
        let listed_until = (cover.listed_until - 1).max(0);
        self.set_cover(Cover { listed_until, ..cover });
        self.record(None, Change { refunds: true, ..Change::NONE });
        self.change_cover(CoverChange { unlists: Some(listed_until), ..self.hold.cover_change() });
    }
}

impl State {
    /// Whether an account may have yet to learn this counter's sum.
    pub fn is_retained(&self) -> bool {
        self.cover.is_some_and(|cover| cover.is_retained())
    }
}

impl Delta {
    /// The same, as of this change.
    pub fn is_retained(&self) -> bool {
        self.cover.is_some_and(|cover| cover.is_retained())
    }
}

impl Counter {
    /// See [`State::is_retained`].
    pub fn is_retained(&self) -> bool {
        matches!(self.level, Level::Window(window) if window.cover.is_retained())
    }
}
