//! Following the write of one row.

use rate_limit_core::host::Context;
use rate_limit_core::{Act, Amount, Call, Decision, Error, Result};

use super::carried::{self, Depth, Move};
use super::holding::Holding;
use crate::engine::clock::Clock;
use crate::engine::deciding::evaluation::Evaluation;
use crate::engine::limiter::Limiter;
use crate::engine::member::{ApplyingRule, Member};
use crate::pg::Postgres;

/// The write of one row. An INSERT has no old row, and a DELETE no new one.
pub struct Write<C> {
    pub old: Option<C>,
    pub new: Option<C>,
    /// This transaction wrote the old row.
    pub is_old_own: bool,
    /// Set for the DELETE and the INSERT of a row that moves to another partition.
    pub move_depth: Option<Depth>,
}

/// What is left of a write once all is done that cannot be refused.
pub struct Demand<'a> {
    limiter: &'a Limiter,
    /// What the row takes beyond what it held.
    wanted: Vec<Holding<'a>>,
    unreadable: Vec<(&'a Member, Error)>,
    /// The rules that are no allocations are asked too.
    is_insert: bool,
}

/// How a write changes what its row holds.
pub struct Changes<'a> {
    pub returned: Vec<Holding<'a>>,
    pub wanted: Vec<Holding<'a>>,
    /// The rules that could read the old row, if any, and cannot read the new one.
    unreadable: Vec<(&'a Member, Error)>,
}

impl<C: Context<Postgres>> Write<C> {
    pub fn changes<'a>(&self, limiter: &'a Limiter) -> Changes<'a> {
        let (mut returned, mut wanted, mut unreadable) = (Vec::new(), Vec::new(), Vec::new());
        for member in limiter.allocations() {
            let (old, new) = (holding(member, &self.old), holding(member, &self.new));
            // A row that a rule cannot read holds nothing. Deciding raises the error for a row that
            // becomes such, unless the rule is not enforced.
            if let (Ok(_), Err(error)) = (&old, &new) {
                unreadable.push((member, error.clone()));
            }
            let (less, more) = difference(old.unwrap_or_default(), new.unwrap_or_default());
            returned.extend(less);
            wanted.extend(more);
        }
        Changes { returned, wanted, unreadable }
    }

    /// Whether [`Self::follow`] might leave something to decide. This changes nothing.
    pub fn may_demand(&self, limiter: &Limiter) -> bool {
        let Changes { wanted, unreadable, .. } = self.changes(limiter);
        let moved = self.ending_move().and_then(|depth| Move::begun(&limiter.name, depth));
        let is_covered = |holding| moved.as_ref().is_some_and(|moved| moved.covers(holding));
        !wanted.iter().all(is_covered)
            || !unreadable.is_empty()
            || (self.old.is_none() && moved.is_none() && has_other_rules(limiter))
    }

    /// Gives back what the row holds no longer. `None` if there is nothing to decide.
    pub fn follow<'a>(&self, limiter: &'a Limiter) -> Result<Option<Demand<'a>>> {
        let Changes { returned, mut wanted, unreadable } = self.changes(limiter);
        self.give_back(&returned)?;
        if let (Some(depth), Some(_)) = (self.move_depth, &self.old) {
            Move::begin(&limiter.name, depth, &returned);
        }

        let moved = self.ending_move().and_then(|depth| Move::end(&limiter.name, depth));
        wanted.iter_mut().for_each(carried::deduct_early_returns);
        wanted.retain(|holding| holding.amount > Amount::ZERO);
        if let Some(moved) = &moved {
            for holding in wanted.extract_if(.., |holding| moved.covers(holding)) {
                holding.take()?;
            }
        }
        let is_insert = self.old.is_none() && moved.is_none();
        let must_decide =
            !wanted.is_empty() || !unreadable.is_empty() || (is_insert && has_other_rules(limiter));
        Ok(must_decide.then_some(Demand { limiter, wanted, unreadable, is_insert }))
    }

    fn ending_move(&self) -> Option<Depth> {
        self.move_depth.filter(|_| self.old.is_none())
    }

    fn give_back(&self, returned: &[Holding<'_>]) -> Result<()> {
        for holding in returned {
            let missing = holding.give_back()?;
            if missing > Amount::ZERO && self.is_old_own {
                carried::note_early_return(holding.id(), missing);
            }
        }
        Ok(())
    }
}

fn has_other_rules(limiter: &Limiter) -> bool {
    limiter.members.iter().any(|member| !member.rule.is_allocation())
}

fn holding<'a>(
    member: &'a Member,
    row: &Option<impl Context<Postgres>>,
) -> Result<Option<Holding<'a>>> {
    row.as_ref().map_or(Ok(None), |row| Holding::of(member, row))
}

