//! The lines of a tally: labelled amounts, in the order of their labels.
//!
//! A concurrency limit has a line for each reservation, and a quota's [account](crate::account)
//! one for each fact. Labels and items are stored by position: see [`crate::encoding`].

use serde::{Deserialize, Serialize};

use crate::amount::Amount;
use crate::terms::{
    BillingPeriod, CreditKey, CreditTerms, PeriodKey, Standing, Terms, Totals, is_amount,
    is_instant, is_sum,
};
use crate::time::{DAY, Instant, NEVER, Span};

/// For how long after its period a subscriber's surplus waits for the publisher's account.
const SURPLUS_KEPT: Span = 35 * DAY;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Section {
    /// Lines that are dropped at the instant in their label: slots, and what only reports read.
    Expiring,
    /// What the facts before the horizon have come to.
    Opening,
    Facts,
}

/// A place in a section. For facts it is their time, and then the order in which they came.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Position {
    pub at: Instant,
    pub number: u64,
}

/// Tells apart the lines at one position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Part {
    Main,
    /// What has come back of particular charges of a segment.
    Returned,
    /// What has come back of whichever were its newest. The segment then takes no more charges.
    Refunded,
    /// What a provisional [`Carried`] has come to.
    Outcome,
    Credit,
    Totals,
    Running,
    Horizon,
    Latest,
    Memo,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Label {
    pub(crate) section: Section,
    pub(crate) position: Position,
    pub(crate) part: Part,
}

impl Label {
    pub const FIRST: Self = Self::first_at(Section::Expiring, Instant::MIN);
    pub(crate) const LAST: Self = Self::last_at(Section::Facts, Instant::MAX);
    pub(crate) const FIRST_FACT: Self = Self::first_at(Section::Facts, Instant::MIN);

    pub(crate) const fn new(section: Section, at: Instant, number: u64, part: Part) -> Self {
        Self { section, position: Position { at, number }, part }
    }

    pub(crate) const fn fact(position: Position, part: Part) -> Self {
        Self { section: Section::Facts, position, part }
    }

    /// That of a line of which an account has at most one.
    pub(crate) const fn only(part: Part) -> Self {
        Self::new(Section::Opening, 0, 0, part)
    }

    pub(crate) const fn first_at(section: Section, at: Instant) -> Self {
        Self::new(section, at, 0, Part::Main)
    }

    pub(crate) const fn last_at(section: Section, at: Instant) -> Self {
        Self::new(section, at, u64::MAX, Part::Memo)
    }

    pub(crate) fn has_expired(&self, now: Instant) -> bool {
        self.section == Section::Expiring && self.position.at <= now
    }
}

/// What a line's amount is of. Where this names none, any amount above 0 says that the line is there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Item {
    /// A reservation's slots.
    Slots,
    /// Slots held by transactions. A commit frees them, just as a rollback does.
    TransactionSlots,

    /// The charges of a segment. A reservation or an id can take some back until `open_until`.
    Charges {
        terms: Terms,
        open_until: Instant,
    },
    /// What has come back of a segment in this period.
    Return(PeriodKey),
    /// The amount of a top-up.
    TopUp(CreditTerms),
    Revocation(CreditKey),
    /// `clearing` is 0 unless the whole rule was cleared. Later clearings have higher numbers.
    Reset {
        clearing: i64,
    },
    /// A period that may have had no charge. `lifted` says that by the next call, the key had no
    /// override.
    Idle {
        period: BillingPeriod,
        lifted: bool,
    },
    Carried(Carried),

    /// The latest fact that the opening includes.
    Horizon {
        position: Position,
        clearing: i64,
        rolled_until: Instant,
        /// The first grant and the last expiry of any credit up to there.
        credit_span: Option<(Instant, Instant)>,
        kept: Option<Kept>,
    },
    /// The terms of the latest charge before it.
    Latest(Terms),
    /// The amount that a credit had at first.
    Credit {
        grant: CreditTerms,
        granted: Position,
        left: i128,
    },
    /// What a period has used.
    Totals {
        period: BillingPeriod,
        totals: Totals,
    },
    /// The rest of a period that can still change.
    Running(Running),

    /// Format 2: the credit that expires at an instant, and what a period has spent and returned of it.
    Granted2,
    Spent2 {
        kept_until: Instant,
    },
    Returned2 {
        kept_until: Instant,
    },
    /// Format 2: what a period has used, and the part of it that credit paid for.
    Used2 {
        period: BillingPeriod,
        limit: i128,
    },
    CreditUsed2 {
        period: BillingPeriod,
        limit: i128,
    },

    /// Under a rule's own key: its keys may have accounts.
    InUse,
    /// A reservation of nothing, which can still overrun its period until `open_until`.
    Awaited {
        open_until: Instant,
    },
    /// What a logical subscriber has charged to the key's sum.
    Surplus(SurplusTerms),
    /// Is never stored.
    #[serde(skip)]
    Memo(Memo),
}

