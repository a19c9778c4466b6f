//! Charging for what has already happened, once for each id, and refunding by that id.

use std::mem::take;
use std::ptr;

use rate_limit_core::counter::Reserving;
use rate_limit_core::reservation::Reservation;
use rate_limit_core::rule::Mode;
use rate_limit_core::time::{DAY, Instant, SECOND, Span};
use rate_limit_core::{
    Act, Amount, Call, Decision, Error, ErrorKind, Id, Identity, Result, Shape, encoding,
};

use super::event_rows::{Found, Place, with_places};
use super::{reserving, settlement};
use crate::engine::account_lookup::require_account;
use crate::engine::clock::Clock;
use crate::engine::deciding::evaluation::Evaluation;
use crate::engine::limiter::Limiter;
use crate::engine::member::{ApplyingRule, Member};
use crate::engine::subscriber;
use crate::pg::{Jsonb, session};
use crate::store::reservations::ReservationRow;
use crate::store::{Schema, SetName};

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
    let places = Place::all(applying(limiter, &event.context), &event.context, id);
    with_places(places, clock, |found| {
        let best = found.iter().map(|it| rank(it.place.member)).max();
        let (known, unknown): (Vec<_>, Vec<_>) = found.into_iter().partition(|it| it.row.is_some());
        let is_new = |member: &Member, key: &str| !known.iter().any(|it| it.knows(member, key));
        let is_new_owner = |Found { place, .. }: &Found<'_, '_>| {
            Some(rank(place.member)) == best && is_new(place.member, &place.key)
        };
        let owners: Vec<_> = unknown.into_iter().filter(is_new_owner).collect();
        let is_repeat = best.is_some() && owners.is_empty();
        let is_due = |rule: &ApplyingRule<'_>| {
            !is_repeat && is_new(rule.resolved.member, &rule.resolved.key)
        };

        for rule in &mut evaluation.rules {
            if !is_due(rule) {
                rule.claim.cost = Amount::ZERO;
            } else if rule.claim.policy.shape.is_quota() {
                // Only an account can tell what a reset or a refund has left of one charge.
                require_account(rule, clock)?;
            }
        }
        if is_repeat {
            evaluation.happened_at = None;
        }
        let reserving = Some(Reserving { ttl: ID_LIFETIME, nonce: 0 });
        let decision = evaluation.decide(Call { reserving, ..call }, clock)?;
        let charged = evaluation.rules.iter().filter(|rule| is_due(rule)).collect();
        remember(owners, charged, event.cost, decision.now)?;
        Ok(Charged { evaluation, decision, is_repeat })
    })
}

/// Writes the row of each of `owners`, with its own charge. The first also gets all that is left.
fn remember(
    mut owners: Vec<Found<'_, '_>>,
    mut charged: Vec<&ApplyingRule<'_>>,
    cost: Amount,
    now: Instant,
) -> Result<()> {
    let subscriber = subscriber::current(&Schema::current()?);
    while let Some(Found { place, slot, .. }) = owners.pop() {
        let mut reservation = Reservation::closed(session::random(), now + ID_LIFETIME);
        (reservation.request, reservation.subscriber) = (digest(cost), subscriber);
        let is_kept_here = |rule: &mut &ApplyingRule<'_>| {
            owners.is_empty() || ptr::eq(rule.resolved.member, place.member)
        };
        for rule in charged.extract_if(.., is_kept_here) {
            reserving::note_charge(&mut reservation, rule, None);
        }
        slot.put(&ReservationRow::new(place.member.identity.set(), reservation));
    }
    Ok(())
}

/// The arguments of `rl_refund` with an id.
pub struct Refund<'a> {
    pub context: Jsonb<'a>,
    pub cost: Amount,
    pub id: &'a str,
    /// The rule, if it is not all of them.
    pub only: Option<&'a Member>,
}

/// Gives back what is left of an event's charge. No `when` is asked, since the customer's plan may
/// have changed since.
pub fn refund(limiter: &Limiter, refund: &Refund<'_>) -> Result<()> {
    let Refund { context, id, only, .. } = refund;
    let (clock, places) = (Clock::current()?, Place::all(limiter.members.iter(), context, id));
    with_places(places, clock, |mut found| {
        found.retain(|it| match only {
            Some(only) => only.rule.key(context).is_ok_and(|key| it.knows(only, &key)),
            None => it.row.is_some(),
        });
        let Some(best) = found.iter().map(|it| rank(it.place.member)).max() else {
            return Err(ErrorKind::NotFound
                .error(format!("id: these keys have not been charged for \"{id}\""))
                .hint("An id is remembered for 35 days, for the keys that rl_charge gave it."));
        };
        // Without the key of another such rule, its part of the charge would silently stay.
        for member in applying(limiter, context).filter(|it| only.is_none() && rank(it) == best) {
            member.rule.key(context)?;
        }
        for Found { row, slot, .. } in found {
            if let Some(mut row) = row {
                give_back(limiter, refund, &mut row.reservation, clock)?;
                slot.put(&row);
            }
        }
        Ok(())
    })
}

fn give_back(
    limiter: &Limiter,
    &Refund { cost, only, .. }: &Refund<'_>,
    reservation: &mut Reservation,
    clock: Clock,
) -> Result<()> {
    if cost != Amount::ONE && reservation.request != digest(cost) {
        return Err(Error::invalid("cost: is not what the id was charged with")
            .hint("An id gives back all of its charge. To give back a part, leave the id out."));
    }
    // The event may have come through another set, whose own rules this one's manager has no say in.
    let is_meant = |counter: Identity<'_>| match only {
        Some(only) => only.identity.is_rule_of(&counter),
        None => {
            SetName::of(&counter) == limiter.identity.set()
                || limiter.members.iter().any(|member| member.identity.is_rule_of(&counter))
        }
    };
    let mut changes = Vec::new();
    for charge in &mut reservation.charges {
        let back = if is_meant(charge.identity()) { take(&mut charge.cost) } else { Amount::ZERO };
        changes.push(Amount(-back.0));
    }
    settlement::correct(limiter, reservation, &changes, clock).map(|_| ())
}

/// With those that the context is exempt from: the event is theirs too, though it costs nothing.
fn applying<'a>(limiter: &'a Limiter, context: &Jsonb<'_>) -> impl Iterator<Item = &'a Member> {
    limiter.members.iter().filter(|member| member.rule.applies(context) == Ok(true))
}

/// How well a rule's key tells whose an event is. The rules with the highest rank decide: a retry
/// from another address is not billed again, and a global key makes no two customers' events one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Shadow,
    Global,
    Keyed,
    KeyedQuota,
}

fn rank(Member { rule, .. }: &Member) -> Rank {
    if rule.mode == Mode::Shadow {
        Rank::Shadow
    } else if rule.key_paths().next().is_none() {
        Rank::Global
    } else if rule.can_have(Shape::Account) {
        Rank::KeyedQuota
    } else {
        Rank::Keyed
    }
}

fn digest(cost: Amount) -> [u8; 16] {
    Id::of(&encoding::encode(&cost, Vec::new())).0
}
