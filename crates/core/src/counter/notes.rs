//! What one open transaction has done to a counter's estimates.

use super::estimates::Receipt;
use crate::time::Instant;

/// The subtransaction that a step belongs to. One that starts later has a higher number.
pub type Owner = u32;

/// For what adds no step. It is below every owner, so rolling it back drops all steps.
pub const NO_OWNER: Owner = 0;

#[derive(Debug, Clone, Copy)]
pub(super) enum Remark {
    /// Counts at once, and is undone by a rollback.
    Opened(Receipt),
    /// Counts only from the commit, as `Refunded` does.
    Closed(Receipt),
    Refunded,
}

/// How far a counter has come. Two of these can be compared only if it was held all the time
/// between them.
#[derive(Debug, Clone, Copy)]
pub(super) struct Odometer {
    pub commits: u32,
    pub drained: i128,
    pub lost: i128,
}

/// All that a transaction has given back so far, in millionths.
#[derive(Debug, Clone, Copy)]
pub(super) struct Returns {
    /// The counter's odometer at the first refund or settlement.
    pub since: Odometer,
    /// By refunds and resets.
    pub refunded: i128,
    /// What of that came out of estimates, as far as could be told at the time.
    pub wiped: i128,
    /// By settlements.
    pub settled: i128,
    /// When the first of their estimates expires.
    pub expires_at: Instant,
}

impl Returns {
    pub fn new(since: Odometer) -> Self {
        Self { since, refunded: 0, wiped: 0, settled: 0, expires_at: Instant::MAX }
    }

    /// What the refunds take out of estimates if they commit now.
    pub fn wiped_by(&self, now: Odometer) -> i128 {
        if now.commits != self.since.commits {
            return self.refunded;
        }
        self.refunded.min(self.wiped.saturating_add(now.drained - self.since.drained))
    }

    /// What the settlements can no longer give back: it may have drained or been wiped meanwhile,
    /// and another transaction's charges have taken its place.
    pub fn lapsed_by(&self, now: Odometer, at: Instant) -> i128 {
        if now.commits == self.since.commits {
            return 0;
        }
        if at >= self.expires_at {
            // Losses are no longer counted. With no refunds to spare, the answer need never change.
            return if self.refunded == 0 { i128::MAX } else { self.settled };
        }
        let drained = now.drained - self.since.drained;
        self.settled.min(drained.saturating_add(now.lost - self.since.lost)).max(0)
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Note {
    pub owner: Owner,
    pub remark: Remark,
    /// Includes all earlier notes, so that no call has to add them up.
    pub returns: Option<Returns>,
}
