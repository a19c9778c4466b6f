//! Giving back to a quota's [account](crate::account): a named charge where it stands, or the newest.

use super::access::CounterMut;
use super::bookings::{Booking, terms_or_carried};
use super::cells::Cells;
use super::horizon::beyond_horizon;
use super::plain_usage::PlainUsage;
use super::survey::Situation;
use crate::account::{Fact, Facts};
use crate::amount::Amount;
use crate::error::Result;
use crate::line::{Item, Label, Part, Position, Posting};
use crate::terms::BillingPeriod;
use crate::time::Instant;

impl<C: Cells> CounterMut<'_, C> {
    /// What was carried over into a period, unless that is in the opening.
    pub(crate) fn carried_in(&self, period: BillingPeriod) -> Option<Fact> {
        let (oldest, _) = self.segments_of(period).last()?;
        oldest.carried().map(|_| oldest)
    }

    /// Where a charge from before the account is, given until when it counted. After a change of
    /// anchor or time zone, it may have shared the sum of a period that ends later than its own.
    pub(crate) fn carried_into(&self, own: BillingPeriod, until: Instant) -> BillingPeriod {
        let later = own.ending_at(until);
        let is_there =
            until > own.end && self.carried_in(own).is_none() && self.carried_in(later).is_some();
        if is_there { later } else { own }
    }

    /// Does all that can fail of giving back up to `amount` of a charge of `cost`.
    pub(crate) fn prepare_return(
        &mut self,
        booking: &Booking,
        cost: Amount,
        amount: Amount,
    ) -> Result<Option<Posting>> {
        let left = match self.fact(booking.position).and_then(|it| Some((it, it.main?))) {
            Some((segment, main)) => {
                let newer = (main.most - booking.through).max(0);
                let refunded = (segment.refunded - newer).max(0);
                (cost.0 - refunded).min(segment.returnable())
            }
            None if self.horizon() < Some(booking.position) => 0,
            None if self.opening().can_return(booking.terms.period) => cost.0,
            None => return Err(beyond_horizon()),
        };
        let label = Label::fact(booking.position, Part::Returned);
        self.prepare_posting_back(label, booking.terms.period, amount.0.min(left))
    }

    /// The same for a charge that was made before the account knew its period.
    pub(crate) fn prepare_carried_return(
        &mut self,
        period: BillingPeriod,
        amount: Amount,
        usage: &PlainUsage,
    ) -> Result<Option<Posting>> {
        let carried = self.carried_in(period);
        let Some(position) = carried.map(|fact| fact.position).or(self.after_opening(period))
        else {
            return Ok(None);
        };
        let amount = match carried {
            Some(fact) => amount.0.min(self.returnable(&fact, usage)),
            None if self.opening().can_return(period) => amount.0,
            None => return Err(beyond_horizon()),
        };
        self.prepare_posting_back(Label::fact(position, Part::Returned), period, amount)
    }

    /// Where what comes back of a period goes if its charges are in the opening. A stored row may
    /// still have those as facts, so this has to come after them.
    fn after_opening(&self, period: BillingPeriod) -> Option<Position> {
        let horizon = self.horizon()?;
        let is_such = |fact: &Fact| {
            fact.position > horizon && fact.main.is_none() && fact.period == Some(period.key())
        };
        let last = self.last_fact_at(horizon.at).filter(is_such);
        Some(last.map_or_else(|| self.new_position(horizon.at), |fact| fact.position))
    }

    /// Does all that can fail of a refund, which lowers the newest charges of the running period.
    /// After a change of anchor or time zone, several are running.
    pub(crate) fn prepare_refund(
        &mut self,
        situation: &Situation<'_>,
        amount: Amount,
    ) -> Result<Vec<Posting>> {
        let (current, at) = (situation.period, self.counter.at);
        let is_running = |period: BillingPeriod| {
            period.key() == current.key() || (period.cycle == current.cycle && period.end > at)
        };
        let segments = self.facts_back_from(current.end - 1);
        let segments = segments.filter_map(|fact| Some((fact, charged_period(&fact)?)));
        let (mut rest, mut taken) = (amount.0, Vec::new());
        for (fact, period) in segments.filter(|&(_, period)| is_running(period)) {
            let amount = rest.min(self.returnable(&fact, &situation.usage));
            // Only a charge that can still be named has to know whether a refund has taken it.
            let is_closed = open_until(&fact).is_some_and(|until| until <= at);
            let part = if is_closed { Part::Returned } else { Part::Refunded };
            taken.push((Label::fact(fact.position, part), period, amount));
            rest -= amount;
            if rest == 0 {
                break;
            }
        }
        let mut postings = Vec::new();
        for (label, period, amount) in taken {
            postings.extend(self.prepare_posting_back(label, period, amount)?);
        }
        if rest > 0 {
            postings.extend(self.prepare_opening_refund(is_running, rest)?);
        }
        Ok(postings)
    }

    /// The same for the charges that are in the opening, starting with the latest one's period.
    fn prepare_opening_refund(
        &mut self,
        is_running: impl Fn(BillingPeriod) -> bool,
        mut rest: i128,
    ) -> Result<Vec<Posting>> {
        let (opening, mut postings) = (self.opening(), Vec::<Posting>::new());
        let latest = opening.latest.map(|terms| terms.period.key());
        let books = opening.periods.values().rev();
        let mut books = Vec::from_iter(books.filter(|book| is_running(book.running.period)));
        books.sort_by_key(|book| Some(book.running.period.key()) != latest);
        for (number, book) in (1..).zip(&books) {
            let period = book.running.period;
            if !opening.can_refund(period) {
                return Err(beyond_horizon());
            }
            let Some(mut position) = self.after_opening(period) else { break };
            if let Some(last) = postings.last().map(|posting| posting.label.position) {
                position.number = position.number.max(last.number.saturating_add(1));
            }
            let facts = Facts::new(self.seen_from(Label::FIRST_FACT));
            let returns = facts.filter(|it| it.main.is_none() && it.period == Some(period.key()));
            let left = (book.used - returns.map(|fact| fact.sure_back).sum::<i128>()).max(0);
            let amount = if number == books.len() { rest } else { rest.min(left) };
            let label = Label::fact(position, Part::Refunded);
            postings.extend(self.prepare_posting_back(label, period, amount)?);
            rest -= amount;
            if rest == 0 {
                break;
            }
        }
        Ok(postings)
    }

    pub(super) fn prepare_posting_back(
        &mut self,
        label: Label,
        period: BillingPeriod,
        amount: i128,
    ) -> Result<Option<Posting>> {
        if amount <= 0 {
            return Ok(None);
        }
        let posting = Posting { label, item: Item::Return(period.key()), amount };
        self.make_room(&posting)?;
        Ok(Some(posting))
    }
}

fn charged_period(fact: &Fact) -> Option<BillingPeriod> {
    let of_surplus = || Some(fact.surplus()?.period.around(fact.position.at));
    terms_or_carried(fact).map(|terms| terms.period).or_else(of_surplus)
}

fn open_until(fact: &Fact) -> Option<Instant> {
    match fact.main?.item {
        Item::Charges { open_until, .. } => Some(open_until),
        _ => None,
    }
}
