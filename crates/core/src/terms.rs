//! The terms on which a quota is charged, and what they leave to a key.
//!
//! These types are stored by position: see [`crate::encoding`].

use serde::{Deserialize, Serialize};

use crate::amount::Amount;
use crate::calendar::Period;
use crate::time::{Instant, NEVER, Span};

/// Stands for no limit. No counter can reach it.
pub(crate) const UNLIMITED: i128 = Amount::MAX_USAGE;

pub(crate) fn is_instant(at: Instant) -> bool {
    (0..=NEVER).contains(&at)
}

pub(crate) fn is_amount(millionths: i128) -> bool {
    Amount(millionths).is_sound()
}

/// One period of a quota's calendar. A quota with no period has one that never ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BillingPeriod {
    /// How long such periods are. Each length has an allowance of its own.
    pub cycle: Option<Period>,
    pub start: Instant,
    pub end: Instant,
    /// Until when the history keeps it, or 0.
    pub kept_until: Instant,
    /// Until when what is left of its allowance lasts as credit, or 0.
    pub rolls_until: Instant,
}

/// Tells one period from another. They sort by their end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct PeriodKey {
    pub end: Instant,
    pub cycle: Option<Period>,
}

impl PeriodKey {
    /// Stands for the period where its start is not known, given an instant in it.
    pub fn around(self, at: Instant) -> BillingPeriod {
        BillingPeriod::new(self.cycle, at, self.end)
    }

    /// Whether this is the period right after `earlier`, as far as their ends can tell.
    pub fn follows(self, earlier: Self) -> bool {
        let is_near = |cycle: Period| self.end - earlier.end < cycle.mean_length() * 3 / 2;
        self.cycle == earlier.cycle && self.cycle.is_some_and(is_near)
    }

    /// A number that tells it from the others on an account.
    pub fn number(self) -> u64 {
        let length = match self.cycle {
            None => 0,
            Some(Period::Hours(hours)) => 2 * u64::from(hours),
            Some(Period::Months(months)) => 2 * u64::from(months) + 1,
        };
        mix(self.end, length)
    }
}

/// A number that tells one such pair from the others on an account.
pub(crate) fn mix(at: Instant, number: u64) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    number.wrapping_mul(GOLDEN_RATIO) ^ at.cast_unsigned()
}

impl BillingPeriod {
    /// One that is neither kept nor rolled over.
    pub fn new(cycle: Option<Period>, start: Instant, end: Instant) -> Self {
        Self { cycle, start, end: end.min(NEVER), kept_until: 0, rolls_until: 0 }
    }

    /// Stands for a period under another anchor or time zone, of which only the end is known.
    pub(crate) fn ending_at(self, end: Instant) -> Self {
        if end == self.end {
            return self;
        }
        let kept_until = if self.kept_until > 0 { self.kept_until - self.end + end } else { 0 };
        Self {
            kept_until: kept_until.clamp(0, NEVER),
            ..Self::new(self.cycle, self.start.min(end), end)
        }
    }

    /// Tells the periods of version 0.2.0's history apart, which does not know their lengths.
    pub(crate) fn former_number(&self) -> u64 {
        (self.start ^ self.end.rotate_left(32)).cast_unsigned()
    }

    pub(crate) fn key(&self) -> PeriodKey {
        PeriodKey { end: self.end, cycle: self.cycle }
    }

    pub(crate) fn is_sound(&self) -> bool {
        (-NEVER..=NEVER).contains(&self.start)
            && [self.end, self.kept_until, self.rolls_until].into_iter().all(is_instant)
    }
}

/// What a charge is made under. Limits are in millionths.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(8))]
pub struct Terms {
    pub period: BillingPeriod,
    pub(crate) limit: i128,
    /// The limit without the override that has changed it, and when that override ends.
    pub(crate) plan_limit: i128,
    pub(crate) override_until: Instant,
    /// The rule's latest clearing as the charge was made, or 0. A late event has none.
    pub(crate) clearing: i64,
}

impl Terms {
    /// With no override.
    pub fn new(period: BillingPeriod, limit: Option<Amount>) -> Self {
        let limit = limit.map_or(UNLIMITED, |limit| limit.0);
        Self { period, limit, plan_limit: limit, override_until: 0, clearing: 0 }
    }

