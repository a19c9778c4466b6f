//! Charging for what has already happened, once for each id, and refunding by that id.
//!
//! An id is kept as a closed reservation. So a second delivery waits for the first, as on any unique
//! key, and goes ahead if that rolls back.
//!
//! Each rule that says whose the event is has a row of its own, for its key. So no edit of another
//! rule, and no other way to the same rule, makes the event new for it. The charges of all other
//! rules are kept in the first of those rows.

use rate_limit_core::counter::Reserving;
use rate_limit_core::reservation::{Charge, Reservation};
use rate_limit_core::rule::Mode;
use rate_limit_core::time::{DAY, Instant, SECOND, Span};
use rate_limit_core::{Act, Amount, Call, Decision, Error, ErrorKind, Id, Result, Shape, encoding};

use super::{reserving, settlement};
use crate::engine::clock::Clock;
use crate::engine::deciding::evaluation::Evaluation;
use crate::engine::limiter::Limiter;
use crate::engine::member::{ApplyingRule, Member};
use crate::pg::{Jsonb, session};
use crate::store::reservations::{self, ReservationRow, RowSlot};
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
    let keys = applying(limiter, &event.context)
        .filter_map(|member| Some((member, member.rule.key(&event.context).ok()?)));
    let row_ids = keys.map(|(member, key)| row_id(member, &key, id)).collect();
    reservations::with_all(&Schema::current()?, &row_ids, |found| {
        let (rows, slots): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        let live = rows.iter().flatten().filter(|row| clock.now() < row.reservation.expires_at);
        let earlier: Vec<_> = live.flat_map(|row| &row.reservation.charges).collect();
        let is_new = |rule: &ApplyingRule<'_>| !earlier.iter().any(|charge| is_of(charge, rule));
        let best = evaluation.rules.iter().map(|rule| rank(rule.resolved.member)).max();
        let is_owner = |rule: &ApplyingRule<'_>| Some(rank(rule.resolved.member)) == best;

        let is_repeat =
            best.is_some() && !evaluation.rules.iter().any(|rule| is_owner(rule) && is_new(rule));
        for rule in &mut evaluation.rules {
            if is_repeat || !is_new(rule) {
                rule.claim.cost = Amount::ZERO;
            } else if rule.claim.policy.shape.is_quota() {
                require_account(rule, clock)?;
            }
        }
        if is_repeat {
            evaluation.happened_at = None;
        }
        let reserving = Some(Reserving { ttl: ID_LIFETIME, nonce: 0 });
        let decision = evaluation.decide(Call { reserving, ..call }, clock)?;
        reserving::journal_attempts(&evaluation)?;
        let charged = evaluation.rules.iter().filter(|rule| is_new(rule));
        let (owners, others) = charged.partition(|rule| is_owner(rule));
        remember(id, event.cost, decision.now, owners, others, slots);
        Ok(Charged { evaluation, decision, is_repeat })
    })
}

/// Only an account can tell what a reset or a refund has left of one charge.
fn require_account(rule: &mut ApplyingRule<'_>, clock: Clock) -> Result<()> {
    rule.set_period(|| clock.now());
    rule.account.is_required = true;
    rule.resolved.member.announce_accounts(rule.account.period(&rule.claim.policy), clock)
}

