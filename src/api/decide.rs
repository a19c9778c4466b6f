//! Deciding: `rl_consume` and its kin.

use rate_limit_core::time::{Interval, NEVER, SECOND, Span};
use rate_limit_core::{Act, Call, Decision, Result};

use super::{arguments, report};
use crate::catalog::Right;
use crate::engine::{Clock, Evaluation};
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_consume, rl_allow, rl_enforce, rl_peek, rl_wait);

/// How often a waiting call looks whether a rollback or refund has made room early.
const POLL: Span = SECOND / 4;

fn decide(
    args: &mut Args<'_>,
    call: Call,
    answer: impl FnOnce(&Evaluation<'_>, &Decision) -> Result<Output>,
) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let mut evaluation = match call.act {
        Act::Consume => rule_set.resolve(&context, cost)?,
        _ => rule_set.resolve_uncounted(&context, cost, |_, _| ())?,
    };
    let decision = evaluation.decide(call, Clock::current()?)?;
    answer(&evaluation, &decision)
}

fn rl_consume(args: &mut Args<'_>) -> Result<Output> {
    decide(args, Call::booking(Act::Consume), report::decision)
}

fn rl_allow(args: &mut Args<'_>) -> Result<Output> {
    decide(args, Call::immediate(), |_, decision| Ok(Output::Bool(decision.allowed())))
}

fn rl_enforce(args: &mut Args<'_>) -> Result<Output> {
    decide(args, Call::immediate(), |evaluation, decision| {
        report::enforce(evaluation, decision)?;
        report::decision(evaluation, decision)
    })
}

fn rl_peek(args: &mut Args<'_>) -> Result<Output> {
    decide(args, Call::booking(Act::Peek), report::decision)
}

fn rl_wait(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let timeout = match args.interval("timeout")? {
        none if none == Interval::default() => 0,
        timeout => timeout.span().map_err(|error| error.within("timeout"))?,
    };
    let mut evaluation = rule_set.resolve(&context, cost)?;
    let mut clock = Clock::current()?;
    let deadline = (NEVER - 1).min(clock.now() + timeout);
    let call = Call { book_until: deadline, wait_until: Some(deadline), ..Call::immediate() };
    let mut decision = evaluation.decide(call, clock)?;
    while call.waits_for(&decision) {
        clock.sleep_until(decision.available_at.min(decision.now + POLL));
        evaluation = rule_set.resolve_again(&evaluation, &context, cost, clock.now())?;
        decision = evaluation.decide(call, clock)?;
    }
    if decision.allowed() {
        clock.sleep_until(decision.available_at);
        decision.now = decision.available_at;
    }
    report::decision(&evaluation, &decision)
}