    pub(crate) fn rolls_over(&self) -> bool {
        self.period.rolls_until > 0
    }

    pub(crate) fn is_sound(&self) -> bool {
        self.period.is_sound()
            && is_amount(self.limit)
            && is_amount(self.plan_limit)
            && is_instant(self.override_until)
    }
}

/// Where a credit has come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CreditSource {
    /// With the id of the row that has its own id and its note.
    TopUp([u8; 16]),
    /// The allowance that a period has left.
    Rollover,
    /// All of the top-ups with one expiry that version 0.2.0 stored.
    Format2,
}

/// Tells one credit from another. They sort in the order in which they are spent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct CreditKey {
    pub expires_at: Instant,
    pub granted_at: Instant,
    pub number: u64,
}

/// A credit, apart from its amount.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreditTerms {
    pub source: CreditSource,
    pub expires_at: Instant,
    /// For how long after its expiry it is still listed.
    pub keep: Span,
}

impl CreditTerms {
    pub(crate) fn listed_until(&self) -> Instant {
        NEVER.min(self.expires_at + self.keep)
    }

    pub(crate) fn is_sound(&self) -> bool {
        is_instant(self.expires_at) && is_instant(self.keep)
    }
}

/// Where a key stands in its running period, in millionths.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(C, packed(8))]
pub(crate) struct Standing {
    /// How much of the allowance is gone.
    pub allowance: i128,
    /// The overage that counts against further calls.
    pub debt: i128,
    /// The part of `allowance` that version 0.2.0 had above the limit, whether by a debt or by a
    /// downgrade. It counts against calls, as it did. But it is not billed, and takes no credit.
    pub former_excess: i128,
    pub credit: i128,
    /// When all of the usage has expired, or 0 if the period has had no charge.
    pub until: Instant,
    /// When some of it expires, or a period rolls over. It is sooner only after a change of
    /// calendar.
    pub grows_at: Instant,
    /// More credit may come as periods end.
    pub rolls_over: bool,
}

impl Standing {
    /// What can be charged under `limit` with no overage. Negative in debt.
    pub fn balance(&self, limit: i128) -> i128 {
        (limit - self.allowance).max(-self.former_excess) + self.credit - self.debt
    }

    pub fn used(&self) -> i128 {
        self.allowance + self.debt
    }

    /// How much of the allowance a charge takes, and how much that pays of the charge and the debt.
    ///
    /// A higher limit covers earlier debt too. While the charge may yet be rolled back, that part
    /// is in the allowance and stays a debt, so that others are safe either way.
    pub fn cover(&self, amount: i128, limit: i128, is_sure: bool) -> (i128, i128) {
        let taken = (self.debt + amount).min((limit - self.allowance).max(0));
        (taken, if is_sure { taken } else { taken.min(amount) })
    }

    pub fn after_charge(self, amount: i128, terms: &Terms, is_sure: bool) -> Self {
        let (taken, covered) = self.cover(amount, terms.limit, is_sure);
        let unpaid = self.debt + amount - covered;
        let paid = unpaid.min(self.credit);
        let (end, adds_usage) = (terms.period.end, amount > 0 && (taken > 0 || unpaid > paid));
        let (grows_at, until) = if self.used() > 0 {
            (self.grows_at.min(end), if adds_usage { self.until.max(end) } else { self.until })
        } else {
            (end, end)
        };
        Self {
            allowance: self.allowance + taken,
            debt: unpaid - paid,
            credit: self.credit - paid,
            until,
            grows_at,
            rolls_over: self.rolls_over || terms.rolls_over(),
            ..self
        }
    }
}

/// What a period has come to, in millionths.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(8))]
pub(crate) struct Totals {
    /// That of its latest charge.
    pub limit: i128,
    pub credit_used: i128,
    pub overage: i128,
    /// How much of its usage was there before the account knew the period.
    pub carried: i128,
}

impl Totals {
    pub fn is_sound(&self) -> bool {
        is_amount(self.limit)
            && [self.credit_used, self.overage, self.carried].into_iter().all(is_sum)
    }
}

/// Far above any sum of a period's charges, and far below an overflow.
const MAX_SUM: i128 = 1 << 96;

pub(crate) fn is_sum(millionths: i128) -> bool {
    (0..=MAX_SUM).contains(&millionths)
}
