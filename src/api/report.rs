//! A decision as jsonb, and as an error.

use rate_limit_core::counter::Reading;
use rate_limit_core::time::NEVER;
use rate_limit_core::{Amount, Applying, Claim, Decision, ErrorKind, Reason, Result, Verdict};

use crate::engine::Evaluation;
use crate::pg::JsonbBuf;
use crate::pg::function::Output;
use crate::pg::json_encoder::Field::{self, Absent, Bool, Nested, Number, Text, Time};
use crate::pg::json_encoder::{Encoded, Encoder};

/// A number of microseconds is that many millionths of a second.
pub fn seconds(micros: impl Into<i128>) -> Amount {
    Amount(micros.into())
}

/// The members that only some decisions have.
#[derive(Clone, Copy)]
pub struct Extras<'a> {
    pub rules: bool,
    pub headers: Field<'a>,
    pub reservation: Option<&'a str>,
    pub repeat: Option<bool>,
}

impl Extras<'_> {
    pub const NONE: Self = Self { rules: false, headers: Absent, reservation: None, repeat: None };
}

pub fn encode(
    encoder: Encoder<'_>,
    evaluation: &Evaluation<'_>,
    decision: &Decision,
    extras: Extras<'_>,
) -> Encoded {
    let leading = decision.leading(&evaluation.rules);
    let reading = leading.map(|rule| &rule.verdict.reading);
    let failed = decision.failed.map(|failed| &evaluation.rules[failed]);
    let reason = decision.reason(&evaluation.rules);
    let wait =
        (decision.available_at < NEVER).then(|| seconds(decision.available_at - decision.now));
    let rules = |encoder: Encoder<'_>| {
        encoder.array(evaluation.rules.len(), |element, index| {
            let Applying { resolved, claim, verdict, .. } = &evaluation.rules[index];
            let name = &resolved.member.rule.name;
            encode_rule(element, name, &resolved.key, claim, &verdict.reading, Some(verdict))
        })
    };
    encoder.object(&[
        ("allowed", Bool(decision.allowed())),
        ("failed_rule", Text(failed.map(|rule| rule.resolved.member.rule.name.as_str()))),
        ("reason", Text(reason.map(Reason::name))),
        ("limit", Number(leading.and_then(|rule| rule.claim.policy.limit))),
        ("remaining", Number(reading.and_then(|reading| reading.remaining))),
        ("reset_at", Time(reading.map(|reading| reading.reset_at))),
        ("available_at", Time(Some(decision.available_at))),
        ("retry_after", Number(wait)),
        ("rules", if extras.rules { Nested(&rules) } else { Absent }),
        ("headers", extras.headers),
        ("reservation", extras.reservation.map_or(Absent, |token| Text(Some(token)))),
        ("repeat", extras.repeat.map_or(Absent, Bool)),
    ])
}

/// An element of `rules`. In a settlement it has no verdict.
pub fn encode_rule(
    encoder: Encoder<'_>,
    name: &str,
    key: &str,
    claim: &Claim,
    reading: &Reading,
    verdict: Option<&Verdict>,
) -> Encoded {
    encoder.object(&[
        ("name", Text(Some(name))),
        ("key", Text(Some(key))),
        ("mode", if claim.shadow { Text(Some("shadow")) } else { Absent }),
        ("allowed", verdict.map_or(Absent, |verdict| Bool(verdict.reason.is_none()))),
        ("cost", Number(Some(claim.cost))),
        ("limit", Number(claim.policy.limit)),
        ("window", Number(claim.policy.window().map(seconds))),
        ("used", Number(Some(reading.used))),
        ("remaining", Number(reading.remaining)),
        ("refill_at", verdict.map_or(Absent, |verdict| Time(Some(verdict.refill_at)))),
        ("reset_at", Time(Some(reading.reset_at))),
        ("available_at", verdict.map_or(Absent, |verdict| Time(Some(verdict.available_at)))),
    ])
}

pub fn decision(evaluation: &Evaluation<'_>, decision: &Decision) -> Result<Output> {
    let extras = Extras { rules: true, ..Extras::NONE };
    Ok(Output::Jsonb(Encoder::build_result(|to| encode(to, evaluation, decision, extras))))
}

/// The decision of `rl_charge`. It says whether it is a repeat if the call has an id.
pub fn charged(evaluation: &Evaluation<'_>, decision: &Decision, repeat: Option<bool>) -> Output {
    let extras = Extras { rules: true, repeat, ..Extras::NONE };
    Output::Jsonb(Encoder::build_result(|to| encode(to, evaluation, decision, extras)))
}

/// The decision of `rl_reserve`, which may be stored with its reservation.
pub fn reserved(
    evaluation: &Evaluation<'_>,
    decision: &Decision,
    reservation: Option<&str>,
) -> JsonbBuf {
    let extras = Extras { rules: true, reservation, ..Extras::NONE };
    Encoder::build(|encoder| encode(encoder, evaluation, decision, extras))
}

/// The decision in JSON without `rules`, whose keys are not for whoever is denied to see.
pub fn summary(evaluation: &Evaluation<'_>, decision: &Decision) -> String {
    Encoder::build(|encoder| encode(encoder, evaluation, decision, Extras::NONE)).get().to_text()
}

pub const DENIED: &str = "rate limit exceeded";

pub fn enforce(evaluation: &Evaluation<'_>, decision: &Decision) -> Result<()> {
    if decision.allowed() {
        return Ok(());
    }
    Err(ErrorKind::Denied.error(DENIED).detail(summary(evaluation, decision)))
}