/// Writes the row of each of `owners`.
fn remember<'a>(
    id: &str,
    cost: Amount,
    now: Instant,
    owners: Vec<&ApplyingRule<'a>>,
    mut others: Vec<&ApplyingRule<'a>>,
    mut slots: Vec<RowSlot<'_>>,
) {
    for owner in owners {
        let mut reservation = Reservation::closed(session::random(), now + ID_LIFETIME);
        reservation.request = digest(cost);
        for rule in [owner].into_iter().chain(others.drain(..)) {
            reserving::note_charge(&mut reservation, rule, None);
        }
        let member = owner.resolved.member;
        let (own, row) = (
            row_id(member, &owner.resolved.key, id),
            ReservationRow::new(member.identity.set(), reservation),
        );
        if let Some(index) = slots.iter().position(|slot| slot.id == own) {
            slots.swap_remove(index).put(&row);
        }
    }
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
    if only.is_none() {
        require_keys(limiter, context)?;
    }
    let (schema, clock, mut is_known) = (Schema::current()?, Clock::current()?, false);
    for member in &limiter.members {
        let Ok(key) = member.rule.key(context) else { continue };
        is_known |= reservations::with(&schema, row_id(member, &key, id), |row, slot| {
            match row.filter(|row| clock.now() < row.reservation.expires_at) {
                Some(row) => refund_row(limiter, refund, row, slot, clock),
                None => Ok(false),
            }
        })?;
    }
    if !is_known {
        return Err(ErrorKind::NotFound
            .error(format!("id: these keys have not been charged for \"{id}\""))
            .hint("An id is remembered for 35 days, for the keys that rl_charge gave it."));
    }
    Ok(())
}

/// Without one of these keys, a part of the charge would silently stay.
fn require_keys(limiter: &Limiter, context: &Jsonb<'_>) -> Result<()> {
    let best = applying(limiter, context).map(rank).max();
    for member in applying(limiter, context) {
        if Some(rank(member)) == best && member.rule.mode != Mode::Shadow {
            member.rule.key(context)?;
        }
    }
    Ok(())
}

/// Returns whether the row has a charge that is meant.
fn refund_row(
    limiter: &Limiter,
    &Refund { cost, only, .. }: &Refund<'_>,
    mut row: ReservationRow,
    slot: RowSlot<'_>,
    clock: Clock,
) -> Result<bool> {
    if cost != Amount::ONE && row.reservation.request != digest(cost) {
        return Err(Error::invalid("cost: is not what the id was charged with")
            .hint("An id gives back all of its charge. To give back a part, leave the id out."));
    }
    // The event may have come through another set, whose own rules this one's manager has no say in.
    let is_meant = |charge: &Charge| {
        let (counter, mut members) = (charge.identity(), limiter.members.iter());
        match only {
            Some(only) => only.identity.is_rule_of(&counter),
            None => {
                SetName::of(&counter) == limiter.identity.set()
                    || members.any(|member| member.identity.is_rule_of(&counter))
            }
        }
    };
    if !row.reservation.charges.iter().any(is_meant) {
        return Ok(false);
    }
    let mut changes = Vec::new();
    for charge in &mut row.reservation.charges {
        let back = if is_meant(charge) { std::mem::take(&mut charge.cost) } else { Amount::ZERO };
        changes.push(Amount(-back.0));
    }
    settlement::correct(limiter, &row.reservation, &changes, clock)?;
    slot.put(&row);
    Ok(true)
}

/// With those that the context is exempt from, which may have been charged before that.
fn applying<'a>(limiter: &'a Limiter, context: &Jsonb<'_>) -> impl Iterator<Item = &'a Member> {
    limiter.members.iter().filter(|member| member.rule.applies(context) == Ok(true))
}

/// How well a rule's key tells whose an event is. The rules with the highest rank decide: a retry
/// from another address is not billed again, and a global key makes no two customers' events one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Global,
    Keyed,
    KeyedQuota,
}

fn rank(Member { rule, .. }: &Member) -> Rank {
    if rule.key_paths().next().is_none() {
        Rank::Global
    } else if rule.can_have(Shape::Account) {
        Rank::KeyedQuota
    } else {
        Rank::Keyed
    }
}

fn is_of(charge: &Charge, rule: &ApplyingRule<'_>) -> bool {
    charge.key == rule.resolved.key && rule.resolved.member.identity.is_rule_of(&charge.identity())
}

fn row_id(member: &Member, key: &str, id: &str) -> Id {
    let (set, rule) = (member.identity.set(), &member.identity.rule);
    Id::of(&encoding::encode(&("event", set, rule, key, id), Vec::new()))
}

fn digest(cost: Amount) -> [u8; 16] {
    Id::of(&encoding::encode(&cost, Vec::new())).0
}
