//! A policy: an algorithm with every parameter known.

use num_integer::Integer;
use serde::{Deserialize, Serialize};

use crate::amount::Amount;
use crate::calendar::Period;
use crate::rate::{MAX_SCALE, Rate};
use crate::time::{Instant, MAX_SPAN, NEVER, Span, instant};

/// A sliding log keeps this many calls apart. Beyond, neighbours share a cell.
pub(crate) const EXACT_CELLS: usize = 10_000;

/// The part of a policy that gives a counter its meaning. Another shape is another counter.
///
/// Shapes are stored and hashed by position: add new variants at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    FixedWindow {
        window: Span,
    },
    SlidingLog {
        window: Span,
    },
    SlidingCounter {
        window: Span,
        slices: u32,
    },
    Quota {
        period: Option<Period>,
    },
    TokenBucket,
    LeakyBucket,
    Gcra,
    Shaper,
    /// A key's blocks: each is a charge that expires when the block ends.
    Block,
    /// Has no counter.
    Unlimited,
    /// A fixed window that starts with a key's first charge.
    FirstCallWindow {
        window: Span,
    },
    Concurrency {
        held_by: HeldBy,
    },
    /// A key's [account](crate::account) under a quota.
    Account,
    /// What a key used of a quota in each period under version 0.2.0. Nothing is added to it.
    FormerHistory,
    /// What a key's rows hold. It is counted like a quota with no period.
    Allocation,
}

/// What keeps a concurrency limit's slots taken. Stored and hashed by position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum HeldBy {
    Reservation,
    Transaction,
}

impl HeldBy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Reservation => "reservation",
            Self::Transaction => "transaction",
        }
    }
}

impl Shape {
    /// The shape, if it has a counter.
    pub fn counted(self) -> Option<Self> {
        (self != Self::Unlimited).then_some(self)
    }

    pub fn is_quota(self) -> bool {
        matches!(self, Self::Quota { .. })
    }

    /// Whether the counter is a quota's [account](crate::account), or an earlier part of that.
    pub fn is_account(self) -> bool {
        matches!(self, Self::Account | Self::FormerHistory)
    }

    /// What holds the slots, if this is a concurrency limit.
    pub fn held_by(self) -> Option<HeldBy> {
        if let Self::Concurrency { held_by } = self { Some(held_by) } else { None }
    }

    pub(crate) fn is_tally(self) -> bool {
        self.is_account() || self.held_by().is_some()
    }

    pub(crate) fn is_window(self) -> bool {
        !self.is_bucket() && !self.is_tally()
    }

