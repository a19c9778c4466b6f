//! A decision as jsonb, and as an error.

use rate_limit_core::counter::Reading;
use rate_limit_core::time::NEVER;
use rate_limit_core::{Amount, Claim, Decision, ErrorKind, Reason, Result};

use crate::ledger::Batch;
use crate::pg::{JsonbBuf, Writer};

/// A number of microseconds is that many millionths of a second.
pub fn seconds(micros: impl Into<i128>) -> Amount {
    Amount(micros.into())
}

fn write_summary(object: &mut Writer, batch: &Batch<'_>, decision: &Decision) {
    let leading = decision.leading(&batch.claims);
    let reading = leading.map(|claim| decision.verdicts[claim].reading);
    let reason = decision.failed.and_then(|claim| decision.verdicts[claim].reason);
    let wait =
        (decision.available_at < NEVER).then(|| seconds(decision.available_at - decision.now));
    object.key("limit").number(leading.and_then(|claim| batch.claims[claim].policy.limit));
    object.key("reason").text(reason.map(Reason::name));
    object.key("allowed").bool(decision.allowed());
    object.key("reset_at").time(reading.map(|reading| reading.reset_at));
    object.key("remaining").number(reading.and_then(|reading| reading.remaining));
    object
        .key("failed_rule")
        .text(decision.failed.map(|claim| batch.requests[claim].source.rule.as_str()));
    object.key("retry_after").number(wait);
    object.key("available_at").time(decision.available_at);
}

/// What an element of `rules` has, in a decision and in a settlement alike.
pub fn write_rule(
    object: &mut Writer,
    (name, key): (&str, &str),
    claim: &Claim,
    reading: &Reading,
) {
    object.key("key").text(key);
    object.key("cost").number(claim.cost);
    if claim.shadow {
        object.key("mode").text("shadow");
    }
    object.key("name").text(name);
    object.key("limit").number(claim.policy.limit);
    object.key("window").number(claim.policy.window().map(seconds));
    object.key("reset_at").time(reading.reset_at);
    object.key("remaining").number(reading.remaining);
}

pub fn decision(batch: &Batch<'_>, decision: &Decision, reservation: Option<&str>) -> JsonbBuf {
    Writer::object(|object| {
        write_summary(object, batch, decision);
        let rules = batch.requests.iter().zip(&batch.claims).zip(&decision.verdicts);
        object.key("rules").array(rules, |rule, ((request, claim), verdict)| {
            write_rule(rule, (&request.source.rule, &request.key), claim, &verdict.reading);
            rule.key("allowed").bool(verdict.reason.is_none());
            rule.key("available_at").time(verdict.available_at);
        });
        if reservation.is_some() {
            object.key("reservation").text(reservation);
        }
    })
}

/// The decision in JSON without `rules`, whose keys are not for whoever is denied to see.
pub fn summary(batch: &Batch<'_>, decision: &Decision) -> String {
    Writer::object(|object| write_summary(object, batch, decision)).get().to_text()
}

pub const DENIED: &str = "rate limit exceeded";

pub fn enforce(batch: &Batch<'_>, decision: &Decision) -> Result<()> {
    match decision.allowed() {
        true => Ok(()),
        false => Err(ErrorKind::Denied.error(DENIED).detail(summary(batch, decision))),
    }
}