/// What a period had used before the account knew of it, in millionths.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(8))]
pub(crate) struct Carried {
    pub period: BillingPeriod,
    /// That of the latest of those charges.
    pub limit: i128,
    pub amount: i128,
    /// How much of it was within the plan. Version 0.2.0 did not store that.
    pub within: Option<i128>,
    /// How much of it the account has as [`Item::Surplus`]. A publisher's sum includes none.
    pub surplus: i128,
    /// Open transactions had holds on it, which `amount` leaves out.
    pub is_provisional: bool,
    /// Until when reservations can be expected to change it.
    pub open_until: Instant,
}

impl Carried {
    pub fn terms(&self) -> Terms {
        Terms::new(self.period, Some(Amount(self.limit)))
    }
}

/// Since when an account has had a history, and the latest `keep`. A surplus line knows neither.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Kept {
    pub since: Instant,
    pub keep: Span,
}

/// What a subscriber knows of the terms of its charges.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(8))]
pub(crate) struct SurplusTerms {
    pub period: PeriodKey,
    /// How much of the sum the plans cover, in millionths. A subscriber refuses a charge after which
    /// one figure would not do.
    pub limit: i128,
    /// See [`Terms::clearing`].
    pub clearing: i64,
}

/// What a replay needs of a period besides its totals, in millionths.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[repr(C, packed(8))]
pub(crate) struct Running {
    pub period: BillingPeriod,
    /// These three are since the latest reset. See [`Standing`].
    pub allowance: i128,
    pub debt: i128,
    pub former_excess: i128,
    /// What has been carried over of the sum since the latest clearing.
    pub carried: i128,
    /// What surplus lines have of that sum, which is therefore not carried over.
    pub surplus: i128,
    pub open_until: Instant,
    pub is_charged: bool,
    pub was_reset: bool,
    pub lifted: bool,
}

/// The result of a replay, which saves the next call from making one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Memo {
    /// Without the segment that takes new charges.
    pub standing: Standing,
    /// It holds while the tally has this version, and from one instant until another.
    pub version: u32,
    pub from: Instant,
    pub until: Instant,
    /// What it was worked out for.
    pub period: PeriodKey,
    pub clearing: i64,
    pub idle_periods: u16,
    /// The period had been charged, so there was nothing to carry over.
    pub is_charged: bool,
}

impl Item {
    /// What a line is of once another posting has said `later`.
    pub fn updated(self, later: Self) -> Self {
        match (self, later) {
            (Self::Charges { open_until: earlier, .. }, Self::Charges { terms, open_until }) => {
                Self::Charges { terms, open_until: open_until.max(earlier) }
            }
            (Self::Awaited { open_until: earlier }, Self::Awaited { open_until }) => {
                Self::Awaited { open_until: open_until.max(earlier) }
            }
            _ => later,
        }
    }

