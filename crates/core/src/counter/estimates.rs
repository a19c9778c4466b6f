//! How much of a reservation's estimate a counter still has, and so can give back.
//!
//! Estimates are taken to lie at the bottom of the level. While the level stays above their sum,
//! draining and refunds take from other charges. What it falls below that sum is `lost`. Any one
//! estimate may have borne all of the loss since it was made, so it gets back that much less.

use serde::{Deserialize, Serialize};

use crate::amount::Amount;
use crate::time::{DAY, Instant, NEVER, Span};

/// For how long after its `ttl` a reservation's overrun is still charged.
pub const GRACE: Span = DAY;

/// Makes a call's charges estimates.
#[derive(Debug, Clone, Copy)]
pub struct Reserving {
    pub ttl: Span,
    /// A random number.
    pub nonce: u64,
}

impl Reserving {
    /// Until when charges that are made at `now` can be corrected.
    pub fn forgotten_at(&self, now: Instant) -> Instant {
        NEVER.min(now + self.ttl + GRACE)
    }
}

/// What a reservation keeps of a counter, to claim its estimate back with. Stored by position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    series: u64,
    number: u32,
    lost: i128,
    pub(super) amount: i128,
    /// From when on nothing comes back.
    pub(super) expires_at: Instant,
}

impl Receipt {
    pub(crate) fn is_sound(&self) -> bool {
        self.lost >= 0 && (0..=Amount::MAX.0).contains(&self.amount)
    }
}

/// Estimates that have all expired by one instant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(4))]
struct Group {
    amount: i128,
    expires_at: Instant,
}

/// A counter's open estimates, in millionths. Stored by position.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(4))]
pub(super) struct Estimates {
    /// Tells this counter from one that a crash has wiped. Drawn anew when no estimate is open.
    series: u64,
    /// How many estimates have been made. A copy from before one was made has a lower count.
    count: u32,
    /// A running total of what draining and refunds have taken from the estimates.
    lost: i128,
    /// Whatever outlasts `sooner` joins `later`, which then takes its place. So an abandoned
    /// estimate is forgotten at most one more lifetime after its own.
    sooner: Group,
    later: Group,
    /// A window has no estimate in a cell that expires after this.
    pub last_cell: Instant,
}

impl Estimates {
    pub fn is_empty(&self) -> bool {
        self.sooner.amount == 0
    }

    pub fn total(&self) -> i128 {
        self.sooner.amount + self.later.amount
    }

    pub fn lost(&self) -> i128 {
        self.lost
    }

    pub fn add_loss(&mut self, amount: i128) {
        self.lost = self.lost.saturating_add(amount);
    }

    /// How much of a fall from one level to another comes out of the estimates.
    pub fn share_of_fall(&self, from: i128, to: i128) -> i128 {
        (from.min(self.total()) - to).max(0)
    }

    pub fn expire(&mut self, now: Instant) {
        for _ in 0..2 {
            if self.is_empty() || self.sooner.expires_at <= now {
                (self.sooner, self.later) = (self.later, Group::default());
            }
        }
    }

    /// `wiped` is what the same transaction's earlier refunds will add to the loss.
    pub fn open(&mut self, amount: i128, expires_at: Instant, nonce: u64, wiped: i128) -> Receipt {
        if self.is_empty() {
            (self.series, self.sooner.expires_at) = (nonce, expires_at);
        }
        let group = self.group(expires_at);
        group.amount = (group.amount + amount).min(MAX_TOTAL);
        group.expires_at = expires_at.max(group.expires_at);
        self.count = self.count.wrapping_add(1);
        let lost = self.lost.saturating_add(wiped);
        Receipt { series: self.series, number: self.count, lost, amount, expires_at }
    }

    pub fn close(&mut self, receipt: &Receipt, now: Instant) {
        // A joined sum may not include the estimate, and has to last for the other receipts.
        if self.has(receipt, now) && receipt.series == self.series {
            let group = self.group(receipt.expires_at);
            group.amount = (group.amount - receipt.amount).max(0);
            self.expire(now);
        }
    }

    /// How much of an estimate is sure to be there still.
    pub fn left_of(&self, receipt: &Receipt, wiped: i128, now: Instant) -> i128 {
        match self.lost.saturating_add(wiped) - receipt.lost {
            lost @ 0.. if self.has(receipt, now) => (receipt.amount - lost).max(0),
            _ => 0,
        }
    }

    fn has(&self, receipt: &Receipt, now: Instant) -> bool {
        !self.is_empty()
            && now < receipt.expires_at
            && (self.series == ANY_SERIES
                || (receipt.series == self.series && !is_after(receipt.number, self.count)))
    }

    /// Joins a subscriber's estimates in a window with its publisher's. Either may have some of the
    /// other's, so the larger sum stands for both. Until they expire, every receipt is honoured.
    pub fn joined(mut self, mut other: Self, now: Instant) -> Self {
        self.expire(now);
        other.expire(now);
        if self == other || other.is_empty() {
            return self;
        }
        if self.is_empty() {
            return other;
        }
        let expires_at = |it: Self| it.sooner.expires_at.max(it.later.expires_at);
        Self {
            series: ANY_SERIES,
            count: self.count.max(other.count),
            lost: self.lost.max(other.lost),
            sooner: Group {
                amount: self.total().max(other.total()),
                expires_at: expires_at(self).max(expires_at(other)),
            },
            later: Group::default(),
            last_cell: self.last_cell.max(other.last_cell),
        }
    }

    fn group(&mut self, expires_at: Instant) -> &mut Group {
        if expires_at <= self.sooner.expires_at { &mut self.sooner } else { &mut self.later }
    }

    /// Takes in a journal record's copy, whose own refunds have wiped `wiped`. Commits overlap, so
    /// either may know of estimates and losses that the other does not.
    pub fn merge(&mut self, record: &Self, wiped: i128, late: bool) {
        if !late && (self.series != record.series || self.is_empty()) {
            *self = *record;
            return;
        }
        let lost = self.lost.saturating_add(wiped).max(record.lost);
        if !late && !is_after(self.count, record.count) {
            *self = *record;
        }
        self.lost = lost;
    }

    /// `None` if there are none, which is how that is stored.
    pub fn stored(self) -> Option<Self> {
        (!self.is_empty()).then_some(self)
    }

    pub fn is_sound(&self) -> bool {
        let is_sound = |Group { amount, expires_at }| {
            (0..=MAX_TOTAL).contains(&amount) && (0..=NEVER).contains(&expires_at)
        };
        self.lost >= 0 && is_sound(self.sooner) && is_sound(self.later)
    }
}

/// See [`Estimates::joined`].
const ANY_SERIES: u64 = u64::MAX;
/// Far above any level, and far below an overflow.
const MAX_TOTAL: i128 = 1 << 120;

/// Compares counts that wrap around.
fn is_after(a: u32, b: u32) -> bool {
    a.wrapping_sub(b).cast_signed() > 0
}
