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
use crate::engine::allocations::unconfirmed::{Outcome, Outcomes, Unconfirmed};
use crate::pg::function::{Args, Output};
use crate::pg::json_encoder::{Encoder, Field};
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
        is_move: false,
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
    let owed: Vec<Amount> =
        wanted.iter().map(|holding| before.owed(holding, &outcomes)).collect::<Result<_>>()?;
    before.note(&returned, &wanted)?;

    if let Some((demand, context)) = write.follow(&rule_set)?.zip(context.as_ref()) {
        let (admitted, decision) = demand.decide(context)?;
        report::enforce(&admitted, &decision)?;
        // Around the decision, one transaction may have given back, and another have charged again.
        let after = Unconfirmed::read(&rule_set)?;
        for (holding, owed) in wanted.into_iter().zip(owed) {
            let owed = Holding { amount: owed.max(after.owed(&holding, &outcomes)?), ..holding };
            let checked = Demand::check_room(&rule_set, &admitted, owed, context)?;
            if let Some((evaluation, decision)) = checked {
                report::enforce(&evaluation, &decision)?;
            }
        }
    }
    answer(None, &forgotten)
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
    let receipts = JsonbBuf::from_value(&Json::from(receipts))?;
    let members = [("needs", Field::Text(needs)), ("receipts", Field::Jsonb(receipts.get()))];
    Ok(Output::Jsonb(Encoder::build_result(|encoder| encoder.object(&members))))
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
