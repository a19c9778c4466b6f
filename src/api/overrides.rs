//! Overrides, exemptions, bans and pauses, which need a grant with `manage`.

use rate_limit_core::overrides::{Effect, Match, Override};
use rate_limit_core::rule::read_limit;
use rate_limit_core::time::NEVER;
use rate_limit_core::{Error, Result};
use serde_json::{Value as Json, json};

use super::arguments::{self, require_writable};
use super::json::{number, time};
use crate::catalog::Right;
use crate::catalog::overrides::OverrideFinder;
use crate::catalog::overrides::edit::{self, Draft};
use crate::engine::{Clock, Limiter, LimiterRef};
use crate::pg::function::{Args, Output};
use crate::pg::{JsonbBuf, acl};

crate::sql_functions!(rl_override, rl_exempt, rl_ban, rl_lift, rl_pause, rl_resume);

/// Takes `rule_set text, match jsonb`.
fn subject(args: &mut Args<'_>, function: &str) -> Result<(LimiterRef, Match)> {
    let name = arguments::rule_set(args, Right::Manage)?.name.clone();
    require_writable(function)?;
    let matches = Match::parse(&args.jsonb("match")?.to_value()?);
    let matches = matches.and_then(|matches| matches.value().map(drop).map(|()| matches));
    let matches = matches.map_err(|error| error.within("match"))?;
    edit::hold_names(&name);
    Ok((Limiter::get(&name, acl::current_user(), Right::Manage)?, matches))
}

fn optional_text(args: &mut Args<'_>, name: &str) -> Result<Option<String>> {
    args.nullable(|args| args.text(name).map(String::from))
}

/// Takes `until timestamptz, note text`.
fn save(
    args: &mut Args<'_>,
    (rule_set, matches): (LimiterRef, Match),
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
    let ((rule_set, matches), rule) = (subject(args, "rl_lift")?, optional_text(args, "rule")?);
    Ok(Output::Int8(rule_set.lift(&matches, rule.as_deref())? as i64))
}

fn rl_pause(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    require_writable("rl_pause")?;
    let duration = args.interval("duration")?.span().map_err(|error| error.within("duration"))?;
    rule_set.pause(optional_text(args, "rule")?.as_deref(), Clock::current()?.now() + duration)?;
    Ok(Output::Void)
}

fn rl_resume(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Manage)?;
    require_writable("rl_resume")?;
    Ok(Output::Int8(rule_set.resume(optional_text(args, "rule")?.as_deref())? as i64))
}

/// An override as reports show it, with the columns of its row.
pub fn to_json(found: &Override) -> Result<Json> {
    let (matches, note) = OverrideFinder::match_and_note(found)?;
    let (factor, to_limit) = match found.effect {
        Effect::Factor(factor) => (Some(factor), None),
        Effect::ToLimit(limit) => (None, Some(limit)),
        _ => (None, None),
    };
    Ok(json!({
        "kind": found.effect.kind(),
        "rule_set": found.scope.rule_set,
        "rule": found.rule,
        "match": matches.map(|matches| matches.get().to_value()).transpose()?,
        "factor": number(factor),
        "to_limit": number(to_limit),
        "until": time(found.until),
        "note": note,
    }))
}

pub fn describe(found: &Override) -> Result<JsonbBuf> {
    JsonbBuf::from_value(&to_json(found)?)
}
