//! What a quota's counter of usage knows beside its sum, for the sake of the key's account.
//!
//! A key with no account has only that sum. An account that opens in mid-period has to split it
//! into allowance and debt, and [`Cover::within`] says where. One figure can do that for as long as
//! a debt and a change of limit do not meet, so the charge that would make them meet opens the account.

use serde::{Deserialize, Serialize};

use super::notes::Owner;
use crate::terms::{is_amount, is_instant};
use crate::time::{Instant, NEVER};

/// Amounts are in millionths. Stored by position.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(4))]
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
    pub limit: Option<i128>,
    /// `listed_until` as an erasure has left it.
    pub unlists: Option<Instant>,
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

    /// Whether more is used than the plan has covered.
    pub fn has_debt(&self, total: i128) -> bool {
        *self != Self::default() && { self.within } < total
    }

    /// Joins a subscriber's cover with its publisher's. Each may have seen only a part of `total`.
    /// Unless one has seen a debt, the rest was within the plan as far as either limit allows.
    pub fn joined(self, publishers: Self, [we_owe, they_owe]: [bool; 2], total: i128) -> Self {
        if self == Self::default() {
            return publishers;
        }
        let covered =
            if they_owe { Self::UNKNOWN } else { total.min(self.limit.max(publishers.limit)) };
        let most = covered.max(self.within).max(publishers.within);
        Self {
            // What the publisher's plan covered may have been given back here, before the debt.
            within: if we_owe { self.within } else { most },
            limit: self.limit,
            listed_until: self.listed_until.max(publishers.listed_until),
            retained_at: self.retained_at.max(publishers.retained_at),
        }
    }

    /// How much of `total` was within the plan, as far as a charge under `limit` can tell. In what
    /// version 0.2.0 stored, a debt cannot be told from a downgrade until a limit covers it.
    pub fn within_of(&self, total: i128, limit: i128) -> Option<i128> {
        match self.within {
            Self::UNKNOWN => (total <= self.limit.max(limit)).then_some(total),
            within => Some(within.min(total)),
        }
    }
}
