//! Carrying what a key has used in the running period into its new account.
//!
//! From then on the account alone is charged. So the counter of usage changes only as the holds that
//! it already had commit or roll back. While there are such, the account reads the sum from there.
//! The first change after the last of them has ended writes the sum down, on a second line.

use super::access::CounterMut;
use super::cells::Cells;
use super::cover::Cover;
use super::estimates::GRACE;
use super::lines::Lines;
use super::plain_usage::{PlainUsage, Sum};
use super::survey::{Situation, Survey};
use crate::account::{Books, Fact, Facts, Statement};
use crate::calendar::Period;
use crate::error::Result;
use crate::line::{Carried, Item, Label, Line, Part, Position, Posting};
use crate::terms::BillingPeriod;
use crate::time::{DAY, Instant, NEVER, Span};

/// For how long what is carried over stays apart if it has estimates. Their `ttl` is not known.
pub(super) const ESTIMATES_KEPT: Span = 35 * DAY;

impl<C: Cells> CounterMut<'_, C> {
    /// Whether the account, as it has committed, may have to read its counter of usage for a cycle.
    pub(crate) fn reads_usage(&self, cycle: Option<Period>) -> bool {
        self.seen_from(Label::FIRST_FACT).any(|line| {
            let outcome = Label::fact(line.label.position, Part::Outcome);
            matches!(line.item, Item::Carried(it) if it.is_provisional && it.period.cycle == cycle)
                && !self.is_committed(outcome)
        })
    }

    /// Brings what was carried over up to what is final by now. That is what stays if the counter of
    /// usage goes and no outcome commits.
    pub(crate) fn carry_final(&mut self, outcome: &Posting, usage: &PlainUsage) -> Result<()> {
        let (Item::Carried(carried), position) = (outcome.item, outcome.label.position) else {
            return Ok(());
        };
        if self.fact(position).is_none() {
            return Ok(());
        }
        let carried = Carried { is_provisional: true, ..usage.outcome(carried, |sum| sum.kept) };
        self.post_now(&carried.posting(position, Part::Main))
    }

    /// Comes after an erasure has emptied the account. What an open transaction is carrying over may
    /// yet commit, so this gives it back in advance.
    pub fn erase_carried(&mut self) -> Result<()> {
        let held = self.cells.lines().lines_from(Label::FIRST_FACT).filter(|line| line.held > 0);
        for Line { label, item, .. } in Vec::from_iter(held) {
            let Item::Carried(Carried { period, amount, .. }) = item else { continue };
            let label = Label::fact(label.position, Part::Returned);
            if let Some(posting) = self.prepare_posting_back(label, period, amount)? {
                self.post(&posting);
            }
        }
        Ok(())
    }

    /// What can be taken back of a segment or of what was carried over, whatever others commit.
    pub(super) fn returnable(&self, fact: &Fact, usage: &PlainUsage) -> i128 {
        let Some(carried) = usage.complete(fact) else { return fact.returnable() };
        (carried.amount + self.opening().spent_before(carried.period) - fact.sure_back).max(0)
    }
}

impl Survey {
    /// Carries over the sums of the running periods, of which the account has yet to learn.
    pub(super) fn carry(
        &mut self,
        mut position: Position,
        books: &Books,
        situation: &Situation<'_>,
        at: Instant,
    ) {
        let (usage, current) = (&situation.usage, situation.period);
        let Cover { within, limit, .. } = usage.cover;
        let within = (within != Cover::UNKNOWN).then_some(within);
        // Version 0.2.0 stored no estimates for a key whose credit paid for all.
        let may_be_reserved = usage.has_estimates || books.spent_before(current) > 0;
        let open_until = NEVER.min(at + if may_be_reserved { ESTIMATES_KEPT } else { GRACE });
        let mut sums: Vec<_> = usage.running(at).copied().collect();
        // Credit may have paid for all that version 0.2.0 charged.
        if let Err(place) = sums.binary_search_by_key(&current.end, |sum| sum.until)
            && current.end > books.at
            && books.spent_before(current) > 0
        {
            sums.insert(place, Sum { until: current.end, ..Sum::default() });
        }
        let is_provisional = usage.is_held && usage.is_running(at);
        for Sum { until, kept: amount, .. } in sums {
            let period = current.ending_at(until);
            let surplus = self.surplus(books, period, situation);
            let carried =
                Carried { period, limit, amount, within, surplus, is_provisional, open_until };
            self.lacking.push(carried.posting(position, Part::Main));
            if is_provisional {
                self.read_from_usage(position, carried, usage);
            }
            position.number = position.number.saturating_add(1);
        }
    }

    /// Has this transaction commit what an earlier one has carried over, if that has yet to, and finds
    /// what it has come to.
    pub(super) fn follow_up(&mut self, fact: &Fact, books: &Books, situation: &Situation<'_>) {
        let Some(carried) = fact.carried() else { return };
        if !fact.is_sure() {
            self.lacking.push(carried.posting(fact.position, Part::Main));
        }
        if !carried.is_provisional || carried.period.cycle != situation.period.cycle {
            return;
        }
        if situation.usage.is_retained() {
            let surplus = self.surplus(books, carried.period, situation);
            let carried = Carried { surplus, ..carried };
            return self.read_from_usage(fact.position, carried, &situation.usage);
        }
        // A clearing or a crash has taken the counter of usage, and its holds with it.
        let outcome = Carried { is_provisional: false, ..carried };
        self.lacking.push(outcome.posting(fact.position, Part::Outcome));
    }

    /// How much of a period's sum the account is going to have as surplus lines.
    fn surplus(&self, books: &Books, period: BillingPeriod, situation: &Situation<'_>) -> i128 {
        if self.withdraws_surplus { 0 } else { books.surplus(period, situation.clearing()) }
    }

    fn read_from_usage(&mut self, position: Position, carried: Carried, usage: &PlainUsage) {
        self.reads_usage = true;
        let outcome = usage.outcome(carried, |sum| sum.most).posting(position, Part::Outcome);
        if usage.is_held_by_others {
            self.assumed.push(outcome);
        } else {
            self.lacking.push(outcome);
        }
    }
}

impl Statement {
    /// The lengths of period for which it has to be [completed](Self::complete).
    pub fn provisional_cycles(&self) -> Vec<Option<Period>> {
        self.provisional().map(|(_, carried)| carried.period.cycle).collect()
    }

    /// Puts in what the counter of usage of one cycle has for sure.
    pub fn complete(&mut self, cycle: Option<Period>, usage: &PlainUsage) {
        let is_there = |(_, it): &(_, Carried)| it.period.cycle == cycle && usage.is_retained();
        let books = self.books();
        for (position, carried) in Vec::from_iter(self.provisional().filter(is_there)) {
            let carried =
                Carried { surplus: books.surplus(carried.period, books.clearing), ..carried };
            self.put(usage.outcome(carried, |sum| sum.sure).posting(position, Part::Outcome));
        }
    }

    fn provisional(&self) -> impl Iterator<Item = (Position, Carried)> {
        let facts = Facts::new(self.lines.iter().copied());
        let carried = facts.filter_map(|fact| Some((fact.position, fact.carried()?)));
        carried.filter(|(_, carried)| carried.is_provisional)
    }
}

impl Carried {
    pub(super) fn posting(self, position: Position, part: Part) -> Posting {
        Posting { label: Label::fact(position, part), item: Item::Carried(self), amount: 1 }
    }
}
