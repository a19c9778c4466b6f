//! Carrying what a key has used in the running period into its new account.
//!
//! From then on the account alone is charged. So the counter of usage changes only as the holds that
//! it already had commit or roll back. While there are such, the account reads the sum from there.
//! The first change after the last of them has ended writes the sum down, on a second line.

use super::access::{CounterMut, own_refunds};
use super::cells::Cells;
use super::cover::Cover;
use super::estimates::GRACE;
use super::level::Level;
use super::lines::Lines;
use super::survey::{Situation, Survey};
use crate::account::{Books, Fact, Facts, Statement};
use crate::calendar::Period;
use crate::line::{Carried, Item, Label, Part, Position, Posting};
use crate::terms::BillingPeriod;
use crate::time::{DAY, Instant, NEVER, Span};

/// For how long what is carried over stays apart if it has estimates. Their `ttl` is not known.
const ESTIMATES_KEPT: Span = 35 * DAY;

/// What a quota's counter of usage has, in millionths.
#[derive(Debug, Clone, Copy, Default)]
pub struct PlainUsage {
    /// What is final.
    kept: i128,
    /// The same with this transaction's changes, and that with what others may yet add.
    pub(super) sure: i128,
    most: i128,
    /// When it expires, or 0 if there is none for any transaction.
    until: Instant,
    /// With this transaction's changes.
    cover: Cover,
    has_estimates: bool,
    is_held: bool,
    is_held_by_others: bool,
}

impl PlainUsage {
    pub(crate) fn is_running(&self, at: Instant) -> bool {
        self.until > at
    }

    /// Has nothing to carry over, and still tells what an earlier carrying has come to.
    pub(crate) fn without_running_period(self) -> Self {
        Self { until: 0, ..self }
    }

    /// As if all other transactions had rolled back.
    pub(crate) fn without_other_holds(self) -> Self {
        Self { most: self.sure, is_held_by_others: false, ..self }
    }

    pub(crate) fn is_retained(&self) -> bool {
        self.cover.is_retained()
    }

    pub(crate) fn listed_until(&self) -> Instant {
        self.cover.listed_until
    }

    /// What was carried over, now that it has come to `amount`.
    fn outcome(&self, carried: Carried, amount: i128) -> Carried {
        Carried { amount, limit: self.cover.limit, is_provisional: false, ..carried }
    }

    /// What a fact of this counter's cycle has carried over for sure, if it is such a one.
    pub(super) fn complete(&self, fact: &Fact) -> Option<Carried> {
        let carried = fact.carried()?;
        let is_here = carried.is_provisional && self.is_retained();
        Some(if is_here { self.outcome(carried, self.sure) } else { carried })
    }
}

impl<C: Cells> CounterMut<'_, C> {
    /// Reads a quota's counter of usage.
    pub fn usage(&mut self, now: Instant) -> PlainUsage {
        let (cover, at) = (self.committed_cover(), self.cover().time(self.time(now)));
        let is_held_by_others = self.counter.holders > u32::from(!self.hold.is_empty());
        let is_held = self.counter.is_held();
        let has_estimates = !self.counter.estimates.is_empty();
        let mut usage =
            PlainUsage { cover, has_estimates, is_held, is_held_by_others, ..Default::default() };
        let Level::Window(window) = &self.counter.level else { return usage };
        for (place, cell) in
            self.cells.iter().filter(|(_, it)| it.expires_at > at && it.total() > 0)
        {
            let own = (!self.hold.is_empty()).then(|| own_refunds(self.hold, window, self.cells));
            usage.kept += cell.kept;
            usage.sure += own.as_ref().map_or(cell.kept, |own| own.refundable(place, &cell));
            usage.most += cell.total() - own.map_or(0, |own| own.refunded(place));
            usage.until = cell.expires_at;
        }
        usage
    }

    /// Whether the account, as it has committed, may have to read its counter of usage for a cycle.
    pub(crate) fn reads_usage(&self, cycle: Option<Period>) -> bool {
        self.seen_from(Label::FIRST_FACT).any(|line| {
            let outcome = Label::fact(line.label.position, Part::Outcome);
            matches!(line.item, Item::Carried(it) if it.is_provisional && it.period.cycle == cycle)
                && !self.is_committed(outcome)
        })
    }

    /// What can be taken back of a segment or of what was carried over, whatever others commit.
    pub(super) fn returnable(&self, fact: &Fact, usage: &PlainUsage) -> i128 {
        let Some(carried) = usage.complete(fact) else { return fact.returnable() };
        (carried.amount + self.opening().spent_before(carried.period) - fact.sure_back).max(0)
    }

    pub(crate) fn may_commit(&self, label: Label) -> bool {
        self.seen(label).is_some_and(|line| line.most > 0)
    }

    pub(crate) fn is_committed(&self, label: Label) -> bool {
        self.cells.lines().line(label).is_some_and(|line| line.kept > 0)
    }
}

