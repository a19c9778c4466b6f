//! Charging for what has already happened, once for each id, and refunding by that id.
//!
//! An id is kept as a closed reservation. So a second delivery waits for the first, as on any unique
//! key, and goes ahead if that rolls back.

use std::collections::BTreeSet;

use rate_limit_core::counter::Reserving;
use rate_limit_core::reservation::Reservation;
use rate_limit_core::time::{DAY, Instant, SECOND, Span};
use rate_limit_core::{Act, Amount, Call, Decision, Error, ErrorKind, Id, Result, Shape, encoding};

use super::{reserving, settlement};
use crate::engine::clock::Clock;
use crate::engine::deciding::evaluation::Evaluation;
use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::pg::{Jsonb, session};
use crate::store::Schema;
use crate::store::reservations::{self, ReservationRow};

/// For how long an id is remembered.
const ID_LIFETIME: Span = 35 * DAY;
/// How far ahead the clock of whoever reports an event may be.
const MOST_AHEAD: Span = 60 * SECOND;

/// The arguments of `rl_charge`.
pub struct Event<'a> {
    pub context: Jsonb<'a>,
    pub cost: Amount,
    pub id: Option<&'a str>,
    pub at: Option<Instant>,
}

pub struct Charged<'a> {
    pub evaluation: Evaluation<'a>,
    pub decision: Decision,
    /// The id has been charged before, so nothing was now.
    pub is_repeat: bool,
}

pub fn charge<'a>(limiter: &'a Limiter, event: &'a Event<'_>) -> Result<Charged<'a>> {
    let (clock, call) = (Clock::current()?, Call::booking(Act::Charge));
    if event.at.is_some_and(|at| at > clock.now() + MOST_AHEAD) {
        return Err(Error::invalid("at: is more than a minute ahead"));
    }
    let mut evaluation = limiter.resolve_uncounted(&event.context, event.cost, |_, _| ())?;
    evaluation.happened_at = event.at;
    let Some(id) = event.id else {
        let decision = evaluation.decide(call, clock)?;
        return Ok(Charged { evaluation, decision, is_repeat: false });
    };
    // The charge has to go with the row of its id, or a retry after a rollback would count twice.
    evaluation.follows_transaction = true;
    reservations::with(&Schema::current()?, row_id(limiter, &event.context, id), |earlier, slot| {
        let earlier = earlier.map(|row| row.reservation).filter(|it| clock.now() < it.expires_at);
        if let Some(earlier) = &earlier
            && is_repeat(&evaluation, earlier)
        {
            evaluation.happened_at = None;
            evaluation.rules.iter_mut().for_each(|rule| rule.claim.cost = Amount::ZERO);
            let decision = evaluation.decide(call, clock)?;
            return Ok(Charged { evaluation, decision, is_repeat: true });
        }
        let mut reservation = earlier.unwrap_or_else(|| Reservation::closed(session::random(), 0));
        evaluation.rules.retain(|rule| !has_charged(&reservation, rule.resolved.member));
        require_accounts(&mut evaluation, clock)?;
        let reserving = Some(Reserving { ttl: ID_LIFETIME, nonce: 0 });
        let decision = evaluation.decide(Call { reserving, ..call }, clock)?;
        reservation.expires_at = decision.now + ID_LIFETIME;
        reserving::note_charges(&mut reservation, &evaluation, |_| None);
        reserving::journal_attempts(&evaluation)?;
        slot.put(&ReservationRow::new(limiter.identity.set(), reservation));
        Ok(Charged { evaluation, decision, is_repeat: false })
    })
}

/// One job may be reported for several quotas in turn, each with a `when` of its own.
fn is_repeat(evaluation: &Evaluation<'_>, earlier: &Reservation) -> bool {
    let members = evaluation.rules.iter().map(|rule| rule.resolved.member).collect();
    quotas_or_all(members).into_iter().all(|member| has_charged(earlier, member))
}

fn has_charged(reservation: &Reservation, member: &Member) -> bool {
    reservation.charges.iter().any(|charge| member.identity.is_rule_of(&charge.identity()))
}

/// Only an account can tell what a reset or a refund has left of one charge.
fn require_accounts(evaluation: &mut Evaluation<'_>, clock: Clock) -> Result<()> {
    for rule in evaluation.rules.iter_mut().filter(|rule| rule.claim.policy.shape.is_quota()) {
        rule.set_period(|| clock.now());
        rule.account.is_required = true;
        rule.resolved.member.announce_accounts(rule.account.period(&rule.claim.policy), clock)?;
    }
    Ok(())
}

/// Gives back what is left of an event's charge, under one rule or all.
pub fn refund(
    limiter: &Limiter,
    context: Jsonb<'_>,
    id: &str,
    only: Option<&Member>,
) -> Result<()> {
    let clock = Clock::current()?;
    reservations::with(&Schema::current()?, row_id(limiter, &context, id), |row, slot| {
        let Some(mut row) = row.filter(|row| clock.now() < row.reservation.expires_at) else {
            return Err(ErrorKind::NotFound
                .error(format!("id: these keys have not been charged for \"{id}\""))
                .hint("An id is remembered for 35 days, for the keys that rl_charge gave it."));
        };
        let mut changes = Vec::new();
        for charge in &mut row.reservation.charges {
            let is_own = |member: &&Member| member.identity.is_rule_of(&charge.identity());
            let is_meant = match only {
                Some(only) => is_own(&only),
                None => limiter
                    .members
                    .iter()
                    .find(is_own)
                    .is_none_or(|it| meets_conditions(it, &context)),
            };
            let back = if is_meant { std::mem::take(&mut charge.cost) } else { Amount::ZERO };
            changes.push(Amount(-back.0));
        }
        settlement::correct(limiter, &row.reservation, &changes, clock)?;
        slot.put(&row);
        Ok(())
    })
}

/// An id is remembered for the values in the keys, and not for the rules. So it outlasts an edit that
/// adds or removes one, and a refund needs only what the keys and `when` read.
fn row_id(limiter: &Limiter, context: &Jsonb<'_>, id: &str) -> Id {
    let members = limiter.members.iter().filter(|member| meets_conditions(member, context));
    let mut values = BTreeSet::new();
    for Member { rule, .. } in quotas_or_all(members.collect()) {
        for (path, value) in rule.key_paths().zip(rule.key_values(context)) {
            values.extend(value.map(|value| (path.to_string(), value)));
        }
    }
    Id::of(&encoding::encode(&("event", limiter.identity.set(), values, id), Vec::new()))
}

fn meets_conditions(member: &Member, context: &Jsonb<'_>) -> bool {
    matches!(member.rule.unmet_condition(context), Ok(None))
}

/// The rules that say whose an event is. A retry from another address must not be billed again.
fn quotas_or_all(mut members: Vec<&Member>) -> Vec<&Member> {
    let is_quota = |member: &&Member| member.rule.can_have(Shape::Account);
    if members.iter().any(is_quota) {
        members.retain(is_quota);
    }
    members
}
