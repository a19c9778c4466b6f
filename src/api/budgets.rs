//! Budgets: `rl_charge`, `rl_reserve`, `rl_settle`, `rl_cancel` and `rl_extend`.

use rate_limit_core::{Error, Result};

use super::{arguments, report};
use crate::catalog::Right;
use crate::engine::accounts::events::{self, Charged, Event};
use crate::engine::accounts::reserving::{self, Estimate};
use crate::engine::accounts::settlement::{self, SettledRule, Settlement};
use crate::pg::JsonbBuf;
use crate::pg::function::{Args, Output};
use crate::pg::json_encoder::{Encoder, Field};

crate::sql_functions!(rl_charge, rl_reserve, rl_settle, rl_cancel, rl_extend);

fn rl_charge(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let (id, at) = (arguments::id(args)?, args.nullable(|args| args.time("at"))?);
    if id.is_some() {
        arguments::require_writable("rl_charge with an id")?;
    }
    let event = Event { context, cost, id: id.as_deref(), at: at.map(|at| at.max(0)) };
    let Charged { evaluation, decision, is_repeat } = events::charge(&rule_set, &event)?;
    Ok(report::charged(&evaluation, &decision, id.is_some().then_some(is_repeat)))
}

fn rl_reserve(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let id = arguments::id(args)?;
    let ttl = args.interval("ttl")?.span().map_err(|error| error.within("ttl"))?;
    arguments::require_writable("rl_reserve")?;
    let estimate = Estimate { context, cost, id: id.as_deref(), ttl };
    reserving::reserve(&rule_set, &estimate, report::reserved).map(Output::from)
}

fn rl_settle(args: &mut Args<'_>) -> Result<Output> {
    let token = args.text("reservation")?;
    let (context, cost) = (arguments::context(args)?, args.nullable(arguments::cost)?);
    arguments::require_writable("rl_settle")?;
    let settlement = settlement::close(&token, |reservation| {
        let members = context.members().collect::<Vec<_>>();
        let names: Vec<&str> = members.iter().map(|(name, _)| name.as_ref()).collect();
        reservation.check_arguments(&names, cost)?;
        let reserved = JsonbBuf::parse(&reservation.context).map_err(Error::invalid)?;
        reservation.price(&reserved.get().merge(context).get(), cost).map(Some)
    });
    settlement.map(output)
}

fn rl_cancel(args: &mut Args<'_>) -> Result<Output> {
    let token = args.text("reservation")?;
    arguments::require_writable("rl_cancel")?;
    settlement::close(&token, |_| Ok(None)).map(output)
}

fn rl_extend(args: &mut Args<'_>) -> Result<Output> {
    let token = args.text("reservation")?;
    let ttl = args.interval("ttl")?.span().map_err(|error| error.within("ttl"))?;
    arguments::require_writable("rl_extend")?;
    settlement::extend(&token, ttl).map(Output::Bool)
}

fn output(Settlement { status, rules }: Settlement) -> Output {
    let each = |encoder: Encoder<'_>| {
        encoder.array(rules.len(), |element, index| {
            let SettledRule { name, key, claim, reading } = &rules[index];
            report::encode_rule(element, name, key, claim, reading, None)
        })
    };
    let members = [("rules", Field::Nested(&each)), ("status", Field::Text(Some(status.name())))];
    Output::Jsonb(Encoder::build_result(|encoder| encoder.object(&members)))
}
