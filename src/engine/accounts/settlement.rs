//! What becomes of a reservation: settling, cancelling and extending it.

use rate_limit_core::accounts::Accounts;
use rate_limit_core::counter::{Amendment, Reading, Reserving};
use rate_limit_core::reservation::{Charge, Reservation, Status, Token};
use rate_limit_core::rule::Counts;
use rate_limit_core::time::{Instant, Span};
use rate_limit_core::{Amount, Claim, Counters, ErrorKind, Handle, HeldBy, Policy, Result};

use crate::catalog::Right;
use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, LockedCounters, PinnedCounters};
use crate::engine::limiter::Limiter;
use crate::ledger::{Placement, Target};
use crate::pg::acl;
use crate::store::Schema;
use crate::store::reservations::{self, ReservationRow, RowSlot};

pub struct Settlement {
    pub status: Status,
    /// Each charge, with its claim as of today and its counter afterwards.
    pub rules: Vec<(Charge, Claim, Reading)>,
}

/// The counters of one charge, and its claim as of today.
struct Part {
    usage: Option<Handle>,
    accounts: Accounts,
    claim: Claim,
    /// The rule's name of today.
    name: Option<String>,
    /// The rule has been cleared since. `usage` is then its new counter, which has none of the
    /// charge.
    is_cleared: bool,
}

/// Settles a reservation at the prices given, or cancels it if there are none. That always follows
/// the transaction, like the reservation's row: a settlement that is rolled back can be made again.
pub fn close(
    token: &str,
    prices: impl FnOnce(&Reservation) -> Result<Option<Vec<Amount>>>,
) -> Result<Settlement> {
    let clock = Clock::current()?;
    with_reservation(token, |limiter, mut row, slot| {
        let (mut status, mut changes) = (Status::Repeat, Vec::new());
        if !row.reservation.closed {
            let prices = prices(&row.reservation)?;
            (status, changes) = row.reservation.close(prices.as_deref(), clock.now());
            slot.put(&row);
        }
        let (mut pinned, parts) = pin(limiter, &row.reservation)?;
        let readings: Vec<_> = pinned.operate(|locked| {
            let now = clock.now();
            amend(locked, &row.reservation, &parts, &changes, now)?;
            locked.log_debts();
            Ok(parts.iter().map(|part| read(locked, part, now)).collect())
        })?;
        let rules = row.reservation.charges.into_iter().zip(parts).zip(readings);
        let rules = rules.map(|((charge, part), reading)| {
            (Charge { rule: part.name.unwrap_or(charge.rule), ..charge }, part.claim, reading)
        });
        Ok(Settlement { status, rules: rules.collect() })
    })
}

/// Has a live reservation last for `ttl` from now, and returns whether it was live.
pub fn extend(token: &str, ttl: Span) -> Result<bool> {
    let clock = Clock::current()?;
    with_reservation(token, |limiter, mut row, slot| {
        let reservation = &mut row.reservation;
        if reservation.closed {
            return Ok(false);
        }
        let (mut pinned, parts) = pin(limiter, reservation)?;
        let renewed =
            pinned.operate(|locked| renew(locked, reservation, &parts, ttl, clock.now()))?;
        if renewed {
            slot.put(&row);
        }
        Ok(renewed)
    })
}

