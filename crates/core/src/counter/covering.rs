//! Keeping a quota's [`Cover`] up to date, as one transaction sees it.

use super::access::CounterMut;
use super::cells::Cells;
use super::change::Change;
use super::cover::{Cover, CoverChange};
use super::level::Level;
use crate::amount::Amount;
use crate::policy::Policy;
use crate::terms::UNLIMITED;
use crate::time::Instant;

impl<C: Cells> CounterMut<'_, C> {
    pub(super) fn cover(&self) -> Cover {
        match self.counter.level {
            Level::Window(window) => window.cover,
            _ => Cover::default(),
        }
    }

    /// Whether this is a quota's sum that has been charged. Nothing else has a cover.
    pub(super) fn is_quota(&self) -> bool {
        self.cover().stored().is_some()
    }

    pub(super) fn has_debt(&self) -> bool {
        let Some(cover) = self.cover().stored() else { return false };
        let now = cover.time(self.counter.at);
        let live = self.cells.iter().filter(|(_, cell)| cell.expires_at > now);
        cover.has_debt(live.map(|(_, cell)| cell.total()).sum())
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

    /// Whether only an account can take a charge that counts until `until`.
    pub fn outgrows_sum(
        &mut self,
        policy: &Policy,
        cost: Amount,
        until: Instant,
        now: Instant,
    ) -> bool {
        let (total, limit) = (self.total(policy, now), policy.limit.map_or(UNLIMITED, |it| it.0));
        // It pays a debt off with a higher limit, or makes one under a lower. A sum could not tell
        // what a rollback or a cancellation leaves of that debt.
        let moves_debt = (self.cover().within_of(total, limit))
            .is_some_and(|within| within > limit || within < total.min(limit));
        // After a change of anchor or time zone, it would share the cell of a period that ends
        // later. That cell is pruned first only if nothing is used or held.
        let ends_sooner = self.cells.last().is_some_and(|(_, last)| last.expires_at > until)
            && (total > 0 || self.counter.is_held());
        cost > Amount::ZERO && (moves_debt || ends_sooner)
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