/// What is given back, and what is taken.
fn difference<'a>(
    old: Option<Holding<'a>>,
    new: Option<Holding<'a>>,
) -> (Option<Holding<'a>>, Option<Holding<'a>>) {
    match (old, new) {
        (Some(old), Some(new)) if old.key == new.key => {
            let growth = new.amount.0 - old.amount.0;
            let change = Holding { amount: Amount(growth.abs()), ..new };
            match growth {
                ..0 => (Some(change), None),
                0 => (None, None),
                1.. => (None, Some(change)),
            }
        }
        on_other_keys => on_other_keys,
    }
}

impl<'a> Demand<'a> {
    /// For a row that has been admitted: the denial, if its key has no room for `owed` as well.
    /// This charges nothing.
    pub fn check_room(
        limiter: &'a Limiter,
        admitted: &Evaluation<'a>,
        owed: Holding<'a>,
        context: &'a impl Context<Postgres>,
    ) -> Result<Option<(Evaluation<'a>, Decision)>> {
        let is_short = |rule: &&ApplyingRule<'_>| {
            is_for(rule, &owed) && rule.verdict.reading.remaining.is_some_and(|it| it < owed.amount)
        };
        let Some(rule) = admitted.rules.iter().find(is_short) else { return Ok(None) };
        // A cost above the limit would be reported as one that can never fit.
        let amount = owed.amount.min(rule.claim.policy.limit.unwrap_or(Amount::MAX));
        let wanted = vec![Holding { amount, ..owed }];
        let demand = Self { limiter, wanted, unreadable: Vec::new(), is_insert: false };
        let mut evaluation = demand.evaluate(context)?;
        let peek = Call { act: Act::Peek, ..Call::immediate() };
        let decision = evaluation.decide(peek, Clock::current()?)?;
        Ok((!decision.allowed()).then_some((evaluation, decision)))
    }

    fn evaluate(&self, context: &'a impl Context<Postgres>) -> Result<Evaluation<'a>> {
        let mut evaluation = self.limiter.resolve(context, Amount::ONE)?;
        self.check_agrees(&evaluation, context)?;
        evaluation.for_tracked_row = true;
        evaluation.rules.retain_mut(|rule| {
            let Some(holding) = self.wanted.iter().find(|holding| is_for(rule, holding)) else {
                return self.is_insert && !rule.resolved.member.rule.is_allocation();
            };
            rule.resolved.key.clone_from(&holding.key);
            rule.claim.cost = holding.amount;
            true
        });
        Ok(evaluation)
    }

    /// `context` has the new row, and what the policies need besides. The caller must raise an
    /// error for a denial, which undoes what has been given back.
    pub fn decide(self, context: &'a impl Context<Postgres>) -> Result<(Evaluation<'a>, Decision)> {
        let mut evaluation = self.evaluate(context)?;
        let decision = evaluation.decide(Call::immediate(), Clock::current()?)?;
        if !decision.allowed() {
            return Ok((evaluation, decision));
        }
        // The row is there, and so counts, also if it is exempt or past a limit that is not enforced.
        for holding in &self.wanted {
            let has_passed = |rule: &ApplyingRule<'_>| rule.verdict.reason.is_none();
            if !evaluation.rules.iter().any(|rule| is_for(rule, holding) && has_passed(rule)) {
                holding.take()?;
            }
        }
        Ok((evaluation, decision))
    }

    /// A context function can supply a column that this table lacks. A rule must not take that for
    /// the row's, or the row would escape the limit.
    fn check_agrees(
        &self,
        evaluation: &Evaluation<'_>,
        context: &impl Context<Postgres>,
    ) -> Result<()> {
        let find = |member: &Member| {
            evaluation.rules.iter().find(|rule| std::ptr::eq(rule.resolved.member, member))
        };
        let hint = "A key, a cost and a \"when\" read the row, and not its context function.";
        for (member, error) in &self.unreadable {
            if find(member).is_some_and(|rule| !rule.claim.shadow) {
                return Err(error.clone().hint(hint));
            }
        }
        for &Holding { member, .. } in &self.wanted {
            if find(member).is_none() && matches!(Holding::of(member, context), Ok(None)) {
                let error = Error::invalid("when: reads what is not a column of this table");
                return Err(error.in_rule(&member.rule.name).hint(hint));
            }
        }
        Ok(())
    }
}

fn is_for(rule: &ApplyingRule<'_>, holding: &Holding<'_>) -> bool {
    std::ptr::eq(rule.resolved.member, holding.member)
}