    pub fn is_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::LeakyBucket | Self::Gcra | Self::Shaper)
    }

    /// Whether a rule could have this shape. Stored state is untrusted.
    pub(crate) fn is_sound(self) -> bool {
        match self {
            Self::FixedWindow { window }
            | Self::FirstCallWindow { window }
            | Self::SlidingLog { window } => (1..=MAX_SPAN).contains(&window),
            Self::SlidingCounter { window, slices } => {
                window <= MAX_SPAN && (1..=window).contains(&slices.into())
            }
            _ => true,
        }
    }

    pub(crate) fn refills_continuously(self) -> bool {
        self.is_bucket() || matches!(self, Self::SlidingCounter { .. })
    }

    /// Whether charges that expire at these two instants may share a cell of a crowded counter.
    pub(crate) fn are_neighbours(self, a: Instant, b: Instant) -> bool {
        match self {
            Self::SlidingLog { window } => {
                let grain = Integer::div_ceil(&window, &(EXACT_CELLS as Span));
                a / grain == b / grain
            }
            _ => a == b,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Policy {
    pub shape: Shape,
    /// The limit, capacity or burst. A shaper may have none.
    pub limit: Option<Amount>,
    /// How fast a bucket drains.
    pub rate: Option<Rate>,
    /// The start and end of a calendar quota's current period.
    pub period: Option<(Instant, Instant)>,
    /// How much of a shaper's queue starts at once. Settling has no need of it.
    #[serde(skip)]
    pub burst: Amount,
    /// How far a quota's calls may go beyond allowance and credit. Nor has it of this.
    #[serde(skip)]
    pub overage: Amount,
}

impl Policy {
    pub const UNLIMITED: Self = Self::new(Shape::Unlimited, None, None);
    pub const BLOCK: Self = Self::new(Shape::Block, None, None);
    pub const ACCOUNT: Self = Self::new(Shape::Account, None, None);

    pub const fn new(shape: Shape, limit: Option<Amount>, rate: Option<Rate>) -> Self {
        Self { shape, limit, rate, period: None, burst: Amount::ZERO, overage: Amount::ZERO }
    }

    /// Whether a rule could have this policy. Stored state is untrusted.
    pub(crate) fn is_sound(&self) -> bool {
        let most = if self.shape == Shape::Shaper { MAX_SCALE } else { Amount::MAX_USAGE };
        let is_rate = |rate: Rate| {
            (1..=most).contains(&rate.millionths) && (1..=MAX_SCALE).contains(&rate.micros)
        };
        let is_period = |(start, end)| -NEVER <= start && start <= end && end <= 2 * NEVER;
        self.shape.is_sound()
            && self.limit.is_none_or(Amount::is_sound)
            && self.rate.is_some() == self.shape.is_bucket()
            && self.rate.is_none_or(is_rate)
            && self.period.is_none_or(is_period)
    }

    /// The window's length in microseconds; for a bucket, the time to refill.
    pub fn window(&self) -> Option<i128> {
        match self.shape {
            Shape::FixedWindow { window }
            | Shape::FirstCallWindow { window }
            | Shape::SlidingLog { window }
            | Shape::SlidingCounter { window, .. } => Some(window.into()),
            Shape::Quota { .. } => self.period.map(|(start, end)| (end - start).into()),
            _ => Some(self.rate?.time_for(self.limit?)),
        }
    }

    /// What is left of the limit: never below 0, and in whole units where it refills continuously.
    pub fn remaining(&self, used: Amount) -> Option<Amount> {
        let left = Amount((self.limit?.0 - used.0).max(0));
        Some(if self.shape.refills_continuously() { left.whole_units() } else { left })
    }

    /// Whether a charge made at `at` would no longer count at `now`. A bucket has forgotten it once
    /// it could have drained both a full level and the charge.
    pub fn has_forgotten(&self, cost: Amount, at: Instant, now: Instant) -> bool {
        match self.rate {
            Some(rate) => {
                let level = cost.max(self.limit.unwrap_or_default());
                i128::from(at) + rate.time_for(level) <= now.into()
            }
            None => self.expiry(at) <= now,
        }
    }

    /// When a charge that a window or quota takes at `now` stops counting.
    pub(crate) fn expiry(&self, now: Instant) -> Instant {
        instant(match self.shape {
            Shape::FixedWindow { window } => (now - now.rem_euclid(window) + window).into(),
            Shape::SlidingLog { window } | Shape::FirstCallWindow { window } => {
                (now + window).into()
            }
            Shape::SlidingCounter { window, slices } => {
                let (window, slices) = (i128::from(window), i128::from(slices));
                let slice = i128::from(now) * slices / window;
                Integer::div_ceil(&((slice + 1 + slices) * window), &slices)
            }
            _ => self.period.map_or(NEVER, |(_, end)| end).into(),
        })
    }
}

/// The limit at a counter's latest call, for reports.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LatestLimit {
    pub amount: Amount,
    /// It includes an override that the key alone does not lead to. Otherwise it includes none.
    pub is_scaled: bool,
}

impl LatestLimit {
    /// Format 2 has the limit under whichever override there was.
    pub(crate) fn upgrade(limit: Option<Amount>) -> Option<Self> {
        limit.map(|amount| Self { amount, is_scaled: true })
    }
}
