//! Reserving on an estimate.

use rate_limit_core::counter::Reserving;
use rate_limit_core::reads::Reads;
use rate_limit_core::reservation::{Charge, Reservation, Token};
use rate_limit_core::rule::{Counts, Storage};
use rate_limit_core::time::Span;
use rate_limit_core::{
    Act, Amount, Applying, Call, Counters, Decision, Error, Id, Result, encoding,
};
use serde_json::Value as Json;

use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, PinnedCounters};
use crate::engine::deciding::evaluation::Evaluation;
use crate::engine::limiter::Limiter;
use crate::engine::member::ApplyingRule;
use crate::pg::{Jsonb, JsonbBuf, session};
use crate::store::Schema;
use crate::store::reservations::{self, ReservationRow};

/// The arguments of `rl_reserve`.
pub struct Estimate<'a> {
    pub context: Jsonb<'a>,
    pub cost: Amount,
    /// A retry with the same one gets the first answer.
    pub id: Option<&'a str>,
    pub ttl: Span,
}

/// Decides, and stores a reservation if the call is allowed. `report` makes the answer, given the
/// reservation's token.
pub fn reserve(
    limiter: &Limiter,
    estimate: &Estimate<'_>,
    report: impl Fn(&Evaluation<'_>, &Decision, Option<&str>) -> JsonbBuf,
) -> Result<JsonbBuf> {
    let mut evaluation = limiter.resolve(&estimate.context, estimate.cost)?;
    let mut reservation = draft(limiter, &evaluation, estimate)?;
    let resolved = evaluation.rules.iter().map(|rule| &rule.resolved);
    let keys: Vec<_> = resolved.map(|rule| (&rule.member.identity.rule, &rule.key)).collect();
    let id = match estimate.id {
        Some(id) => Id::of(&encoding::encode(&(limiter.identity.set(), keys, id), Vec::new())),
        None => Id(session::random()),
    };
    let clock = Clock::current()?;
    reservations::with(&Schema::current()?, id, |earlier, slot| {
        if let Some(earlier) = earlier.filter(|row| clock.now() < row.reservation.forgotten_at()) {
            let answer = earlier.reservation.answer_for(&reservation)?;
            return JsonbBuf::parse(answer).map_err(Error::invalid);
        }
        let reserving = Some(Reserving { ttl: estimate.ttl, nonce: reservation.nonce() });
        let call = Call { reserving, ..Call::booking(Act::Consume) };
        let decision = evaluation.decide(call, clock)?;
        if !decision.allowed() {
            return Ok(report(&evaluation, &decision, None));
        }
        let token = Token { id, secret: reservation.secret }.to_text();
        let answer = report(&evaluation, &decision, Some(&token));
        reservation.expires_at = decision.now + estimate.ttl;
        reservation.answer = estimate.id.is_some().then(|| answer.get().to_text());
        let charged = evaluation.rules.iter().filter(|rule| rule.verdict.reason.is_none());
        reservation.kept_until = charged.clone().map(|rule| rule.accounts.kept_until).collect();
        (reservation.charges, reservation.receipts) =
            charged.map(|rule| (charge(rule), rule.verdict.receipt)).unzip();
        journal_attempts(&evaluation)?;
        let set = limiter.identity.set();
        slot.put(&ReservationRow {
            rule_set: set.name.to_owned(),
            generation: set.generation,
            reservation,
        });
        Ok(answer)
    })
}

/// A logged counter's attempts are saved a moment later. An estimate has to be saved with its
/// reservation, or a crash in between could leave one to give back what was never counted.
fn journal_attempts(evaluation: &Evaluation<'_>) -> Result<()> {
    for rule @ Applying { resolved, claim, verdict, .. } in &evaluation.rules {
        let target = resolved.member.target(&resolved.key, claim.policy.shape);
        let is_attempt = verdict.receipt.is_some() && evaluation.counts(rule) == Counts::Attempts;
        if is_attempt && target.placement.storage == Storage::Logged {
            let mut pinned = PinnedCounters::new(Intent::Change)?;
            let handle = pinned.add(target, Counts::Commits)?;
            pinned.operate(|locked| {
                locked.with(handle, |counter| counter.vouch_for(verdict.charged_until));
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// All of a reservation that can be known, or can fail, before anything is charged.
fn draft(
    limiter: &Limiter,
    evaluation: &Evaluation<'_>,
    estimate: &Estimate<'_>,
) -> Result<Reservation> {
    let own_costs = || limiter.members.iter().map(|member| member.rule.cost.as_ref());
    let mut reads = Reads::default();
    own_costs().flatten().for_each(|cost| reads.extend(&cost.reads));
    let read = estimate.context.filter(|name| reads.touches(&[name])).get().to_value()?;
    let costs: Vec<_> = evaluation.rules.iter().map(|rule| rule.claim.cost).collect();
    Ok(Reservation {
        secret: session::random(),
        expires_at: 0,
        closed: false,
        request: Id::of(&encoding::encode(&(estimate.cost, costs), Vec::new())).0,
        answer: None,
        reads_cost: own_costs().any(|cost| cost.is_none()),
        context: Json::from(read.as_object().map(|read| reads.select(read))).to_string(),
        reads,
        charges: Vec::new(),
        receipts: Vec::new(),
        kept_until: Vec::new(),
    })
}

fn charge(Applying { resolved, claim, verdict, .. }: &ApplyingRule<'_>) -> Charge {
    let (member, identity) = (resolved.member, &resolved.member.identity);
    let counter = identity.counter(&resolved.key, claim.policy.shape);
    Charge {
        rule_set: counter.rule_set.to_owned(),
        generation: counter.generation,
        rule: counter.rule.to_owned(),
        key: resolved.key.clone(),
        first_storage: identity.storages.first.usage,
        storage: identity.storages.current.usage,
        policy: claim.policy,
        shadow: claim.shadow,
        cost: claim.cost,
        until: verdict.charged_until,
        pricing: member.rule.cost.as_ref().map(|cost| cost.source.to_string()),
    }
}
