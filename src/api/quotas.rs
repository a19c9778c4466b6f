//! A quota's credit and history: `rl_credit`, `rl_revoke_credit`, `rl_credits`, `rl_history` and the
//! view `rate_limit.history`.

use rate_limit_core::account::PeriodRow;
use rate_limit_core::rule::read_limit;
use rate_limit_core::time::NEVER;
use rate_limit_core::{Amount, Error, Result, Shape};

use super::arguments;
use crate::catalog::{Right, require_observer};
use crate::engine::accounts::credit::{Credits, TopUp};
use crate::engine::reports::usage;
use crate::engine::{Clock, Limiter, Member};
use crate::pg::Jsonb;
use crate::pg::Value::{self, Numeric, Text, Time};
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_credit, rl_revoke_credit, rl_credits, rl_history, rl_history_rows);

/// The most bytes in a top-up's id, and in its note. Both are kept for ever.
const MAX_TEXT: usize = 8192;

fn rl_credit(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let context = arguments::context(args)?;
    let amount = read_limit(args.numeric("amount")?).map_err(|error| error.within("amount"))?;
    let member = rule_set.member(&args.text("rule")?)?;
    let id = arguments::id(args)?;
    let expires_at = args.nullable(|args| args.time("expires_at"))?;
    let note = args.nullable(|args| args.text("note"))?;
    if amount == Amount::ZERO {
        return Err(Error::invalid("amount: must be at least 0.000001"));
    }
    for (name, text) in [("id", &id), ("note", &note)] {
        if text.as_ref().is_some_and(|text| text.len() > MAX_TEXT) {
            return Err(Error::past_limit(format!("{name}: may be at most 8 kB")));
        }
    }
    arguments::require_writable("rl_credit")?;
    let expires_at = expires_at.map_or(NEVER, |at| at.min(NEVER));
    let top_up = TopUp { amount, id: id.as_deref(), expires_at, note: note.as_deref() };
    Credits::of(member, &context)?.top_up(&top_up).map(Output::Bool)
}

fn rl_revoke_credit(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let context = arguments::context(args)?;
    let (member, id) = (rule_set.member(&args.text("rule")?)?, args.text("id")?);
    arguments::require_writable("rl_revoke_credit")?;
    Credits::of(member, &context)?.revoke(&id).map(Output::from)
}

fn rl_credits(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, mut rows) = (arguments::context(args)?, args.rows());
    let overrides = rule_set.finder.find(&context, Clock::current()?.now())?;
    for member in quotas(&rule_set, &context)? {
        let credits = Credits::of(member, &context)?;
        for (credit, payment) in credits.list(&overrides)? {
            rows.push(&[
                Text(&member.rule.name),
                Text(&credits.key),
                Value::maybe(payment.as_ref().map(|it| it.id.as_str()), Text),
                Numeric(credit.amount),
                Numeric(credit.remaining),
                Value::maybe(credit.granted_at, Time),
                Value::maybe(Some(credit.expires_at).filter(|&at| at < NEVER), Time),
                Value::maybe(payment.as_ref().and_then(|it| it.note.as_deref()), Text),
            ]);
        }
    }
    Ok(Output::Void)
}

fn rl_history(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let context = arguments::context(args)?;
    let (mut rows, now) = (args.rows(), Clock::current()?.now());
    for member in quotas(&rule_set, &context)? {
        let key = member.rule.key(&context)?;
        for period in member.history(&key, now)? {
            rows.push(&columns(member, &key, &period));
        }
    }
    Ok(Output::Void)
}

fn rl_history_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let (mut rows, now) = (args.rows(), Clock::current()?.now());
    usage::for_each_account(|member, key| {
        for period in member.history(key, now)? {
            rows.push(&[&[Text(&member.rule_set)], &columns(member, key, &period)[..]].concat());
        }
        Ok(())
    })?;
    Ok(Output::Void)
}

/// The quotas whose key a context supplies. If it supplies none, those with a global key.
fn quotas<'a>(rule_set: &'a Limiter, context: &Jsonb<'_>) -> Result<Vec<&'a Member>> {
    let members = rule_set.members.iter();
    let mut picked: Vec<_> =
        members.clone().filter(|it| it.rule.key_is_supplied(context)).collect();
    if picked.is_empty() && context.members().next().is_none() {
        picked.extend(members.filter(|it| it.rule.key_paths().next().is_none()));
    }
    if picked.is_empty() {
        let name = &rule_set.name;
        return Err(Error::invalid(format!("context: supplies the key of no rule of \"{name}\""))
            .hint("For a key with no placeholder, pass an empty context."));
    }
    picked.retain(|member| member.rule.can_have(Shape::Account));
    Ok(picked)
}

fn columns<'a>(member: &'a Member, key: &'a str, period: &PeriodRow) -> [Value<'a>; 8] {
    [
        Text(&member.rule.name),
        Text(key),
        Time(period.start),
        Time(period.end),
        Value::maybe(period.limit, Numeric),
        Numeric(period.used),
        Numeric(period.credit_used),
        Numeric(period.overage),
    ]
}
