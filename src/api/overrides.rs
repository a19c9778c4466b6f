//! Overrides, exemptions, bans and pauses, which need a grant with `manage`.

use rate_limit_core::host::Context;
use rate_limit_core::names::choose;
use rate_limit_core::overrides::{Effect, Match, MatchValue, Override, Overrides};
use rate_limit_core::rule::{limits, read_limit};
use rate_limit_core::time::NEVER;
use rate_limit_core::{Amount, Error, Result};
use serde_json::{Value as Json, json};

use super::arguments::{self, require_writable};
use super::json::{number, time};
use crate::catalog::overrides::OverrideFinder;
use crate::catalog::overrides::edit::{self, Choice, Draft};
use crate::catalog::{Right, require_observer};
use crate::engine::{Clock, Limiter, LimiterRef};
use crate::pg::function::{Args, Output};
use crate::pg::{Jsonb, JsonbBuf, Value, acl};

crate::sql_functions!(
    rl_override,
    rl_exempt,
    rl_ban,
    rl_lift,
    rl_lift_one,
    rl_pause,
    rl_resume,
    rl_overrides
);

/// Takes `rule_set text`, and keeps its names from changing until the transaction ends.
fn rule_set_to_edit(args: &mut Args<'_>, function: &str) -> Result<LimiterRef> {
    let name = arguments::rule_set(args, Right::Manage)?.name.clone();
    require_writable(function)?;
    edit::hold_names(&name);
    Limiter::get(&name, acl::current_user(), Right::Manage)
}

/// Whom an override is for.
struct Subject {
    rule_set: LimiterRef,
    matches: Match,
}

/// Takes `rule_set text, match jsonb`.
fn subject(args: &mut Args<'_>, function: &str) -> Result<Subject> {
    let rule_set = rule_set_to_edit(args, function)?;
    let matches = read_match(args.jsonb("match")?).map_err(|error| error.within("match"))?;
    Ok(Subject { rule_set, matches })
}

fn read_match(document: Jsonb<'_>) -> Result<Match> {
    let document = document.to_value()?;
    limits::check_match(&document)?;
    let matches = Match::parse(&document)?;
    matches.value()?;
    Ok(matches)
}

fn optional_text(args: &mut Args<'_>, name: &str) -> Result<Option<String>> {
    args.nullable(|args| args.text(name).map(String::from))
}

/// Takes `until timestamptz, note text`.
fn save(
    args: &mut Args<'_>,
    Subject { rule_set, matches }: Subject,
    effect: Effect,
    rule: Option<&str>,
) -> Result<Output> {
    let until = args.nullable(|args| args.time("until"))?.map_or(NEVER, |until| until.min(NEVER));
    if until <= Clock::current()?.now() {
        return Err(Error::invalid("until: has already passed, so the override would never apply"));
    }
    let note = optional_text(args, "note")?;
    rule_set.save_override(&matches, &Draft { rule, effect, until, note: note.as_deref() })?;
    Ok(Output::Void)
}

fn rl_override(args: &mut Args<'_>) -> Result<Output> {
    let subject = subject(args, "rl_override")?;
    let mut amount = |name| {
        args.nullable(|args| read_limit(args.numeric(name)?).map_err(|error| error.within(name)))
    };
    let effect = match (amount("factor")?, amount("to_limit")?) {
        (Some(factor), None) => Effect::Factor(factor),
        (None, Some(limit)) => Effect::ToLimit(limit),
        _ => return Err(Error::invalid("give exactly one of factor and to_limit")),
    };
    let rule = optional_text(args, "rule")?;
    save(args, subject, effect, rule.as_deref())
}

fn rl_exempt(args: &mut Args<'_>) -> Result<Output> {
    let (subject, rule) = (subject(args, "rl_exempt")?, optional_text(args, "rule")?);
    save(args, subject, Effect::Exempt, rule.as_deref())
}

fn rl_ban(args: &mut Args<'_>) -> Result<Output> {
    let subject = subject(args, "rl_ban")?;
    save(args, subject, Effect::Ban, None)
}

