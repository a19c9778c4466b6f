//! Dry runs, which touch no counter: `rl_explain` and `rl_simulate`.

use rate_limit_core::rule::Mode;
use rate_limit_core::simulate::{Answer, Simulation};
use rate_limit_core::time::{SECOND, plausible};
use rate_limit_core::{Act, Amount, Call, Error, ErrorKind, Reason, Result, Shape, Verdict};

use super::report::seconds;
use super::{arguments, overrides};
use crate::catalog::overrides::OverrideFinder;
use crate::catalog::{self, Right, require_observer};
use crate::engine::{ApplyingRule, Clock, Limiter};
use crate::pg::function::{Args, Output};
use crate::pg::{JsonbWriter, Value, cursor};

crate::sql_functions!(rl_explain, rl_simulate);

fn rl_explain(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = match require_observer() {
        Ok(()) => Limiter::find(&args.text("rule_set")?)?,
        Err(_) => arguments::rule_set(args, Right::Use)?,
    };
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let mut failures = Vec::new();
    let found = rule_set.overrides(&context)?;
    let mut evaluation = rule_set.resolve_under(&found, &context, cost, |member, error| {
        failures.push((&member.rule.name, error.message.clone()));
    })?;
    // The rules of a banned call are shown too.
    let banned_until = evaluation.banned_until.take();
    evaluation.decide(Call::booking(Act::Peek), Clock::current()?)?;
    for (rule, until) in evaluation.rules.iter_mut().zip(banned_until.iter().cycle()) {
        rule.verdict.reason = Some(Reason::Banned);
        rule.verdict.available_at = rule.verdict.available_at.max(*until);
    }
    let applied = rule_set.members.iter().map(|member| {
        let applied = rule_set.applied_override(member, &context, &found);
        applied.map(overrides::describe).transpose()
    });
    let mut applied = applied.collect::<Result<Vec<_>>>()?.into_iter();
    let mut applying = evaluation.rules.iter().peekable();
    let rules = JsonbWriter::array(&rule_set.members, |object, member| {
        let applies = applying.next_if(|rule| std::ptr::eq(rule.resolved.member, member));
        object.key("name").text(member.rule.name.as_str());
        object.key("rule_set").text(member.rule_set.as_str());
        let pause = found.pause(&member.rule).filter(|_| member.rule.mode != Mode::Off);
        object.key("mode").text(pause.map_or(member.rule.mode, |_| Mode::Shadow).name());
        pause.inspect(|pause| object.key("paused_until").time(pause.until));
        applied.next().flatten().inspect(|applied| object.key("override").jsonb(applied.get()));
        object.key("applies").bool(applies.is_some());
        let (rule, when) = (&member.rule, member.rule.when().collect::<Vec<_>>());
        let why = match failures.iter().find(|(name, _)| **name == rule.name) {
            Some((_, error)) => format!("it cannot be worked out: {error}"),
            None if rule.mode == Mode::Off => "mode is off".to_owned(),
            None if found.exemption(rule).is_some() => "the call is exempt".to_owned(),
            None if when.is_empty() => "it has no \"when\"".to_owned(),
            None => match rule.unmet_condition(&context) {
                Ok(Some(unmet)) => format!("\"when\" is false: {}", unmet.text()),
                _ => format!("\"when\" is true: {}", when.join(", and ")),
            },
        };
        object.key("why").text(why.as_str());
        if let Some(rule) = applies {
            object.key("key").text(rule.resolved.key.as_str());
            object.key("case").number(Amount::ONE.times(rule.resolved.case as i64 + 1));
            object.key("cost").number(rule.claim.cost);
            object.key("counts").text(evaluation.counts(rule).name());
            object.key("storage").text(member.storage(rule.claim.policy.shape).name());
            object.key("parameters").object(|object| write_parameters(object, rule));
            object.key("state").object(|object| write_state(object, &rule.verdict));
        }
    });
    Ok(rules.into())
}

