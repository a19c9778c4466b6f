//! A quota's credit and history: `rl_credit`, `rl_history` and the view `rate_limit.history`.

use rate_limit_core::accounts::PeriodTotal;
use rate_limit_core::rule::read_limit;
use rate_limit_core::time::NEVER;
use rate_limit_core::{Amount, Error, Result, Shape};

use super::arguments;
use crate::catalog::{Right, require_observer};
use crate::engine::accounts::credit::TopUp;
use crate::engine::reports::usage;
use crate::engine::{Clock, Member};
use crate::pg::Value::{self, Numeric, Text, Time};
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_credit, rl_history, rl_history_rows);

fn rl_credit(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let context = arguments::context(args)?;
    let amount = read_limit(args.numeric("amount")?).map_err(|error| error.within("amount"))?;
    let member = rule_set.member(&args.text("rule")?)?;
    let id = arguments::id(args)?;
    let expires_at = args.nullable(|args| args.time("expires_at"))?;
    if amount == Amount::ZERO {
        return Err(Error::invalid("amount: must be at least 0.000001"));
    }
    arguments::require_writable("rl_credit")?;
    let expires_at = expires_at.map_or(NEVER, |at| at.min(NEVER));
    let top_up = TopUp { amount, id: id.as_deref(), expires_at };
    member.top_up(&member.rule.key(&context)?, &top_up).map(Output::Bool)
}

fn rl_history(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let context = arguments::context(args)?;
    let (mut rows, now) = (args.rows(), Clock::current()?.now());
    let is_picked = |member: &&Member| member.rule.key_is_supplied(&context);
    let picked: Vec<_> = rule_set.members.iter().filter(is_picked).collect();
    if picked.is_empty() {
        let name = &rule_set.name;
        return Err(Error::invalid(format!("context: supplies the key of no rule of \"{name}\""))
            .hint("The view rate_limit.history also has keys with no placeholder."));
    }
    for member in picked.into_iter().filter(|member| member.rule.can_have(Shape::History)) {
        let key = member.rule.key(&context)?;
        for total in member.history(&key, now)? {
            rows.push(&columns(member, &key, &total));
        }
    }
    Ok(Output::Void)
}

fn rl_history_rows(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let (mut rows, now) = (args.rows(), Clock::current()?.now());
    usage::for_each_key(Shape::History, |member, key| {
        for total in member.history(key, now)? {
            rows.push(&[&[Text(&member.rule_set)], &columns(member, key, &total)[..]].concat());
        }
        Ok(())
    })?;
    Ok(Output::Void)
}

fn columns<'a>(member: &'a Member, key: &'a str, total: &PeriodTotal) -> [Value<'a>; 7] {
    [
        Text(&member.rule.name),
        Text(key),
        Time(total.start),
        Time(total.end),
        Value::maybe(total.limit, Numeric),
        Numeric(total.used),
        Numeric(total.credit_used),
    ]
}