fn rl_lift(args: &mut Args<'_>) -> Result<Output> {
    let Subject { rule_set, matches } = subject(args, "rl_lift")?;
    let rule = optional_text(args, "rule")?;
    Ok(Output::Int8(rule_set.lift(&matches, Choice { kind: None, rule: rule.as_deref() })? as i64))
}

fn rl_lift_one(args: &mut Args<'_>) -> Result<Output> {
    let Subject { rule_set, matches } = subject(args, "rl_lift_one")?;
    let kinds = ["ban", "exempt", "scale"].map(|kind| (kind, kind));
    let kind = Some(choose("kind", &args.text("kind")?, &kinds)?);
    let rule = optional_text(args, "rule")?;
    Ok(Output::Bool(rule_set.lift(&matches, Choice { kind, rule: rule.as_deref() })? > 0))
}

fn rl_pause(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = rule_set_to_edit(args, "rl_pause")?;
    let duration = args.interval("duration")?.span().map_err(|error| error.within("duration"))?;
    rule_set.pause(optional_text(args, "rule")?.as_deref(), Clock::current()?.now() + duration)?;
    Ok(Output::Void)
}

fn rl_resume(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = rule_set_to_edit(args, "rl_resume")?;
    Ok(Output::Int8(rule_set.resume(optional_text(args, "rule")?.as_deref())? as i64))
}

/// For observers, who may read the whole table.
fn rl_overrides(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let (rule_set, context) = (Limiter::find(&args.text("rule_set")?)?, arguments::context(args)?);
    let Overrides(mut all) = rule_set.finder.find(&context, Clock::current()?.now())?;
    // A search can come upon a range twice.
    all.sort_by(|a, b| a.id.cmp(&b.id));
    all.dedup_by(|a, b| a.id == b.id);
    let mut rows = args.rows();
    for found in &all {
        // A pause has no match, and neither has a row that has just gone.
        let (Some(matches), note) = OverrideFinder::match_and_note(found)? else { continue };
        let is_exact = match MatchValue::of(Context::member(&context, &found.scope.path.0)) {
            Some(MatchValue::Network(network)) => network.prefix == found.prefix,
            _ => true,
        };
        let (factor, to_limit) = factor_and_limit(found.effect);
        rows.push(&[
            Value::Text(&found.scope.rule_set),
            Value::Text(found.effect.kind()),
            Value::Jsonb(matches.get()),
            Value::maybe(found.rule.as_deref(), Value::Text),
            Value::maybe(factor, Value::Numeric),
            Value::maybe(to_limit, Value::Numeric),
            Value::maybe((found.until < NEVER).then_some(found.until), Value::Time),
            Value::maybe(note.as_deref(), Value::Text),
            Value::Bool(is_exact),
        ]);
    }
    Ok(Output::Void)
}

fn factor_and_limit(effect: Effect) -> (Option<Amount>, Option<Amount>) {
    match effect {
        Effect::Factor(factor) => (Some(factor), None),
        Effect::ToLimit(limit) => (None, Some(limit)),
        _ => (None, None),
    }
}

/// An override as reports show it, with the columns of its row.
pub fn to_json(found: &Override) -> Result<Json> {
    let (matches, note) = OverrideFinder::match_and_note(found)?;
    // A grant on a set shows what its included sets do to a call, but not their managers' remarks.
    let may_read_note = !found.scope.is_included
        || require_observer().is_ok()
        || Limiter::get(&found.scope.rule_set, acl::current_user(), Right::Use).is_ok();
    let (factor, to_limit) = factor_and_limit(found.effect);
    Ok(json!({
        "kind": found.effect.kind(),
        "rule_set": found.scope.rule_set,
        "rule": found.rule,
        "match": matches.map(|matches| matches.get().to_value()).transpose()?,
        "factor": number(factor),
        "to_limit": number(to_limit),
        "until": time(found.until),
        "note": if may_read_note { note } else { None },
    }))
}

pub fn describe(found: &Override) -> Result<JsonbBuf> {
    JsonbBuf::from_value(&to_json(found)?)
}
