//! Resetting, refunding and blocking keys, which needs a grant with `manage`.

use rate_limit_core::rule::resolve_one;
use rate_limit_core::{Error, Result};

use super::arguments;
use crate::catalog::Right;
use crate::engine::accounts::corrections;
use crate::engine::accounts::events::{self, Refund};
use crate::engine::{Clock, Member};
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_reset, rl_refund, rl_block);

fn rl_reset(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let context = arguments::context(args)?;
    let own = |member: &&Member| {
        member.rule_set == rule_set.name && member.rule.key_is_supplied(&context)
    };
    let members: Vec<_> = match args.nullable(|args| args.text("rule"))? {
        Some(rule) => vec![rule_set.member(&rule)?],
        None => rule_set.members.iter().filter(own).collect(),
    };
    if members.is_empty() {
        return Err(Error::invalid(format!(
            "context: supplies the key of no rule of \"{}\"",
            rule_set.name
        ))
        .hint("To reset an included rule, or one whose key has no placeholder, name it."));
    }
    corrections::reset(&members, &context).map(Output::Int8)
}

fn rl_refund(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let member = args.nullable(|args| rule_set.member(&args.text("rule")?))?;
    if let Some(id) = arguments::id(args)? {
        arguments::require_writable("rl_refund with an id")?;
        let refund = Refund { context, cost, id: &id, only: member };
        return events::refund(&rule_set, &refund).map(|()| Output::Void);
    }
    let mut rules = match member {
        Some(member) => vec![resolve_one(member, &context, cost, &rule_set.overrides(&context)?)?],
        None => rule_set.resolve_uncounted(&context, cost, |_, _| ())?.rules,
    };
    rules.iter().try_for_each(|rule| rule.resolved.member.rule.refuse_allocation())?;
    corrections::refund(&mut rules).map(|()| Output::Void)
}

fn rl_block(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let context = arguments::context(args)?;
    let duration = args.interval("duration")?.span().map_err(|error| error.within("duration"))?;
    let member = rule_set.member(&args.text("rule")?)?;
    member.rule.refuse_allocation()?;
    member.block(&member.rule.key(&context)?, Clock::current()?.now(), duration)?;
    Ok(Output::Void)
}
