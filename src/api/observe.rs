//! The functions behind the views, for administrators and `pg_monitor`.

use rate_limit_core::time::NEVER;
use rate_limit_core::{Amount, Reason, Result, Shape};

use crate::catalog::require_observer;
use crate::engine::reports::usage::{self, Usage};
use crate::engine::reports::views;
use crate::engine::{Clock, Limiter};
use crate::pg::Value::{self, Bool, Bytes, Int4, Int8, Interval, Numeric, Text, Texts, Time};
use crate::pg::function::{Args, Output};

crate::sql_functions!(
    rl_usage_rows,
    rl_rule_set_usage_rows,
    rl_stats_rows,
    rl_call_rows,
    rl_event_rows,
    rl_memory_rows,
    rl_health_rows
);

fn rl_usage_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    push_usage(args, None)
}

fn rl_rule_set_usage_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let rule_set = Limiter::find(&args.text("rule_set")?)?;
    push_usage(args, Some(&rule_set))
}

fn push_usage(args: &mut Args<'_>, only: Option<&Limiter>) -> Result<Output> {
    let (mut rows, now) = (args.rows(), Clock::current()?.now());
    usage::for_each(
        only.map(|rule_set| rule_set.identity.set()),
        now,
        |Usage { identity, limit, reading, blocked_until, denied }| {
            rows.push(&[
                Text(identity.rule_set),
                Text(identity.rule),
                Text(identity.key),
                Value::maybe(limit, Numeric),
                Numeric(reading.used),
                Value::maybe(
                    reading.remaining.or((identity.shape == Shape::Block).then_some(Amount::ZERO)),
                    Numeric,
                ),
                Value::maybe(Some(reading.reset_at).filter(|&at| at < NEVER), Time),
                Value::maybe(blocked_until, Time),
                Int8(denied.into()),
            ]);
        },
    )?;
    Ok(Output::Void)
}

fn rl_stats_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let mut rows = args.rows();
    views::stats(|rule_set, rule, stats| {
        let calls = stats.calls.map(|calls| Int8(calls as i64));
        rows.push(&[&[Text(rule_set), Text(rule)], &calls[..], &[Texts(&stats.unseen)]].concat());
    })?;
    Ok(Output::Void)
}

fn rl_call_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let mut rows = args.rows();
    views::calls(|rule_set, calls| {
        let [allowed, denied, errors] = calls.map(|calls| Int8(calls as i64));
        rows.push(&[Text(rule_set), allowed, denied, errors]);
    })?;
    Ok(Output::Void)
}

fn rl_event_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let mut rows = args.rows();
    for slot in views::events()? {
        let (event, [rule_set, rule, key]) = (slot.event, slot.names());
        rows.push(&[
            Int8(slot.id as i64),
            Time(event.at),
            Value::maybe(rule_set, Text),
            Value::maybe(rule, Text),
            Value::maybe(key, Text),
            Bool(event.reason.is_none()),
            Value::maybe(event.remaining, Numeric),
            Bool(event.shadow),
            Value::maybe(event.reason.map(Reason::name), Text),
            Value::maybe(event.cost, Numeric),
            Int8(slot.count as i64),
            Time(slot.first_at),
            Value::maybe(slot.key_digest.as_ref(), |digest| Bytes(&digest.0)),
        ]);
    }
    Ok(Output::Void)
}

fn rl_memory_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    args.rows().push(&views::memory()?.map(|figure| Int8(figure as i64)));
    Ok(Output::Void)
}

fn rl_health_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let health = views::health()?;
    args.rows().push(&[
        Int8(health.unsaved as i64),
        Value::maybe(health.oldest_unsaved, Interval),
        Int8(health.journal_rows as i64),
        Value::maybe(health.worker_pid, Int4),
        Value::maybe(health.last_error.as_deref(), Text),
    ]);
    Ok(Output::Void)
}