impl Survey {
    /// Carries over what the key has used in a running period of which the account has no charge.
    pub(super) fn carry(
        &mut self,
        position: Position,
        books: &Books,
        situation: &Situation<'_>,
        at: Instant,
    ) {
        let mut usage = situation.usage;
        if !usage.is_running(at) {
            usage = PlainUsage { cover: usage.cover, ..PlainUsage::default() };
        }
        let mut period = situation.period;
        if usage.until > 0 && usage.until != period.end {
            period = BillingPeriod::new(period.cycle, period.start.min(usage.until), usage.until);
        }
        let has_spent = period.end > books.at && books.spent_before(period) > 0;
        if usage.until == 0 && !has_spent {
            return;
        }
        let Cover { within, limit, .. } = usage.cover;
        let within = (within != Cover::UNKNOWN).then_some(within);
        let open_until = NEVER.min(at + if usage.has_estimates { ESTIMATES_KEPT } else { GRACE });
        let (amount, is_provisional) = (usage.kept, usage.is_held);
        let carried = Carried { period, limit, amount, within, is_provisional, open_until };
        self.is_carrying = true;
        self.lacking.push(carried.posting(position, Part::Main));
        if carried.is_provisional {
            self.read_from_usage(position, carried, usage);
        }
    }

    /// Has this transaction commit what an earlier one has carried over, if that has yet to, and finds
    /// what it has come to.
    pub(super) fn follow_up(&mut self, fact: &Fact, situation: &Situation<'_>) {
        let Some(carried) = fact.carried() else { return };
        if !fact.is_sure() {
            self.lacking.push(carried.posting(fact.position, Part::Main));
        }
        if !carried.is_provisional || carried.period.cycle != situation.period.cycle {
            return;
        }
        if situation.usage.is_retained() {
            return self.read_from_usage(fact.position, carried, situation.usage);
        }
        // A clearing or a crash has taken the counter of usage, and its holds with it.
        let outcome = Carried { is_provisional: false, ..carried };
        self.lacking.push(outcome.posting(fact.position, Part::Outcome));
    }

    fn read_from_usage(&mut self, position: Position, carried: Carried, usage: PlainUsage) {
        self.reads_usage = true;
        let outcome = usage.outcome(carried, usage.most).posting(position, Part::Outcome);
        if usage.is_held_by_others {
            self.assumed = Some(outcome);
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
    pub fn complete(&mut self, cycle: Option<Period>, usage: PlainUsage) {
        let found = self.provisional().find(|(_, carried)| carried.period.cycle == cycle);
        if let Some((position, carried)) = found.filter(|_| usage.is_retained()) {
            self.put(usage.outcome(carried, usage.sure).posting(position, Part::Outcome));
        }
    }

    fn provisional(&self) -> impl Iterator<Item = (Position, Carried)> {
        let facts = Facts::new(self.lines.iter().copied());
        let carried = facts.filter_map(|fact| Some((fact.position, fact.carried()?)));
        carried.filter(|(_, carried)| carried.is_provisional)
    }
}

impl Carried {
    fn posting(self, position: Position, part: Part) -> Posting {
        Posting { label: Label::fact(position, part), item: Item::Carried(self), amount: 1 }
    }
}
