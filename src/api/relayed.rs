//! Allocations that follow the tables of a hosted database. hosted/limiter.sql calls these.
//!
//! Whoever calls them can give back rows that took nothing, which is a refund. So they need
//! `manage`, as the owner of a tracked table does.

use rate_limit_core::host::Found;
use rate_limit_core::{Amount, Error, Id, Result};
use serde_json::{Value as Json, json};

use super::{arguments, report};
use crate::catalog::Right;
use crate::engine::allocations::changes::{Changes, Demand, Write};
use crate::engine::allocations::counting::{self, Occasion};
use crate::engine::allocations::holding::Holding;
use crate::engine::allocations::tracking;
use crate::engine::allocations::unconfirmed::{Outcome, Outcomes, Owed, Unconfirmed};
use crate::engine::{Evaluation, Limiter};
use crate::pg::function::{Args, Output};
use crate::pg::{Jsonb, JsonbBuf};

crate::sql_functions!(rl_relayed_digest, rl_relayed_write, rl_relayed_resolve, rl_relayed_count);

/// The hosted database keeps this in its triggers. If what goes into it ever changes, users must
/// repeat `rl_track`.
fn rl_relayed_digest(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    let mut definitions = Vec::new();
    for member in rule_set.allocations() {
        // Rules that are stored under another name have other counters, which nothing has counted.
        let stored_as = (member.identity.set(), rule_set.identity.series(&member.rule.name).rule);
        definitions.push(json!([stored_as, member.rule.holding_definition()]).to_string());
    }
    if definitions.is_empty() {
        return Ok(Output::Int8(0));
    }
    definitions.sort();
    let Id(digest) = Id::of(definitions.concat().as_bytes());
    Ok(Output::Int8(i128::from_le_bytes(digest) as i64))
}

/// If the answer `needs` something, nothing has been done, and the call is to be repeated with that.
fn rl_relayed_write(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    arguments::require_writable("relayed_write")?;
    let write = Write {
        old: optional_object(args, "old_row")?,
        new: optional_object(args, "new_row")?,
        is_old_own: args.bool("is_old_own")?,
        move_depth: args.nullable(|it| it.int("move_depth"))?,
    };
    let context = optional_object(args, "context")?;
    let (receipt, outcomes) = (args.nullable(|it| it.text("receipt"))?, args.nullable(outcomes)?);
    if context.is_none() && write.may_demand(&rule_set) {
        return answer(Some("context"), &[]);
    }

    let Changes { returned, wanted, .. } = write.changes(&rule_set);
    let changed = Vec::from_iter(returned.iter().chain(&wanted));
    let mut before = Unconfirmed::read(&rule_set)?;
    if let Some(receipt) = receipt {
        before.add_receipt(&receipt)?;
    }
    if !returned.is_empty() && !before.has_receipt() {
        return answer(Some("receipt"), &before.others);
    }
    if outcomes.is_none() && before.concerns(&changed)? {
        return answer(Some("outcomes"), &before.others);
    }
    let outcomes = outcomes.unwrap_or_default();
    let forgotten = before.resolve(&outcomes, &changed)?;
    let owed: Vec<Owed> =
        wanted.iter().map(|holding| before.owed(holding, &outcomes)).collect::<Result<_>>()?;
    before.borrow(&returned, &outcomes)?;
    before.note(&returned, &wanted)?;

    let mut conditions = Vec::new();
    if let Some((demand, context)) = write.follow(&rule_set)?.zip(context.as_ref()) {
        let (admitted, decision) = demand.decide(context)?;
        report::enforce(&admitted, &decision)?;
        for (holding, owed) in wanted.iter().zip(owed) {
            conditions.extend(condition(&rule_set, &admitted, holding, owed, &outcomes, context)?);
        }
    }
    let answer = json!({"receipts": forgotten, "conditions": conditions});
    JsonbBuf::from_value(&answer).map(Output::from)
}

/// For a row that has been admitted, if its key has no room for what is owed as well. Some of those
/// transactions may have committed since `outcomes`, so the caller looks again, and refuses the row
/// if the rest owe more than there is room for.
///
/// `owed` is from before the decision: since then, it may have been charged again.
fn condition<'a>(
    rule_set: &'a Limiter,
    admitted: &Evaluation<'a>,
    holding: &Holding<'a>,
    mut owed: Owed,
    outcomes: &Outcomes,
    context: &'a Jsonb<'_>,
) -> Result<Option<Json>> {
    // The room counts only with all who had given back by the time it was read.
    let denial = loop {
        let amount = Amount(owed.values().map(|amount| amount.0).sum());
        let all = Holding { member: holding.member, key: holding.key.clone(), amount };
        let (denial, known) = (Demand::check_room(rule_set, admitted, all, context)?, owed.len());
        owed.extend(Unconfirmed::read(rule_set)?.owed(holding, outcomes)?);
        if owed.len() == known {
            break denial;
        }
    };
    let Some((evaluation, decision)) = denial else { return Ok(None) };
    let room = decision.leading(&evaluation.rules).and_then(|rule| rule.verdict.reading.remaining);
    let millionths = |amount: Amount| Json::from(amount.0.to_string());
    Ok(Some(json!({
        "room": millionths(room.unwrap_or(Amount::ZERO)),
        "owed": Json::from_iter(owed.into_iter().map(|(receipt, it)| (receipt, millionths(it)))),
        "denial": report::summary(&evaluation, &decision),
    })))
}

/// Answers with the receipts that were unconfirmed before the call.
fn rl_relayed_resolve(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    arguments::require_writable("relayed_resolve")?;
    let unconfirmed = Unconfirmed::read(&rule_set)?;
    unconfirmed.resolve(&outcomes(args)?, &[])?;
    answer(None, &unconfirmed.others)
}

fn answer(needs: Option<&str>, receipts: &[String]) -> Result<Output> {
    JsonbBuf::from_value(&json!({"needs": needs, "receipts": receipts})).map(Output::from)
}

/// An object with a member for each receipt.
fn outcomes(args: &mut Args<'_>) -> Result<Outcomes> {
    let outcomes = args.jsonb("outcomes")?;
    let invalid = || Error::invalid("outcomes: must have an outcome for each receipt");
    if !outcomes.is_object() {
        return Err(invalid());
    }
    let mut ended = Outcomes::new();
    for (receipt, outcome) in outcomes.members() {
        let Found::Text(outcome) = outcome.found() else { return Err(invalid()) };
        let outcome = match &*outcome {
            "in progress" => continue,
            "aborted" => Outcome::Aborted,
            "committed" => Outcome::Committed,
            "visible" => Outcome::Visible,
            _ => return Err(invalid()),
        };
        ended.insert(receipt.into_owned(), outcome);
    }
    Ok(ended)
}

fn optional_object<'a>(args: &mut Args<'a>, name: &str) -> Result<Option<Jsonb<'a>>> {
    args.nullable(|args| arguments::object(args.jsonb(name)?))
}

/// `columns` has an object of columns for each table's name.
fn rl_relayed_count(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    arguments::require_writable("rl_track")?;
    let (query, columns) = (args.text("query")?, args.jsonb("columns")?);
    let occasion = if args.bool("is_set_up")? { Occasion::SetUp } else { Occasion::Removal };
    let (receipt, outcomes) = (args.text("receipt")?, outcomes(args)?);
    // A count would drop what the tables of this database hold.
    tracking::refuse_tracked(&rule_set.name)?;
    let count = || counting::count_relayed(&rule_set.name, &query, columns, occasion);
    Unconfirmed::read(&rule_set)?.note_count(&receipt, &outcomes, count).map(|()| Output::Void)
}
