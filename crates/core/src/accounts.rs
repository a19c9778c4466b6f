//! A quota's credit and history: two more counters of its key, changed along with its usage.
//!
//! The usage counter has only what the period's allowance pays for. Credit is kept as three
//! sums: granted, spent and returned. So what an open transaction spends is gone for all at
//! once, and what it grants or returns is there for others only after its commit.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use crate::amount::Amount;
use crate::counter::{Cells, CounterMut, Heading, Item, Label};
use crate::counters::{Counters, Handle};
use crate::error::Result;
use crate::policy::Policy;
use crate::time::{DAY, Instant, NEVER, Span};

/// For how long after a period a settlement can still return the credit that was spent in it.
const RETURNABLE_FOR: Span = 7 * DAY;

#[derive(Debug, Clone, Copy, Default)]
pub struct Accounts {
    /// Set if any key of the rule may have credit.
    pub credit: Option<Handle>,
    /// This and `kept_until` are set if the policy has `keep`.
    pub history: Option<Handle>,
    pub kept_until: Option<Instant>,
}

type Postings = SmallVec<[(Heading, i128); 2]>;

/// A change of the accounts that can no longer fail.
#[derive(Default)]
pub struct Transfer {
    /// What credit pays of the change, or gets back if that is negative.
    pub credit: Amount,
    postings: Vec<(Handle, Postings)>,
}

impl Transfer {
    pub fn apply(self, counters: &mut impl Counters) {
        for (handle, postings) in self.postings {
            counters.with(handle, |counter| {
                postings.into_iter().for_each(|(heading, amount)| counter.post(heading, amount));
            });
        }
    }
}

impl Accounts {
    pub fn is_empty(&self) -> bool {
        self.credit.is_none() && self.history.is_none()
    }

    /// The credit that is left.
    pub fn balance(&self, counters: &mut impl Counters, now: Instant) -> Amount {
        self.credit.map_or(Amount::ZERO, |credit| counters.with(credit, |it| it.credit(now)))
    }

    /// Plans for the usage in the policy's period to change by `by`. `used` is how much of that
    /// period's allowance is gone, or `None` if that is not known, as after the period has ended.
    pub fn prepare(
        &self,
        counters: &mut impl Counters,
        policy: &Policy,
        (used, by): (Option<Amount>, Amount),
        now: Instant,
    ) -> Result<Transfer> {
        let (mut transfer, (start, end)) =
            (Transfer::default(), policy.period.unwrap_or((0, NEVER)));
        if let Some(credit) = self.credit {
            let postings = counters.with(credit, |counter| {
                counter.advance_credit(now);
                let postings = match (policy.limit, used) {
                    _ if by < Amount::ZERO => counter.plan_return(-by.0, end),
                    (Some(limit), Some(used)) => {
                        counter.plan_spending(by.0 - (limit.0 - used.0).max(0), end)
                    }
                    // Only a period that has spent credit is known to have used up its allowance.
                    (Some(_), None) if !counter.plan_return(1, end).is_empty() => {
                        counter.plan_spending(by.0, end)
                    }
                    _ => Postings::new(),
                };
                counter.make_room(&postings).map(|()| postings)
            })?;
            let moved: i128 = postings.iter().map(|(_, amount)| amount.abs()).sum();
            transfer.credit = Amount(moved * by.0.signum());
            transfer.postings.push((credit, postings));
        }
        if let (Some(history), Some(kept_until)) = (self.history, self.kept_until) {
            let line = |item| Heading {
                limit: policy.limit,
                ..Heading::new(item, start, end, kept_until)
            };
            let postings = [(line(Item::Used), by.0), (line(Item::CreditUsed), transfer.credit.0)];
            let postings: Postings = postings.into_iter().filter(|&(_, by)| by != 0).collect();
            counters.with(history, |counter| {
                counter.advance(&Policy::HISTORY, now);
                counter.make_room(&postings)
            })?;
            transfer.postings.push((history, postings));
        }
        Ok(transfer)
    }
}

/// One period of a key's history.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PeriodTotal {
    pub start: Instant,
    pub end: Instant,
    /// As of the period's latest charge.
    pub limit: Option<Amount>,
    /// Includes `credit_used`.
    pub used: Amount,
    pub credit_used: Amount,
}

