//! Reserving on an estimate.

use std::iter;

use rate_limit_core::counter::Reserving;
use rate_limit_core::member_path::MemberPath;
use rate_limit_core::reads::Reads;
use rate_limit_core::reservation::{Charge, Reservation, Token};
use rate_limit_core::time::Span;
use rate_limit_core::{
    Act, Amount, Applying, Call, Decision, Error, Filters, Id, Result, encoding,
};
use serde_json::Value as Json;

use crate::engine::clock::Clock;
use crate::engine::deciding::evaluation::Evaluation;
use crate::engine::limiter::Limiter;
use crate::engine::member::ApplyingRule;
use crate::engine::subscriber;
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
    let secrets = hashed_paths(limiter);
    let mut reservation = draft(limiter, &evaluation, estimate, &secrets)?;
    let resolved = evaluation.rules.iter().map(|rule| &rule.resolved);
    let keys: Vec<_> = resolved.map(|rule| (&rule.member.identity.rule, &rule.key)).collect();
    let id = match estimate.id {
        Some(id) => Id::of(&encoding::encode(&(limiter.identity.set(), keys, id), Vec::new())),
        None => Id(session::random()),
    };
    let clock = Clock::current()?;
    let schema = Schema::current()?;
    reservations::with(&schema, id, |earlier, slot| {
        if let Some(earlier) = &earlier
            && earlier.reservation.holds_id(clock.now())
        {
            let answer = earlier.reservation.answer_for(&reservation)?;
            return JsonbBuf::parse(answer).map_err(Error::invalid);
        }
        for rule in &evaluation.rules {
            subscriber::check_estimate(&schema, rule)?;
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
        for rule in evaluation.rules.iter().filter(|rule| rule.takes_charge()) {
            let cost = rule.resolved.member.rule.cost.as_ref();
            let pricing = cost.map(|cost| cost.without(&secrets, &estimate.context).to_string());
            note_charge(&mut reservation, rule, pricing);
        }
        // Whoever has the earlier token can still settle an overrun.
        if let Some(earlier) = earlier.filter(|row| !row.reservation.closed) {
            let token = Token { id, secret: earlier.reservation.secret };
            slot.put_other(token.id_once_replaced(), &earlier);
        }
        slot.put(&ReservationRow::new(limiter.identity.set(), reservation));
        Ok(answer)
    })
}

/// Has a reservation remember what a rule has been charged. See [`Charge::pricing`].
pub(super) fn note_charge(
    reservation: &mut Reservation,
    rule: &ApplyingRule<'_>,
    pricing: Option<String>,
) {
    let late = rule.account.late.as_ref().map(|late| late.period);
    let period = late.or(rule.account.periods.as_ref().map(|periods| periods.current));
    let mut charge = charge(rule, pricing);
    if let Some(late) = late {
        (charge.policy.period, charge.until) = (Some((late.start, late.end)), late.end);
    }
    reservation.charges.push(charge);
    reservation.receipts.push(rule.verdict.receipt);
    reservation.kept_until.push(period.map(|period| period.kept_until));
    reservation.bookings.push(rule.account.booking.as_deref().copied());
}

/// What a cost reads although a key hashes it, so that it must be stored nowhere.
fn hashed_paths(limiter: &Limiter) -> Vec<&MemberPath> {
    let rules = || limiter.members.iter().map(|member| &member.rule);
    let costs: Vec<_> = rules().filter_map(|rule| rule.cost.as_ref()).collect();
    let mut paths = Vec::new();
    for rule in rules() {
        let hashed = rule.key_paths().filter(|path| Filters::on(iter::once(rule), path).hash);
        paths.extend(hashed.filter(|path| costs.iter().any(|cost| cost.reads.touches_path(path))));
    }
    paths
}

/// All of a reservation that can be known, or can fail, before anything is charged.
fn draft(
    limiter: &Limiter,
    evaluation: &Evaluation<'_>,
    estimate: &Estimate<'_>,
    secrets: &[&MemberPath],
) -> Result<Reservation> {
    let own_costs = || limiter.members.iter().map(|member| member.rule.cost.as_ref());
    let mut reads = Reads::default();
    own_costs().flatten().for_each(|cost| reads.extend(&cost.reads));
    let read = estimate.context.filter(|name| reads.touches(&[name])).get().to_value()?;
    let mut context = Json::from(read.as_object().map(|read| reads.select(read)));
    for secret in secrets {
        secret.remove_from(&mut context);
    }
    let costs: Vec<_> = evaluation.rules.iter().map(|rule| rule.claim.cost).collect();
    Ok(Reservation {
        closed: false,
        request: Id::of(&encoding::encode(&(estimate.cost, costs), Vec::new())).0,
        reads_cost: own_costs().any(|cost| cost.is_none()),
        context: context.to_string(),
        reads,
        subscriber: subscriber::current(&Schema::current()?),
        ..Reservation::closed(session::random(), 0)
    })
}

fn charge(rule: &ApplyingRule<'_>, pricing: Option<String>) -> Charge {
    let Applying { resolved, claim, verdict, .. } = rule;
    let identity = &resolved.member.identity;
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
        pricing,
    }
}
