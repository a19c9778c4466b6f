//! The HTTP headers for a decision, whether it was just made or comes back as jsonb.

use std::borrow::Cow;

use rate_limit_core::host::{Found, Host};
use rate_limit_core::http::{Allowance, Summary};
use rate_limit_core::rule::{check_count, limits};
use rate_limit_core::time::{Instant, NEVER};
use rate_limit_core::{Amount, Decimal, Decision, Error, ErrorKind, Result};

use crate::engine::{ApplyingRule, Clock, Evaluation};
use crate::pg::function::{Args, Output};
use crate::pg::json_encoder::{Encoded, Encoder, Field};
use crate::pg::{Jsonb, Postgres};

crate::sql_functions!(rl_headers);

pub fn summarize<'a>(evaluation: &Evaluation<'a>, decision: &Decision) -> Summary<'a> {
    let allowance = |rule: &ApplyingRule<'a>| {
        let (claim, reading) = (&rule.claim, &rule.verdict.reading);
        if claim.shadow {
            return None;
        }
        Some(Allowance {
            name: rule.resolved.member.rule.name.as_str().into(),
            limit: claim.policy.limit?,
            remaining: reading.remaining?,
            window: claim.policy.window(),
            reset_at: Some(reading.reset_at).filter(|&at| at < NEVER),
            refill_at: Some(rule.verdict.refill_at).filter(|&at| at < NEVER),
        })
    };
    let retries = !decision.allowed() && decision.available_at < NEVER;
    Summary {
        now: decision.now,
        rules: evaluation.rules.iter().filter_map(allowance).collect(),
        leading: decision.leading(&evaluation.rules).and_then(allowance),
        retry_after: retries.then(|| (decision.available_at - decision.now).into()),
    }
}

/// A decision or one of its rules, as jsonb.
#[derive(Clone, Copy)]
struct Reported<'a>(Jsonb<'a>);

impl Reported<'_> {
    /// Reads a member that may be absent or null. `read` gives `None` for the wrong type.
    fn get<T>(
        self,
        name: &str,
        kind: &str,
        read: impl FnOnce(Found<'_>) -> Option<Result<T>>,
    ) -> Result<Option<T>> {
        let Some(member) = self.0.member(name).filter(|member| !member.is_null()) else {
            return Ok(None);
        };
        let value = match member.found() {
            Found::Unreadable(error) => Err(error),
            found => read(found).unwrap_or_else(|| Err(Error::invalid(format!("must be {kind}")))),
        };
        value.map(Some).map_err(|error| error.within(name))
    }

    fn text<T>(self, name: &str, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        self.get(name, "text", |found| match found {
            Found::Text(text) => Some(read(&text)),
            _ => None,
        })
    }

    /// Numbers past the largest amount come only from spans, and no header can tell them from it.
    fn amount(self, name: &str) -> Result<Option<Amount>> {
        let parse = |text: &str| match text.parse::<Decimal>() {
            Err(error) if error.kind == ErrorKind::PastLimit => Ok(Amount::MAX),
            parsed => parsed.map(Decimal::floor),
        };
        self.get(name, "a number", |found| match found {
            Found::Integer(whole @ 0..) => Some(Ok(Amount::ONE.times(whole).min(Amount::MAX))),
            Found::Integer(negative) => Some(parse(&negative.to_string())),
            Found::Number(text) => Some(parse(&text)),
            _ => None,
        })
    }

    fn instant(self, name: &str) -> Result<Option<Instant>> {
        self.text(name, |text| {
            Ok(Postgres::timestamp(text, true).map_err(Error::invalid)?.clamp(0, NEVER))
        })
    }

    /// `name` is the member that has the rule's name.
    fn allowance(self, name: &str) -> Result<Option<Allowance<'static>>> {
        let (Some(limit), Some(remaining)) = (self.amount("limit")?, self.amount("remaining")?)
        else {
            return Ok(None);
        };
        // A rule has both times, and its headers need only the first. Parsing one is slow.
        let refill_at = self.instant("refill_at")?;
        let reset_at = if refill_at.is_none() { self.instant("reset_at")? } else { None };
        let name = self.text(name, |name| limits::check_name(name).map(|()| name.to_owned()))?;
        Ok(Some(Allowance {
            name: name.map_or("default".into(), Cow::Owned),
            limit,
            remaining,
            window: self.amount("window")?.map(|window| window.0),
            reset_at,
            refill_at: refill_at.or(reset_at),
        }))
    }

    fn rules(self) -> Result<Vec<Allowance<'static>>> {
        let Some(rules) = self.0.member("rules") else { return Ok(Vec::new()) };
        let malformed = || Error::invalid("rules: must be an array of objects");
        check_count(rules.array_length().ok_or_else(malformed)?)?;
        let mut allowances = Vec::new();
        for rule in rules.elements() {
            if !rule.is_object() {
                return Err(malformed());
            }
            if rule.member("mode").is_none_or(Jsonb::is_null) {
                allowances.extend(Self(rule).allowance("name")?);
            }
        }
        Ok(allowances)
    }

    fn summarize(self) -> Result<Summary<'static>> {
        let Some(Found::Bool(allowed)) = self.0.member("allowed").map(Jsonb::found) else {
            return Err(Error::invalid("must be a JSON object with \"allowed\" true or false"));
        };
        let wait = self.amount("retry_after")?.map(|wait| wait.0);
        let available_at = self.instant("available_at")?;
        let now = match (available_at, wait) {
            (Some(available_at), Some(wait)) => {
                available_at - wait.min(available_at.into()) as Instant
            }
            _ => Clock::current()?.now(),
        };
        let mut leading = self.allowance("failed_rule")?;
        // The DETAIL of a denial has no `rules`, and so no better time than that of the retry.
        if !allowed && let Some(leading) = &mut leading {
            leading.refill_at = available_at.or(leading.refill_at);
        }
        let retry_after = if allowed { None } else { wait };
        Ok(Summary { now, rules: self.rules()?, leading, retry_after })
    }
}

fn rl_headers(args: &mut Args<'_>) -> Result<Output> {
    let summary = Reported(args.jsonb("decision")?).summarize();
    let summary = summary.map_err(|error| error.within("decision"))?;
    Ok(Output::Jsonb(Encoder::build_result(|encoder| encode(encoder, &summary))))
}

pub fn encode(encoder: Encoder<'_>, summary: &Summary<'_>) -> Encoded {
    let headers = summary.headers();
    let members = headers.iter().map(|(name, value)| (*name, Field::Text(Some(value))));
    encoder.object(&members.collect::<Vec<_>>())
}