    /// From when on a line with this label makes no difference.
    pub fn lasts_until(&self, label: Label) -> Instant {
        let of_period = |period: BillingPeriod| period.end.max(period.kept_until);
        let of_terms =
            |terms: Terms| if terms.rolls_over() { NEVER } else { of_period(terms.period) };
        match *self {
            _ if label.section == Section::Expiring => label.position.at,
            Self::Charges { terms, open_until } => of_terms(terms).max(open_until),
            Self::Awaited { open_until } => open_until,
            Self::Latest(terms) => of_terms(terms),
            Self::Carried(carried) => of_terms(carried.terms()),
            Self::Surplus(terms) => NEVER.min(terms.period.end + SURPLUS_KEPT),
            Self::TopUp(grant) | Self::Credit { grant, .. } => grant.listed_until(),
            Self::Totals { period, .. } | Self::Running(Running { period, .. }) => {
                of_period(period)
            }
            Self::Granted2 => label.position.number.min(NEVER as u64) as Instant,
            Self::Spent2 { kept_until } | Self::Returned2 { kept_until } => kept_until,
            _ => 0,
        }
    }

    fn is_sound(&self) -> bool {
        match *self {
            Self::Charges { terms, open_until } => terms.is_sound() && is_instant(open_until),
            Self::Awaited { open_until } => is_instant(open_until),
            Self::TopUp(grant) => grant.is_sound(),
            Self::Idle { period, .. } => period.is_sound(),
            Self::Carried(carried) => {
                carried.terms().is_sound()
                    && is_amount(carried.amount)
                    && { carried.within }.is_none_or(is_amount)
                    && is_sum(carried.surplus)
                    && is_instant(carried.open_until)
            }
            Self::Surplus(terms) => is_instant(terms.period.end) && is_amount(terms.limit),
            Self::Horizon { position, kept, .. } => {
                is_instant(position.at) && kept.is_none_or(|kept| is_instant(kept.keep))
            }
            Self::Latest(terms) => terms.is_sound(),
            Self::Credit { grant, granted, left } => {
                grant.is_sound() && is_instant(granted.at) && is_amount(left)
            }
            Self::Totals { period, totals } => period.is_sound() && totals.is_sound(),
            Self::Running(it) => {
                let sums = [it.allowance, it.debt, it.former_excess, it.carried, it.surplus];
                it.period.is_sound() && sums.into_iter().all(is_sum)
            }
            Self::Spent2 { kept_until } | Self::Returned2 { kept_until } => is_instant(kept_until),
            Self::Used2 { period, limit } | Self::CreditUsed2 { period, limit } => {
                period.is_sound() && is_amount(limit)
            }
            _ => true,
        }
    }
}

/// An amount for one line, in millionths.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Posting {
    pub label: Label,
    pub item: Item,
    pub amount: i128,
}

impl Posting {
    /// Whether the extension could have made this. Rows can be written by hand.
    pub fn is_sound(&self) -> bool {
        is_instant(self.label.position.at)
            && self.item.is_sound()
            && is_sum(self.amount.saturating_abs())
    }
}

/// A line as all transactions share it, in millionths.
#[derive(Debug, Clone, Copy)]
pub struct Line {
    pub label: Label,
    pub(crate) item: Item,
    /// What is final.
    pub(crate) kept: i128,
    /// What open transactions add.
    pub(crate) held: i128,
    /// Slots that an open renewal has on two lines, and that count on the other.
    pub(crate) doubled: i128,
}

impl Line {
    pub(crate) fn new(label: Label, item: Item, kept: i128) -> Self {
        Self { label, item, kept, held: 0, doubled: 0 }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.kept + self.held == 0
    }
}

/// A line as one transaction sees it, in millionths.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seen {
    pub label: Label,
    pub item: Item,
    /// What is final, with this transaction's own changes.
    pub sure: i128,
    /// The same, with what other transactions may yet add.
    pub most: i128,
}

impl From<Posting> for Seen {
    fn from(Posting { label, item, amount }: Posting) -> Self {
        Self { label, item, sure: amount, most: amount }
    }
}