/// Runs `body` as the only one at work on a reservation that the current user may use.
fn with_reservation<T>(
    token: &str,
    body: impl FnOnce(&Limiter, ReservationRow, RowSlot<'_>) -> Result<T>,
) -> Result<T> {
    let unknown = || ErrorKind::NotFound.error("reservation does not exist");
    let token = Token::parse(token).ok_or_else(unknown)?;
    reservations::with(&Schema::current()?, token.id, |row, slot| {
        let row = row.filter(|row| token.opens(&row.reservation)).ok_or_else(unknown)?;
        let name = Limiter::name_of(row.set())?.ok_or_else(unknown)?;
        let limiter = Limiter::get(&name, acl::current_user(), Right::Use)?;
        if limiter.identity.set() != row.set() {
            return Err(unknown());
        }
        body(&limiter, row, slot)
    })
}

/// Pins each charge's counters. An edit since may have moved them to another storage, or changed
/// the limit.
fn pin(limiter: &Limiter, reservation: &Reservation) -> Result<(PinnedCounters, Vec<Part>)> {
    let (mut pinned, mut parts) = (PinnedCounters::new(Intent::Change)?, Vec::new());
    let database = pinned.database.clone();
    for (index, charge) in reservation.charges.iter().enumerate() {
        let (mut identity, shape) = (charge.identity(), charge.policy.shape);
        let rule = limiter.members.iter().find(|member| member.identity.is_rule_of(&identity));
        let cleared = rule.filter(|rule| rule.identity.has_cleared(&identity));
        if let Some(rule) = cleared {
            identity.rule = rule.identity.counter(&charge.key, shape).rule;
        }
        let today = rule.filter(|rule| rule.owns(&identity));
        let placement = today.map_or(Placement::wherever_found(charge.storage), |today| {
            today.target(&charge.key, shape).placement
        });
        let mut add = |target: Target<'_>| pinned.add(target, Counts::Commits);
        let usage = shape.counted().map(|_| add(Target { identity, placement })).transpose()?;
        let kept_until = reservation.kept_until.get(index).copied().flatten();
        let mut accounts = Accounts { kept_until, ..Accounts::default() };
        // The accounts are the rule's, even if its period is no longer that of the charge.
        if let Some(rule) = rule.filter(|_| shape.is_quota()) {
            rule.find_accounts(&database, &charge.key, &mut accounts, |it| add(it).map(Some))?;
        }
        let limit = today.map_or(Ok(None), |today| limiter.fixed_limit(today, shape))?;
        let policy = Policy { limit: limit.or(charge.policy.limit), ..charge.policy };
        let claim = Claim { policy, cost: charge.cost, block_for: None, shadow: charge.shadow };
        parts.push(Part {
            usage,
            accounts,
            claim,
            name: rule.map(|it| it.rule.name.clone()),
            is_cleared: cleared.is_some(),
        });
    }
    Ok((pinned, parts))
}

/// Changes each charge by as much as is given for it, and frees the reservation's slots.
fn amend(
    locked: &mut LockedCounters<'_>,
    reservation: &Reservation,
    parts: &[Part],
    changes: &[Amount],
    now: Instant,
) -> Result<()> {
    let mut prepared = Vec::new();
    for (index, (part, &by)) in parts.iter().zip(changes).enumerate() {
        let (Some(usage), charge) = (part.usage, &reservation.charges[index]) else { continue };
        let receipt = reservation.receipts.get(index).copied().flatten();
        let amendment = Amendment { until: charge.until, receipt, by };
        let used = locked.with(usage, |counter| {
            counter.prepare_amendment(&charge.policy, now, &amendment)?;
            let is_running =
                !(part.accounts.is_empty() || part.is_cleared) && counter.time(now) < charge.until;
            Ok(is_running.then(|| counter.read(&charge.policy, now).used))
        })?;
        let transfer = part.accounts.prepare(locked, &part.claim.policy, (used, by), now)?;
        let amendment = Amendment { by: Amount(by.0 - transfer.credit.0), ..amendment };
        prepared.push((usage, &charge.policy, amendment, transfer, part.is_cleared));
    }
    for (usage, policy, amendment, transfer, is_cleared) in prepared {
        transfer.apply(locked);
        locked.with(usage, |counter| match policy.shape.held_by() {
            Some(_) => counter.release_slots(reservation.nonce()),
            None if is_cleared => {}
            None => counter.amend(policy, &amendment),
        });
    }
    Ok(())
}

fn read(locked: &mut LockedCounters<'_>, part: &Part, now: Instant) -> Reading {
    let credit = part.accounts.balance(locked, now);
    let policy = Policy { rate: None, ..part.claim.policy.with_credit(credit) };
    part.usage
        .map_or(Reading::unlimited(now), |usage| locked.with(usage, |it| it.read(&policy, now)))
}

/// Renews the slots and the estimates of a reservation, unless it has expired or lost a slot.
fn renew(
    locked: &mut LockedCounters<'_>,
    reservation: &mut Reservation,
    parts: &[Part],
    ttl: Span,
    now: Instant,
) -> Result<bool> {
    let reserving = Reserving { ttl, nonce: reservation.nonce() };
    let has_slots = |claim: &Claim| {
        claim.policy.shape.held_by() == Some(HeldBy::Reservation) && claim.cost > Amount::ZERO
    };
    let counted = || {
        let all = parts.iter().enumerate();
        all.filter_map(|(index, part)| Some((index, part.usage?, &part.claim)))
    };
    let mut is_live = now < reservation.expires_at;
    for (_, usage, claim) in counted() {
        is_live &= locked.with(usage, |counter| {
            counter.advance(&Policy { rate: None, ..claim.policy }, now);
            Ok(!has_slots(claim) || counter.prepare_slot_renewal(reserving)? || claim.shadow)
        })?;
    }
    if !is_live {
        return Ok(false);
    }
    for (index, usage, claim) in counted() {
        let until = reservation.charges[index].until;
        locked.with(usage, |counter| match reservation.receipts.get_mut(index) {
            _ if has_slots(claim) => counter.renew_slots(reserving),
            Some(Some(receipt)) => *receipt = counter.renew(until, *receipt, reserving),
            _ => {}
        });
    }
    reservation.expires_at = now + ttl;
    Ok(true)
}
