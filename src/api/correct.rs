//! Resetting, refunding and blocking keys, which needs a grant with `manage`.

use rate_limit_core::{Error, Policy, Result, Shape};

use super::arguments;
use crate::catalog::{Member, Right};
use crate::ledger::{self, Batch, Clock, Intent};
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_reset, rl_refund, rl_block);

fn rl_reset(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let context = arguments::context(args)?;
    let own = |member: &&Member| {
        member.source.rule_set == rule_set.name && member.rule.key_is_supplied(&context)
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
    let keys =
        members.iter().map(|member| member.rule.key(&context)).collect::<Result<Vec<_>>>()?;
    let mut targets = Vec::new();
    for (Member { rule, source }, key) in members.into_iter().zip(&keys) {
        let shapes = rule.shapes(&context)?.into_iter().chain([Shape::Block]);
        targets
            .extend(shapes.map(|shape| Some(source.target(key, shape, rule.counts(shape, false)))));
    }
    let clock = Clock::current()?;
    ledger::operate(&targets, Intent::Change, |session| {
        let now = clock.now();
        for (position, target) in targets.iter().flatten().enumerate() {
            session.counter(position, |tally| {
                tally.advance(&Policy::new(target.identity.shape, None, None), now);
                tally.reset();
            });
        }
        Ok(Output::Void)
    })
}

fn rl_refund(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let mut batch = Batch::new(&rule_set.name);
    match args.nullable(|args| args.text("rule"))? {
        Some(rule) => _ = rule_set.member(&rule)?.add_to(&mut batch, &context, cost, false)?,
        None => batch = rule_set.resolve(&context, cost, false)?,
    }
    let rules = batch.requests.iter().zip(&batch.claims);
    let targets: Vec<_> = rules.map(|(request, claim)| request.usage(claim.policy.shape)).collect();
    let clock = Clock::current()?;
    ledger::operate(&targets, Intent::Change, |session| {
        let now = clock.now();
        for (position, claim) in batch.claims.iter().enumerate() {
            session.counter(position, |tally| {
                tally.advance(&claim.policy, now);
                tally.refund(claim.cost);
            });
        }
        Ok(Output::Void)
    })
}

fn rl_block(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let context = arguments::context(args)?;
    let duration = args.interval("duration")?.span().map_err(|error| error.within("duration"))?;
    let Member { rule, source } = rule_set.member(&args.text("rule")?)?;
    source.block(&rule.key(&context)?, Clock::current()?.now(), duration)?;
    Ok(Output::Void)
}
