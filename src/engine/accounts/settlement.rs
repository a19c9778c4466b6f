//! What becomes of a reservation: settling, cancelling and extending it.

use rate_limit_core::counter::{Amendment, Lease, Reading, Reserving};
use rate_limit_core::quota::Correction;
use rate_limit_core::reservation::{Charge, Reservation, Status, Token};
use rate_limit_core::rule::Counts;
use rate_limit_core::time::{Instant, Span};
use rate_limit_core::{Amount, Claim, Counters, ErrorKind, HeldBy, Policy, Result};

use super::pinned_charge::{PinnedCharge, pin};
use crate::catalog::Right;
use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, LockedCounters, PinnedCounters, unless_full};
use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::engine::subscriber;
use crate::pg::{acl, session};
use crate::store::Schema;
use crate::store::reservations::{self, ReservationRow, RowSlot};

pub struct Settlement {
    pub status: Status,
    pub rules: Vec<SettledRule>,
}

/// One charge, with its rule's name and claim as of today, and its counter afterwards.
pub struct SettledRule {
    pub name: String,
    pub key: String,
    pub claim: Claim,
    pub reading: Reading,
}

/// What comes of one try at a correction.
enum Try {
    Done(Vec<Reading>),
    /// The counters that were found for it may not be all.
    Outdated,
    NeedsAccounts(Vec<usize>),
}

/// Settles a reservation at the prices given, or cancels it if there are none. That always follows
/// the transaction, like the reservation's row: a settlement that is rolled back can be made again.
pub fn close(
    token: &str,
    prices: impl Fn(&Reservation) -> Result<Option<Vec<Amount>>>,
) -> Result<Settlement> {
    let clock = Clock::current()?;
    with_reservation(token, |limiter, mut row, slot| {
        let (mut status, mut changes) = (Status::Repeat, Vec::new());
        if !row.reservation.closed {
            let prices = prices(&row.reservation)?;
            (status, changes) = row.reservation.close(prices.as_deref(), clock.now());
            slot.put(&row);
        }
        Ok(Settlement { status, rules: correct(limiter, &row.reservation, &changes, clock)? })
    })
}

/// Changes each charge by as much as is given for it, and frees the reservation's slots. The
/// reservation already has the new costs.
pub(super) fn correct(
    limiter: &Limiter,
    reservation: &Reservation,
    changes: &[Amount],
    clock: Clock,
) -> Result<Vec<SettledRule>> {
    if !changes.is_empty() {
        subscriber::check_correction(&Schema::current()?, reservation)?;
    }
    let mut in_need: Vec<usize> = Vec::new();
    let (charges, readings) = loop {
        let mut pinned = PinnedCounters::new(Intent::Change)?;
        let mut charges = pin(&mut pinned, limiter, reservation, clock)?;
        for &index in &in_need {
            let account = &mut charges[index].account;
            (account.is_required, account.may_start) = (true, false);
        }
        for charge in charges.iter().filter(|charge| charge.account.handle.is_some()) {
            charge
                .announce(clock, |it, period| it.keep_accounts(period, Counts::Commits, clock))?;
        }
        let tried = pinned.with_locked(|locked| {
            if charges.iter().any(|charge| locked.may_lack_account(charge.quota())) {
                return Ok(Try::Outdated);
            }
            let now = clock.now();
            let outgrown = outgrown(locked, reservation, &charges, changes, now);
            if !outgrown.is_empty() {
                return Ok(Try::NeedsAccounts(outgrown));
            }
            amend(locked, reservation, &charges, changes, now)?;
            locked.log_debts();
            Ok(Try::Done(charges.iter().map(|charge| read(locked, charge, now)).collect()))
        })?;
        match tried {
            Try::Done(readings) => break (charges, readings),
            Try::Outdated => session::check_for_interrupts(),
            Try::NeedsAccounts(outgrown) => {
                for index in outgrown {
                    let start = |member: &Member, period| member.announce_accounts(period, clock);
                    unless_full(charges[index].announce(clock, start))?;
                    in_need.push(index);
                }
            }
        }
    };
    let rules = charges.into_iter().zip(&reservation.charges).zip(readings);
    let rules = rules.map(|((PinnedCharge { name, claim, .. }, charge), reading)| SettledRule {
        name,
        key: charge.key.clone(),
        claim,
        reading,
    });
    Ok(rules.collect())
}

/// Has a live reservation last for `ttl` from now, and returns whether it was live.
pub fn extend(token: &str, ttl: Span) -> Result<bool> {
    let clock = Clock::current()?;
    with_reservation(token, |limiter, mut row, slot| {
        let reservation = &mut row.reservation;
        if reservation.closed {
            return Ok(false);
        }
        subscriber::check_correction(&Schema::current()?, reservation)?;
        let mut pinned = PinnedCounters::new(Intent::Change)?;
        let charges = pin(&mut pinned, limiter, reservation, clock)?;
        let renewed =
            pinned.with_locked(|locked| renew(locked, reservation, &charges, ttl, clock.now()))?;
        if renewed {
            slot.put(&row);
        }
        Ok(renewed)
    })
}

