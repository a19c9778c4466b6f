//! Deciding: `rl_consume` and its kin.

use rate_limit_core::host::Context;
use rate_limit_core::time::{Interval, NEVER, SECOND, Span};
use rate_limit_core::{Act, Amount, Call, Decision, Result};

use super::lazy::Lazy;
use super::{arguments, report};
use crate::catalog::{Right, RuleSet};
use crate::ledger::{Answers, Batch, Clock};
use crate::pg::Postgres;
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_consume, rl_allow, rl_enforce, rl_peek, rl_charge, rl_wait);
crate::sql_functions!(rl_allow_members, rl_allow_support);

/// How often a waiting call looks whether a rollback or refund has made room early.
const POLL: Span = SECOND / 4;

fn decide(
    args: &mut Args<'_>,
    call: Call,
    answer: impl FnOnce(&Batch<'_>, &Decision) -> Result<Output>,
) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let mut batch = rule_set.resolve(&context, cost, false)?;
    let decision = batch.decide(call, Clock::current()?)?;
    answer(&batch, &decision)
}

fn in_full(batch: &Batch<'_>, decision: &Decision) -> Result<Output> {
    Ok(Output::Jsonb(report::decision(batch, decision, None)))
}

fn rl_consume(args: &mut Args<'_>) -> Result<Output> {
    decide(args, Call::booking(Act::Consume), in_full)
}

fn rl_allow(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    allow(&rule_set, &context, cost)
}

/// `rl_allow`, with the members of its context as arguments: see sql/planner.sql.
#[inline(always)]
fn rl_allow_members(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let cost = arguments::cost(args)?;
    allow(&rule_set, &Lazy::new(args.pairs()?), cost)
}

fn rl_allow_support(args: &mut Args<'_>) -> Result<Output> {
    args.unfold_context(c"allow")
}

#[inline(always)]
fn allow(rule_set: &RuleSet, context: &impl Context<Postgres>, cost: Amount) -> Result<Output> {
    let answer = rule_set.try_shortcut(context, cost, Answers::YesOrNo)?;
    answer.map_or_else(|| allows(rule_set, context, cost), Ok).map(Output::Bool)
}

#[inline(never)]
fn allows(rule_set: &RuleSet, context: &impl Context<Postgres>, cost: Amount) -> Result<bool> {
    let mut batch = rule_set.resolve(context, cost, false)?;
    Ok(batch.decide(Call::immediate(), Clock::current()?)?.allowed())
}

fn rl_enforce(args: &mut Args<'_>) -> Result<Output> {
    decide(args, Call::immediate(), |batch, decision| {
        report::enforce(batch, decision)?;
        in_full(batch, decision)
    })
}

fn rl_peek(args: &mut Args<'_>) -> Result<Output> {
    decide(args, Call::booking(Act::Peek), in_full)
}

fn rl_charge(args: &mut Args<'_>) -> Result<Output> {
    decide(args, Call::booking(Act::Charge), in_full)
}

fn rl_wait(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let timeout = match args.interval("timeout")? {
        none if none == Interval::default() => 0,
        timeout => timeout.span().map_err(|error| error.within("timeout"))?,
    };
    let mut batch = rule_set.resolve(&context, cost, false)?;
    let mut clock = Clock::current()?;
    let deadline = (NEVER - 1).min(clock.now() + timeout);
    let call = Call { act: Act::Consume, book_until: deadline, wait_until: Some(deadline) };
    let mut decision = batch.decide(call, clock)?;
    while call.waits_for(&decision) {
        clock.sleep_until(decision.available_at.min(decision.now + POLL));
        decision = batch.decide(call, clock)?;
    }
    if decision.allowed() {
        clock.sleep_until(decision.available_at);
        decision.now = decision.available_at;
    }
    in_full(&batch, &decision)
}