/// The policy in a rule document's words, with every path worked out.
fn write_parameters(object: &mut JsonbWriter, rule: &ApplyingRule<'_>) {
    let (claim, policy) = (&rule.claim, &rule.claim.policy);
    let (algorithm, limit, rate) = match policy.shape {
        Shape::Concurrency { .. } => ("concurrency", "limit", ""),
        Shape::FixedWindow { .. } | Shape::FirstCallWindow { .. } => ("fixed_window", "limit", ""),
        Shape::SlidingLog { .. } => ("sliding_window", "limit", ""),
        Shape::SlidingCounter { .. } => ("sliding_window_counter", "limit", ""),
        Shape::Quota { .. } => ("quota", "limit", ""),
        Shape::TokenBucket => ("token_bucket", "capacity", "refill_rate"),
        Shape::LeakyBucket => ("leaky_bucket", "capacity", "leak_rate"),
        Shape::Shaper => ("shaping_leaky_bucket", "capacity", "leak_rate"),
        Shape::Gcra => ("gcra", "burst", ""),
        Shape::Block | Shape::Credit | Shape::History | Shape::Unlimited => ("unlimited", "", ""),
    };
    object.key("algorithm").text(algorithm);
    policy.limit.inspect(|&amount| object.key(limit).number(amount));
    claim.block_for.inspect(|&span| object.key("block_for").number(seconds(span)));
    match (policy.shape, policy.rate) {
        (Shape::Gcra, Some(pace)) => {
            object.key("interval").number(seconds(pace.time_for(Amount::ONE)))
        }
        (_, Some(pace)) => {
            let (units, per) = pace.in_units(SECOND);
            object.key(rate).number(units);
            object.key("per").number(seconds(per));
        }
        (Shape::Quota { period: Some(period) }, _) => {
            object.key("period").text(period.to_string().as_str());
            object
                .key("time_zone")
                .text(rule.resolved.calendar.map(|calendar| calendar.zone.name()).as_deref());
            object.key("period_start").time(policy.period.map(|(start, _)| start));
            object.key("period_end").time(policy.period.map(|(_, end)| end));
        }
        _ => _ = policy.window().map(|window| object.key("window").number(seconds(window))),
    }
    match policy.shape {
        Shape::SlidingCounter { slices, .. } => {
            object.key("slices").number(Amount::ONE.times(slices.into()))
        }
        Shape::FirstCallWindow { .. } => object.key("start").text("first_call"),
        Shape::Concurrency { held_by } => object.key("held_by").text(held_by.name()),
        Shape::Shaper if policy.burst > Amount::ZERO => object.key("burst").number(policy.burst),
        Shape::Quota { .. } if policy.limit.is_none() => object.key("limit").text("unlimited"),
        _ => {}
    }
    rule.accounts.kept_until.inspect(|&until| object.key("kept_until").time(until));
}

fn write_state(object: &mut JsonbWriter, verdict: &Verdict) {
    object.key("allowed").bool(verdict.reason.is_none());
    object.key("reason").text(verdict.reason.map(Reason::name));
    object.key("used").number(verdict.reading.used);
    if verdict.credit > Amount::ZERO {
        object.key("credit").number(verdict.credit);
    }
    object.key("remaining").number(verdict.reading.remaining);
    object.key("reset_at").time(verdict.reading.reset_at);
    object.key("available_at").time(verdict.available_at);
    object.key("blocked_until").time(verdict.blocked_until);
}

fn rl_simulate(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let rules = catalog::compile_document(&args.jsonb("rules")?.to_value()?)?;
    let (finder, mut simulation) = (OverrideFinder::new(None, &rules), Simulation::new(rules));
    let (query, mut rows, mut number) = (args.text("query")?, args.rows(), 0u64);
    cursor::each_timed_row(&query, |at, context| {
        number += 1;
        let mut replay = || {
            let (at, context) = at
                .zip(context)
                .ok_or_else(|| ErrorKind::Null.error("at and context must not be null"))?;
            let (at, context) = (plausible(at)?, arguments::object(context)?);
            let answer = simulation.call(at, &context, &finder.find(&context, at)?)?;
            let failed = if let Answer::Denied(rule) = answer { Some(rule) } else { None };
            rows.push(&[
                Value::Time(at),
                Value::Jsonb(context),
                Value::Bool(answer == Answer::Allowed),
                Value::maybe(failed, Value::Text),
            ]);
            Ok(())
        };
        replay().map_err(|error: Error| error.within(format_args!("row {number}")))
    })?;
    Ok(Output::Void)
}
