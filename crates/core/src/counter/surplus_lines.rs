//! A logical subscriber's charges to a quota's sum, as lines of the key's account.

use std::collections::BTreeMap;

use super::access::CounterMut;
use super::cells::Cells;
use super::cover::Cover;
use super::delta::{Delta, LevelChange, Replay};
use super::state::{KeptLevel, State, Surplus};
use crate::account::Fact;
use crate::calendar::Period;
use crate::line::{Item, Label, Part, Posting, Section, SurplusTerms};
use crate::policy::Shape;
use crate::terms::PeriodKey;
use crate::time::{Instant, NEVER};

/// An account that its publisher has yet to start keeps the surplus of so many periods.
const MOST_PERIODS: usize = 32;

/// Which of a key's sums a counter is.
#[derive(Debug, Clone, Copy)]
pub struct SumOf {
    pub cycle: Option<Period>,
    /// The rule's latest clearing before it, or 0.
    pub clearing: i64,
}

impl<C: Cells> CounterMut<'_, C> {
    /// The change to the account that goes with a commit of the hold.
    pub fn held_surplus(&self, sum: SumOf) -> Option<Delta> {
        let steps = self.hold.steps.iter().map(|step| (step.expires_at, step.change.add));
        self.surplus_lines(sum, steps)
    }

    /// The same for the newest `amount` of what is final.
    pub fn newest_surplus(&self, sum: SumOf, amount: i128) -> Option<Delta> {
        self.surplus_lines(sum, self.newest(amount))
    }

    /// An account that starts on this server takes all from its sum, which also knows of the resets and
    /// refunds since the cutover. These lines keep the surplus from counting beside that.
    pub(super) fn surplus_withdrawals(&self) -> Vec<Posting> {
        let newest = self.facts_back_from(NEVER);
        let newest = newest.take_while(|fact| !fact.is_sure() || fact.surplus().is_some());
        let mut lines = newest.filter(|it| it.surplus().is_some() && !it.is_withdrawn()).peekable();
        let lapsed_at = lines.peek().map_or(NEVER, |_| self.lapsed_at());
        let withdrawal = |fact: Fact| {
            let (label, amount) = (Label::fact(fact.position, Part::Returned), fact.net());
            Some(Posting { label, item: Item::Return(fact.surplus()?.period), amount })
        };
        lines.filter(|line| line.position.at >= lapsed_at).filter_map(withdrawal).collect()
    }

    /// From when on the account has nothing but surplus, so that the next change starts it afresh.
    fn lapsed_at(&self) -> Instant {
        let lines = self.seen_from(Label::FIRST);
        let own = lines.filter(|line| line.sure > 0 && !matches!(line.item, Item::Surplus(_)));
        own.map(|line| line.item.lasts_until(line.label)).max().unwrap_or(0)
    }

    /// `charges` has the end of each one's period, and its cost.
    fn surplus_lines(
        &self,
        SumOf { cycle, clearing }: SumOf,
        charges: impl Iterator<Item = (Instant, i128)>,
    ) -> Option<Delta> {
        let (at, Cover { within, limit, .. }) = (self.counter.at, self.committed_cover());
        let is_debt_known = self.has_debt() && within != Cover::UNKNOWN;
        let limit = if is_debt_known { within } else { within.max(limit) };
        let mut sums = BTreeMap::<Instant, i128>::new();
        for (end, cost) in charges.filter(|&(_, cost)| cost > 0) {
            *sums.entry(end).or_default() += cost;
        }
        let postings = Vec::from_iter(sums.into_iter().map(|(end, amount)| {
            let terms = SurplusTerms { period: PeriodKey { end, cycle }, limit, clearing };
            let label = Label::new(Section::Facts, at.min(end - 1), number(terms), Part::Main);
            (Posting { label, item: Item::Surplus(terms), amount }, 0)
        }));
        (!postings.is_empty()).then(|| Delta {
            at,
            change: LevelChange::Tally(postings),
            estimates: None,
            wiped: 0,
            settles: false,
            cover: None,
            has_debt: false,
            attempts: Vec::new(),
        })
    }
}

/// Above any that the publisher's facts have at the same instant, and in the order of the clearings.
fn number(terms: SurplusTerms) -> u64 {
    const PERIOD_BITS: u32 = 20;
    const FIRST: u64 = 1 << 62;
    const PRIME: u64 = (1 << PERIOD_BITS) - 3;
    let milliseconds = (terms.clearing / 1000).cast_unsigned();
    FIRST | milliseconds << PERIOD_BITS | (terms.period.number() % PRIME)
}

impl State {
    /// Whether this is an account that neither server has started.
    pub fn has_only_surplus(&self) -> bool {
        matches!(&self.level, KeptLevel::Tally(lines)
            if lines.iter().all(|line| matches!(line.item, Item::Surplus(_))))
    }

    /// With one line for each recent sum, at the time of its latest charge.
    fn merged(&self) -> Self {
        let KeptLevel::Tally(lines) = &self.level else { return self.clone() };
        let mut sums = BTreeMap::new();
        for &line in lines.iter().filter(|line| line.item.lasts_until(line.label) > self.at) {
            let Item::Surplus(SurplusTerms { period, clearing, .. }) = line.item else { continue };
            let sum = sums.entry((period, clearing)).or_insert(Posting { amount: 0, ..line });
            *sum = Posting { amount: sum.amount + line.amount, ..line };
        }
        let mut lines = Vec::from_iter(sums.into_values().rev().take(MOST_PERIODS));
        lines.sort_by_key(|line| line.label);
        Self { level: KeptLevel::Tally(lines), ..*self }
    }
}

impl Surplus {
    /// Keeps the row of an account that has yet to start small. That may also have the lines of a
    /// publisher which was once a subscriber, and those must stay as they are.
    pub fn merge_lines(&mut self, row: &mut State) {
        if !row.has_only_surplus() {
            return;
        }
        let (merged, replay) = (self.state.merged(), |it| Replay::new(Shape::Account, Some(it)));
        let mut sum = replay(row);
        sum.add(replay(&self.state), -1);
        sum.add(replay(&merged), 1);
        if let Some(state) = sum.finish() {
            (*row, self.state) = (state, merged);
        }
    }
}