impl<C: Cells> CounterMut<'_, C> {
    /// What is left in a [`crate::Shape::Credit`] counter.
    pub fn credit(&self, now: Instant) -> Amount {
        Amount(self.balances(now).values().sum())
    }

    /// Adds to such a counter.
    pub fn top_up(&mut self, amount: Amount, expires_at: Instant, now: Instant) -> Result<()> {
        self.advance_credit(now);
        let line = Heading::new(Item::Granted, expires_at, 0, expires_at);
        self.make_room(&[(line, amount.0)]).map(|()| self.post(line, amount.0))
    }

    /// The periods of a [`crate::Shape::History`] counter, oldest first, without what other
    /// transactions hold.
    pub fn history(&self, now: Instant) -> Vec<PeriodTotal> {
        let mut periods = BTreeMap::new();
        for line in self.lines(now) {
            let Label { subject: start, end, item } = line.heading.label;
            let total = periods.entry((start, end)).or_insert(PeriodTotal {
                start,
                end,
                ..Default::default()
            });
            match item {
                Item::Used => (total.used, total.limit) = (Amount(line.sure), line.heading.limit),
                _ => {
                    total.credit_used = Amount(line.sure);
                    total.limit = total.limit.or(line.heading.limit);
                }
            }
        }
        periods
            .into_values()
            .filter(|total| total.used.max(total.credit_used) > Amount::ZERO)
            .collect()
    }

    /// Sums up the periods that are long over, so that the lines stay few.
    fn advance_credit(&mut self, now: Instant) {
        self.advance(&Policy::CREDIT, now);
        let long_ago = self.time(now).min(self.keep_after) - RETURNABLE_FOR;
        self.merge_lines(
            |label| if label.end < long_ago { Label { end: 0, ..label } } else { label },
        );
    }

    /// What is left of the credit that expires at each instant.
    fn balances(&self, now: Instant) -> BTreeMap<Instant, i128> {
        let mut balances = BTreeMap::new();
        for line in self.lines(now) {
            let Label { subject: expires_at, item, .. } = line.heading.label;
            *balances.entry(expires_at).or_default() +=
                if item == Item::Spent { -line.most } else { line.sure };
        }
        balances.retain(|&expires_at, balance| expires_at > self.time(now) && *balance > 0);
        balances
    }

    /// Takes up to `amount`, the soonest to expire first.
    fn plan_spending(&self, amount: i128, period_end: Instant) -> Postings {
        spread(amount, self.balances(0).into_iter(), Item::Spent, period_end)
    }

    /// Returns up to `amount` of what a period has spent, the last to expire first.
    fn plan_return(&self, amount: i128, period_end: Instant) -> Postings {
        let (mut spent, mut own) = (BTreeMap::new(), BTreeMap::new());
        for line in self.lines(0).into_iter().filter(|line| line.heading.label.end == period_end) {
            let Label { subject: expires_at, item, .. } = line.heading.label;
            *spent.entry(expires_at).or_default() +=
                if item == Item::Spent { line.sure } else { -line.most };
            own.extend((item == Item::Spent && line.own > 0).then_some((expires_at, line)));
        }
        // What this transaction has spent is simply undone. As a return, it would leave others
        // less to return of what has committed.
        let mut postings = Postings::new();
        for (heading, amount) in spread(amount, spent.into_iter().rev(), Item::Returned, period_end)
        {
            let own =
                own.get(&heading.label.subject).map(|line| (line.heading, -amount.min(line.own)));
            let rest = amount + own.map_or(0, |(_, undone)| undone);
            postings.extend(own.into_iter().chain((rest > 0).then_some((heading, rest))));
        }
        postings
    }
}

/// Takes `amount` from credits in turn, each given by its expiry and by the most to take of it.
fn spread(
    mut amount: i128,
    credits: impl Iterator<Item = (Instant, i128)>,
    item: Item,
    period_end: Instant,
) -> Postings {
    let postings = credits.filter_map(|(expires_at, most)| {
        let taken = Some(amount.min(most)).filter(|&taken| taken > 0)?;
        amount -= taken;
        // What expired credit has paid for must not return to the allowance. With no period to
        // end, the line stays for a while, so that the lines stay few.
        let kept_until = match period_end < NEVER {
            true => expires_at.max(period_end),
            false => expires_at + RETURNABLE_FOR,
        };
        let heading = Heading::new(item, expires_at, period_end, kept_until.clamp(0, NEVER));
        Some((heading, taken))
    });
    postings.collect()
}
