//! What a key's account reads of its counter of usage.

use smallvec::SmallVec;

use super::access::{CounterMut, own_refunds};
use super::cells::{Cell, Cells};
use super::cover::Cover;
use super::level::Level;
use crate::account::Fact;
use crate::line::Carried;
use crate::time::Instant;

/// What a quota's counter of usage has.
#[derive(Debug, Clone, Default)]
pub struct PlainUsage {
    /// Oldest first. There are several only after a change of anchor or time zone.
    sums: SmallVec<[Sum; 1]>,
    /// With this transaction's changes.
    pub(super) cover: Cover,
    pub(super) has_estimates: bool,
    pub(super) is_held: bool,
    pub(super) is_held_by_others: bool,
    /// It only tells what earlier carrying has come to.
    carries_nothing: bool,
}

/// One period's, in millionths.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Sum {
    pub until: Instant,
    /// What is final.
    pub kept: i128,
    /// The same with this transaction's changes, and that with what others may yet add.
    pub sure: i128,
    pub most: i128,
}

impl PlainUsage {
    pub(super) fn running(&self, at: Instant) -> impl Iterator<Item = &Sum> {
        self.sums.iter().filter(move |sum| sum.until > at && !self.carries_nothing)
    }

    pub(crate) fn is_running(&self, at: Instant) -> bool {
        self.running(at).next().is_some()
    }

    /// When the last running period with usage ends.
    pub fn until(&self, at: Instant) -> Option<Instant> {
        self.running(at).last().map(|sum| sum.until)
    }

    /// Whether some will be left whatever other transactions do.
    pub(super) fn is_sure(&self, at: Instant) -> bool {
        self.running(at).any(|sum| sum.sure > 0)
    }

    pub(crate) fn carry_nothing(&mut self) {
        self.carries_nothing = true;
    }

    /// As if all other transactions had rolled back.
    pub(crate) fn drop_other_holds(&mut self) {
        self.sums.iter_mut().for_each(|sum| sum.most = sum.sure);
        self.is_held_by_others = false;
    }

    pub(crate) fn is_retained(&self) -> bool {
        self.cover.is_retained()
    }

    pub(crate) fn listed_until(&self) -> Instant {
        self.cover.listed_until
    }

    /// What was carried over, with the amount that its period has now.
    pub(super) fn outcome(&self, carried: Carried, amount: fn(&Sum) -> i128) -> Carried {
        let amount = self.sums.iter().find(|sum| sum.until == carried.period.end).map_or(0, amount);
        // A subscriber's cover includes its surplus, as its sum does.
        let within = { carried.within }.map(|within| within.max(self.cover.within));
        Carried { amount, within, limit: self.cover.limit, is_provisional: false, ..carried }
    }

    /// What a fact of this counter's cycle has carried over for sure, if it is such a one.
    pub(super) fn complete(&self, fact: &Fact) -> Option<Carried> {
        let carried = fact.carried()?;
        let is_here = carried.is_provisional && self.is_retained();
        Some(if is_here { self.outcome(carried, |sum| sum.sure) } else { carried })
    }
}

impl<C: Cells> CounterMut<'_, C> {
    /// Reads a quota's counter of usage.
    pub fn usage(&mut self, now: Instant) -> PlainUsage {
        let at = self.cover().time(self.time(now));
        let mut usage = PlainUsage {
            cover: self.committed_cover(),
            has_estimates: !self.counter.estimates.is_empty(),
            is_held: self.counter.is_held(),
            is_held_by_others: self.counter.holders > u32::from(!self.hold.is_empty()),
            ..PlainUsage::default()
        };
        let Level::Window(window) = &self.counter.level else { return usage };
        let is_live = |(_, cell): &(_, Cell)| cell.expires_at > at && cell.total() > 0;
        for (place, cell) in self.cells.iter().filter(is_live) {
            let own = (!self.hold.is_empty()).then(|| own_refunds(self.hold, window, self.cells));
            usage.sums.push(Sum {
                until: cell.expires_at,
                kept: cell.kept,
                sure: own.as_ref().map_or(cell.kept, |own| own.refundable(place, &cell)),
                most: cell.total() - own.map_or(0, |own| own.refunded(place)),
            });
        }
        usage
    }
}
