//! Asking about one customer, and resetting, erasing and clearing usage.

use rate_limit_core::time::NEVER;
use rate_limit_core::{Error, Result, check_key_length};
use serde_json::json;

use super::{arguments, overrides};
use crate::catalog::{Right, require_administrator, require_observer};
use crate::engine::accounts::corrections;
use crate::engine::editing::clearing;
use crate::engine::reports::customer::{self, Customer, KeyUsage};
use crate::engine::{Clock, Limiter, Member, erasure};
use crate::pg::JsonbBuf;
use crate::pg::Value::{self, Int8, Numeric, Text, Time};
use crate::pg::function::{Args, Output, Rows};

crate::sql_functions!(rl_usage, rl_key_usage, rl_reset_key, rl_unblock_key, rl_forget, rl_clear);

fn rl_usage(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, now) = (arguments::context(args)?, Clock::current()?.now());
    let is_picked = |member: &&Member| member.rule.key_is_supplied(&context);
    let picked: Vec<_> = rule_set.members.iter().filter(is_picked).collect();
    if picked.is_empty() {
        return Err(Error::invalid(format!(
            "context: supplies the key of no rule of \"{}\"",
            rule_set.name
        ))
        .hint("For a key with no placeholder, use rl_key_usage or rl_peek."));
    }
    let (mut rows, found) = (args.rows(), rule_set.finder.find(&context, now)?);
    for member in picked {
        let key = member.rule.key(&context)?;
        let (limiter, key, context, overrides) = (&rule_set, &key, &context, &found);
        let customer = Customer { limiter, member, key, context, overrides, is_named: true, now };
        push(&mut rows, member, key, &customer.usage()?)?;
    }
    Ok(Output::Void)
}

fn rl_key_usage(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let (rule_set, key) = (Limiter::find(&args.text("rule_set")?)?, key(args)?);
    let (context, now) = (JsonbBuf::from_value(&json!({}))?, Clock::current()?.now());
    let mut all = Vec::new();
    for member in &rule_set.members {
        let (limiter, key, context) = (&rule_set, &key, &context.get());
        let overrides = &customer::overrides_of_key(limiter, member, key, now)?;
        let customer = Customer { limiter, member, key, context, overrides, is_named: false, now };
        all.push((member, customer.usage()?));
    }
    let (mut rows, is_known) = (args.rows(), all.iter().any(|(_, usage)| usage.is_known()));
    for (member, usage) in all {
        if usage.is_known() || (!is_known && member.rule.split_key(&key).is_some()) {
            push(&mut rows, member, &key, &usage)?;
        }
    }
    Ok(Output::Void)
}

fn rl_reset_key(args: &mut Args<'_>) -> Result<Output> {
    let (rule_set, key) = (arguments::rule_set(args, Right::Manage)?, key(args)?);
    let (members, context) = (own_or_named(&rule_set, args)?, JsonbBuf::from_value(&json!({}))?);
    corrections::reset_key(&members, &key, &context.get()).map(Output::Int8)
}

fn rl_unblock_key(args: &mut Args<'_>) -> Result<Output> {
    let (rule_set, key) = (arguments::rule_set(args, Right::Manage)?, key(args)?);
    corrections::unblock(rule_set.member(&args.text("rule")?)?, &key).map(Output::Bool)
}

fn rl_forget(args: &mut Args<'_>) -> Result<Output> {
    require_administrator()?;
    arguments::require_writable("rl_forget")?;
    let rule_set = Limiter::find(&args.text("rule_set")?)?;
    erasure::forget(&rule_set, arguments::context(args)?).map(Output::Int8)
}

fn rl_clear(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    arguments::require_writable("rl_clear")?;
    clearing::clear(&own_or_named(&rule_set, args)?).map(|()| Output::Void)
}

/// Takes `key text`.
fn key(args: &mut Args<'_>) -> Result<String> {
    let key = args.text("key")?.into_owned();
    check_key_length(key.len())?;
    if key.is_empty() { Err(Error::invalid("key: cannot be empty")) } else { Ok(key) }
}

/// Takes `rule text`. Other sets share an included rule, so it has to be named.
fn own_or_named<'a>(rule_set: &'a Limiter, args: &mut Args<'_>) -> Result<Vec<&'a Member>> {
    let members: Vec<_> = match args.nullable(|args| args.text("rule"))? {
        Some(rule) => vec![rule_set.member(&rule)?],
        None => rule_set.members.iter().filter(|it| it.rule_set == rule_set.name).collect(),
    };
    if members.is_empty() {
        return Err(Error::invalid(format!("rule: \"{}\" has none of its own", rule_set.name))
            .hint("Name the included rule."));
    }
    Ok(members)
}

fn push(rows: &mut Rows<'_>, member: &Member, key: &str, usage: &KeyUsage) -> Result<()> {
    let applied = usage.applied.as_ref().map(overrides::describe).transpose()?;
    let KeyUsage { limit, reading, credit, blocked_until, denials, .. } = *usage;
    rows.push(&[
        Text(&member.rule.name),
        Text(key),
        Value::maybe(limit, Numeric),
        Numeric(reading.used),
        Value::maybe(reading.remaining, Numeric),
        Value::maybe(credit, Numeric),
        Value::maybe(Some(reading.reset_at).filter(|&at| at < NEVER), Time),
        Value::maybe(blocked_until, Time),
        Int8(denials.count.into()),
        Value::maybe((denials.count > 0).then_some(denials.latest), Time),
        Value::maybe(applied.as_ref().map(JsonbBuf::get), Value::Jsonb),
    ]);
    Ok(())
}
