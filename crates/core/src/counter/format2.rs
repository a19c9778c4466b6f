//! Reading the states and changes that versions 0.1.0 and 0.2.0 stored, in formats 1 and 2.

use serde::Deserialize;
use smallvec::SmallVec;

use super::cover::Cover;
use super::delta::{Delta, LevelChange};
use super::estimates::Estimates;
use super::state::{KeptLevel, State};
use crate::amount::Amount;
use crate::line::{Item, Label, Part, Posting, Section};
use crate::policy::Shape;
use crate::terms::{BillingPeriod, UNLIMITED};
use crate::time::{Instant, Span};

#[derive(Deserialize)]
pub(crate) struct State1(Instant, Level2);

#[derive(Deserialize)]
pub(crate) struct State2(Instant, Level2, Option<Estimates>);

#[derive(Deserialize)]
enum Level2 {
    Bucket { level: i128, rate: i128, scale: i64 },
    Window(Vec<(Span, Amount)>),
    Tally(Vec<(Heading, Amount)>),
}

impl From<State1> for State2 {
    fn from(State1(at, level): State1) -> Self {
        Self(at, level, None)
    }
}

impl State2 {
    /// `limit` is that of the latest call.
    pub fn upgrade(self, shape: Shape, limit: Option<Amount>) -> State {
        let Self(at, level, estimates) = self;
        let level = match level {
            Level2::Bucket { level, rate, scale } => KeptLevel::Bucket { level, rate, scale },
            Level2::Window(cells) => KeptLevel::Window(cells),
            Level2::Tally(lines) => {
                let mut lines: Vec<_> =
                    lines.into_iter().map(|(heading, amount)| heading.posting(amount.0)).collect();
                lines.sort_by_key(|line| line.label);
                KeptLevel::Tally(lines)
            }
        };
        State { at, level, estimates, cover: cover(shape, limit) }
    }
}

#[derive(Deserialize)]
pub(crate) struct Delta2(Instant, Change2, Option<Estimates>, i128);

#[derive(Deserialize)]
enum Change2 {
    Bucket { add: i128, least: i128, most: i128, rate: i128, scale: i64 },
    Window(SmallVec<[(Instant, i128, i128); 1]>),
    Tally(Vec<(Heading, i128)>),
}

impl Delta2 {
    pub fn upgrade(self, shape: Shape, limit: Option<Amount>) -> Delta {
        let Self(at, change, estimates, wiped) = self;
        let change = match change {
            Change2::Bucket { add, least, most, rate, scale } => {
                LevelChange::Bucket { add, least, most, rate, scale }
            }
            Change2::Window(cells) => LevelChange::Window(cells),
            Change2::Tally(lines) => LevelChange::Tally(
                lines.into_iter().map(|(heading, amount)| (heading.posting(amount), 0)).collect(),
            ),
        };
        let (cover, attempts) = (cover(shape, limit), Vec::new());
        Delta { at, change, estimates, wiped, settles: false, cover, has_debt: true, attempts }
    }
}

fn cover(shape: Shape, limit: Option<Amount>) -> Option<Cover> {
    let limit = limit.map_or(UNLIMITED, |limit| limit.0);
    shape.is_quota().then_some(Cover { within: Cover::UNKNOWN, limit, ..Cover::default() })
}

#[derive(Deserialize)]
enum Kind {
    /// The slots of the reservation `subject`, until `end`.
    Reserved,
    Held,
    /// Credit that expires at `subject`.
    Granted,
    /// Such credit, spent in the period that ends at `end`, and what has come back of that.
    Spent,
    Returned,
    /// All that was charged in the period from `subject` to `end`, and what credit paid of that.
    Used,
    CreditUsed,
}

#[derive(Deserialize)]
struct Heading {
    end: Instant,
    subject: i64,
    kind: Kind,
    expires_at: Instant,
    limit: Option<Amount>,
}

impl Heading {
    fn posting(self, amount: i128) -> Posting {
        let Self { end, subject, kind, expires_at: kept_until, limit } = self;
        let (number, limit) = (subject.cast_unsigned(), limit.map_or(UNLIMITED, |limit| limit.0));
        let period = BillingPeriod { kept_until, ..BillingPeriod::new(None, subject, end) };
        let credit = |part| Label::new(Section::Opening, end, number, part);
        let expiring = |part| Label::new(Section::Expiring, kept_until, number, part);
        let (label, item) = match kind {
            Kind::Reserved => (expiring(Part::Main), Item::Slots),
            Kind::Held => (expiring(Part::Main), Item::TransactionSlots),
            Kind::Granted => (credit(Part::Main), Item::Granted2),
            Kind::Spent => (credit(Part::Refunded), Item::Spent2 { kept_until }),
            Kind::Returned => (credit(Part::Returned), Item::Returned2 { kept_until }),
            Kind::Used => (history(period, Part::Totals), Item::Used2 { period, limit }),
            Kind::CreditUsed => {
                (history(period, Part::Credit), Item::CreditUsed2 { period, limit })
            }
        };
        Posting { label, item, amount }
    }
}

fn history(period: BillingPeriod, part: Part) -> Label {
    Label::new(Section::Expiring, period.kept_until, period.former_number(), part)
}
