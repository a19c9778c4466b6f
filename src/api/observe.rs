//! The functions behind the views, for administrators and `pg_monitor`.

use rate_limit_core::time::NEVER;
use rate_limit_core::{Amount, Policy, Result, Shape};

use crate::catalog::{self, require_observer};
use crate::ledger::usage::{self, Usage};
use crate::ledger::{self, Clock, events, stats};
use crate::pg::Value::{self, Bool, Int8, Numeric, Text, Time};
use crate::pg::function::{Args, Output};
use crate::pg::session;
use crate::store::Schema;
use crate::store::generations::Generations;

crate::sql_functions!(rl_usage_rows, rl_stats_rows, rl_event_rows, rl_memory_rows);

fn rl_usage_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let (mut rows, now) = (args.rows(), Clock::current()?.now());
    let rules = catalog::all_rules()?;
    usage::for_each(now, |Usage { identity, limit, mut counter, blocked_until }| {
        session::check_for_interrupts();
        // A rule that has been removed may come back, but its counters limit nobody meanwhile.
        let rule_set =
            rules.binary_search_by_key(&identity.rule_set, |(rule_set, _)| rule_set).is_ok();
        let rule_set = rule_set.then(|| catalog::find(identity.rule_set)).transpose()?;
        let member = rule_set.as_ref().and_then(|rule_set| rule_set.member(identity.rule).ok());
        let Some(member) = member.filter(|member| member.owns(&identity)) else { return Ok(()) };
        let limit = member.rule.fixed_limit(identity.shape).or(limit);
        let mut reading =
            counter.with(|tally| tally.read(&Policy::new(identity.shape, limit, None), now));
        if let Some(until) = blocked_until {
            reading.block(until);
        }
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
        ]);
        Ok(())
    })?;
    Ok(Output::Void)
}

fn rl_stats_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let (mut rows, generations) = (args.rows(), Generations::load(&Schema::current()?)?);
    for (rule_set, rule) in catalog::all_rules()? {
        let calls = stats::read(&rule_set, generations.of(&rule_set), &rule)?;
        let [allowed, denied, shadow_denied] = calls.map(|calls| Int8(calls as i64));
        rows.push(&[Text(&rule_set), Text(&rule), allowed, denied, shadow_denied]);
    }
    Ok(Output::Void)
}

fn rl_event_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let mut rows = args.rows();
    for slot in events::read()? {
        let (event, [rule_set, rule, key]) = (slot.event, slot.names());
        rows.push(&[
            Int8(slot.id as i64),
            Time(event.at),
            Value::maybe(rule_set, Text),
            Value::maybe(rule, Text),
            Value::maybe(key, Text),
            Bool(event.allowed),
            Value::maybe(event.remaining, Numeric),
            Bool(event.shadow),
        ]);
    }
    Ok(Output::Void)
}

fn rl_memory_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    args.rows().push(&ledger::memory_usage()?.map(|figure| Int8(figure as i64)));
    Ok(Output::Void)
}