/// Runs `body` as the only one at work on a reservation that the current user may use.
fn with_reservation<T>(
    token: &str,
    body: impl Fn(&Limiter, ReservationRow, RowSlot<'_>) -> Result<T>,
) -> Result<T> {
    let unknown = || ErrorKind::NotFound.error("reservation does not exist");
    let (token, schema) = (Token::parse(token).ok_or_else(unknown)?, Schema::current()?);
    for id in [token.id, token.id_once_replaced()] {
        let result = reservations::with(&schema, id, |row, slot| {
            let Some(row) = row.filter(|row| token.opens(&row.reservation)) else {
                return Ok(None);
            };
            let name = Limiter::name_of(row.set())?.ok_or_else(unknown)?;
            let limiter = Limiter::get(&name, acl::current_user(), Right::Use)?;
            if limiter.identity.set() != row.set() {
                return Err(unknown());
            }
            body(&limiter, row, slot).map(Some)
        })?;
        if let Some(result) = result {
            return Ok(result);
        }
    }
    Err(unknown())
}

fn amendment(reservation: &Reservation, index: usize, by: Amount) -> Amendment {
    Amendment { until: reservation.charges[index].until, receipt: reservation.receipt(index), by }
}

/// The positions of the charges whose overruns need an account, and that have none.
fn outgrown(
    locked: &mut LockedCounters<'_>,
    reservation: &Reservation,
    charges: &[PinnedCharge<'_>],
    changes: &[Amount],
    now: Instant,
) -> Vec<usize> {
    let needs_account = |&index: &usize| {
        let overrun = amendment(reservation, index, changes[index]);
        charges[index].quota().needs_account_to_amend(locked, &overrun, now)
    };
    (0..changes.len()).filter(needs_account).collect()
}

fn amend(
    locked: &mut LockedCounters<'_>,
    reservation: &Reservation,
    charges: &[PinnedCharge<'_>],
    changes: &[Amount],
    now: Instant,
) -> Result<()> {
    let mut prepared = Vec::new();
    for (index, (pinned, &by)) in charges.iter().zip(changes).enumerate() {
        let (Some(usage), charge) = (pinned.usage, &reservation.charges[index]) else { continue };
        let amendment = amendment(reservation, index, by);
        let correction = Correction {
            amendment: &amendment,
            cost: Amount(charge.cost.0 - by.0),
            booking: reservation.booking(index),
            period: pinned.period,
        };
        let transfer = pinned.quota().prepare_correction(locked, &correction, now)?;
        if transfer.is_none() {
            locked.with(usage, |it| it.prepare_amendment(&charge.policy, now, &amendment))?;
        }
        prepared.push((usage, charge, amendment, transfer, pinned));
    }
    for (usage, charge, amendment, transfer, pinned) in prepared {
        if let Some(transfer) = transfer {
            transfer.apply(locked);
            locked.note_first_limit(usage, pinned.claim.policy.limit);
            continue;
        }
        locked.with(usage, |counter| match charge.policy.shape.held_by() {
            Some(HeldBy::Reservation) => counter.release_slots(lease(reservation, charge)),
            None if !pinned.is_cleared => counter.amend(&charge.policy, &amendment),
            _ => {}
        });
    }
    Ok(())
}

fn lease(reservation: &Reservation, charge: &Charge) -> Lease {
    Lease { nonce: reservation.nonce(), until: charge.until }
}

fn read(locked: &mut LockedCounters<'_>, charge: &PinnedCharge<'_>, now: Instant) -> Reading {
    let Some(usage) = charge.usage else { return Reading::unlimited(now) };
    let policy = Policy { rate: None, ..charge.claim.policy };
    (charge.quota().read(locked, now))
        .unwrap_or_else(|| locked.with(usage, |counter| counter.read(&policy, now)))
}

/// Renews the slots and the estimates of a reservation, unless it has expired or lost a slot.
fn renew(
    locked: &mut LockedCounters<'_>,
    reservation: &mut Reservation,
    charges: &[PinnedCharge<'_>],
    ttl: Span,
    now: Instant,
) -> Result<bool> {
    let reserving = Reserving { ttl, nonce: reservation.nonce() };
    let mut is_live = now < reservation.expires_at;
    for (pinned, charge) in charges.iter().zip(&reservation.charges) {
        let Some(usage) = pinned.usage else { continue };
        is_live &= locked.with(usage, |counter| {
            counter.advance(&Policy { rate: None, ..pinned.claim.policy }, now);
            Ok(!pinned.has_slots()
                || counter.prepare_slot_renewal(lease(reservation, charge), reserving)?
                || pinned.claim.shadow)
        })?;
    }
    if !is_live {
        return Ok(false);
    }
    for (index, pinned) in charges.iter().enumerate() {
        let Some(usage) = pinned.usage else { continue };
        let lease = lease(reservation, &reservation.charges[index]);
        if pinned.has_slots() {
            let renewed = locked.with(usage, |counter| counter.renew_slots(lease, reserving));
            reservation.charges[index].until = renewed.until;
        } else if let Some(Some(receipt)) = reservation.receipts.get_mut(index) {
            *receipt =
                locked.with(usage, |counter| counter.renew(lease.until, *receipt, reserving));
        }
        if let (Some(account), Some(booking)) = (pinned.account.handle, reservation.booking(index))
        {
            locked.with(account, |counter| counter.keep_open(booking, reserving.forgotten_at(now)));
        }
    }
    reservation.expires_at = now + ttl;
    Ok(true)
}
