//! Charging for what has already happened, once for each id, and refunding by that id.
//!
//! An id is kept as a closed reservation. So a second delivery waits for the first, as on any unique
//! key, and goes ahead if that rolls back.

use rate_limit_core::counter::Reserving;
use rate_limit_core::reservation::Reservation;
use rate_limit_core::rule::Mode;
use rate_limit_core::time::{DAY, Instant, SECOND, Span};
use rate_limit_core::{Act, Amount, Call, Decision, Error, ErrorKind, Id, Result, encoding};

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
        if earlier.is_some_and(|row| clock.now() < row.reservation.expires_at) {
            evaluation.happened_at = None;
            evaluation.rules.iter_mut().for_each(|rule| rule.claim.cost = Amount::ZERO);
            let decision = evaluation.decide(call, clock)?;
            return Ok(Charged { evaluation, decision, is_repeat: true });
        }
        let reserving = Some(Reserving { ttl: ID_LIFETIME, nonce: 0 });
        let decision = evaluation.decide(Call { reserving, ..call }, clock)?;
        let mut reservation = Reservation::closed(session::random(), decision.now + ID_LIFETIME);
        reserving::note_charges(&mut reservation, &evaluation, |_| None);
        slot.put(&ReservationRow::new(limiter.identity.set(), reservation));
        Ok(Charged { evaluation, decision, is_repeat: false })
    })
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
            let is_meant = only.is_none_or(|only| only.identity.is_rule_of(&charge.identity()));
            let back = if is_meant { std::mem::take(&mut charge.cost) } else { Amount::ZERO };
            changes.push(Amount(-back.0));
        }
        settlement::correct(limiter, &row.reservation, &changes, clock)?;
        slot.put(&row);
        Ok(())
    })
}

/// Overrides and costs have no say in it, so a refund needs only what the keys and `when` read.
fn row_id(limiter: &Limiter, context: &Jsonb<'_>, id: &str) -> Id {
    let applies = |member: &&Member| {
        member.rule.mode != Mode::Off && matches!(member.rule.unmet_condition(context), Ok(None))
    };
    let key_of =
        |member: &'_ Member| Some((member.identity.rule.clone(), member.rule.key(context).ok()?));
    let mut keys: Vec<_> = limiter.members.iter().filter(applies).filter_map(key_of).collect();
    keys.sort_unstable();
    Id::of(&encoding::encode(&("event", limiter.identity.set(), keys, id), Vec::new()))
}
