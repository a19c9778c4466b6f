//! The promises for concurrency slots, windows from the first call, and bursts.

use std::collections::BTreeMap;

use fastrand::Rng;
use rate_limit_core::counter::{self, Reserving};
use rate_limit_core::time::{Instant, SECOND};
use rate_limit_core::{
    Act, Amount, Applying, Call, Claim, Counters, Handle, HeldBy, Policy, Rate, Shape, Verdict,
    decide,
};

use crate::bank::{Bank, TRANSACTIONS};

const USAGE: Handle = Handle(0);

/// Runs traces in which `act` makes the calls, between commits, rollbacks, folds and crashes.
fn traces<E>(
    shapes: &[Shape],
    transactions: usize,
    act: impl Fn(&mut Bank<E>, &mut Rng),
    finish: impl Fn(&mut Bank<E>),
) {
    for seed in 0..200 {
        let (mut bank, rng) = (Bank::new(shapes), &mut Rng::with_seed(seed));
        for _ in 0..200 {
            bank.current = rng.usize(..transactions);
            match rng.u32(..100) {
                choice @ 0..40 => bank.step(choice),
                _ => act(&mut bank, rng),
            }
        }
        bank.crash();
        finish(&mut bank);
    }
}

fn call<E>(
    bank: &mut Bank<E>,
    policy: Policy,
    cost: i128,
    reserving: Option<Reserving>,
) -> Verdict {
    let claim = Claim::new(policy, Amount(cost));
    let mut rules = [Applying { usage: Some(USAGE), ..Applying::new((), claim) }];
    let now = bank.now;
    decide(&mut rules, bank, Call { reserving, ..Call::booking(Act::Consume) }, now).unwrap();
    rules[0].verdict
}

/// A reservation has this many slots until then. None means that it has been closed.
#[derive(Clone, Copy)]
struct Lease {
    nonce: u64,
    slots: i128,
    until: Instant,
}

impl From<Lease> for counter::Lease {
    fn from(Lease { nonce, until, .. }: Lease) -> Self {
        Self { nonce, until }
    }
}

#[test]
fn reserved_slots_are_exact_under_renewals_rollbacks_and_crashes() {
    const LIMIT: i128 = 6;
    let shape = Shape::Concurrency { held_by: HeldBy::Reservation };
    let policy = Policy::new(shape, Some(Amount(LIMIT)), None);
    let act = |bank: &mut Bank<Lease>, rng: &mut Rng| {
        let now = bank.now + rng.i64(0..2) * SECOND;
        let ttl = [1, 4, 9, 500][rng.usize(..4)] * SECOND;
        bank.now = now;
        let seen: BTreeMap<_, _> = bank.seen().map(|lease| (lease.nonce, *lease)).collect();
        // Calls on one reservation wait for each other.
        let is_free = |lease: &&Lease| bank.pending().all(|other| other.nonce != lease.nonce);
        let own: Vec<_> = seen.values().filter(|lease| lease.slots > 0).filter(is_free).collect();
        let (choice, picked) = (rng.u32(..4), rng.choice(own.into_iter().rev().take(5)));
        bank.with(USAGE, |counter| counter.advance(&policy, now));
        match (choice, picked) {
            (0, Some(&lease)) => {
                bank.with(USAGE, |counter| counter.release_slots(lease.into()));
                bank.note(Lease { slots: 0, ..lease });
            }
            (1, Some(&lease)) => {
                let reserving = Reserving { ttl, nonce: lease.nonce };
                let is_live = bank
                    .with(USAGE, |counter| counter.prepare_slot_renewal(lease.into(), reserving));
                assert_eq!(is_live, Ok(now < lease.until));
                if now < lease.until {
                    bank.with(USAGE, |counter| counter.renew_slots(lease.into(), reserving));
                    bank.note(Lease { until: now + ttl, ..lease });
                }
            }
            _ => {
                let possible = seen.values().chain(bank.pending());
                let taken = possible.filter(|lease| lease.slots > 0 && lease.until > now);
                let taken: BTreeMap<_, _> = taken.map(|lease| (lease.nonce, lease.slots)).collect();
                let lease = Lease { nonce: rng.u64(..), slots: rng.i128(1..3), until: now + ttl };
                let reserving = Some(Reserving { ttl, nonce: lease.nonce });
                let verdict = call(bank, policy, lease.slots, reserving);
                let fits = taken.values().sum::<i128>() + lease.slots <= LIMIT;
                assert_eq!(verdict.reason.is_none(), fits);
                fits.then(|| bank.note(lease));
            }
        }
    };
    traces(&[shape], TRANSACTIONS, act, |_| ());
}

#[test]
fn slots_that_transactions_hold_are_those_of_the_open_ones() {
    let shape = Shape::Concurrency { held_by: HeldBy::Transaction };
    let policy = Policy::new(shape, Some(Amount(6)), None);
    let act = |bank: &mut Bank<i128>, rng: &mut Rng| {
        bank.committed.clear();
        let cost = rng.i128(1..3);
        let fits = bank.seen().chain(bank.pending()).sum::<i128>() + cost <= 6;
        assert_eq!(call(bank, policy, cost, None).reason.is_none(), fits);
        fits.then(|| bank.note(cost));
    };
    // A fold would find nothing final, and such a counter has no journal.
    for seed in 0..200 {
        let (mut bank, rng) = (Bank::new(&[shape]), &mut Rng::with_seed(seed));
        for _ in 0..200 {
            bank.current = rng.usize(..TRANSACTIONS);
            match rng.u32(..80) {
                choice @ 0..39 => bank.step(choice),
                _ => act(&mut bank, rng),
            }
        }
    }
}

#[test]
fn a_window_from_the_first_call_is_that_of_incr_and_expire() {
    const WINDOW: i64 = 6 * SECOND;
    let shape = Shape::FirstCallWindow { window: WINDOW };
    let policy = Policy::new(shape, Some(Amount(8)), None);
    // An event is a charge, and the end of the window that it was put in.
    let act = |bank: &mut Bank<(i128, Instant)>, rng: &mut Rng| {
        bank.now += rng.i64(0..4) * SECOND / 2;
        let (now, cost) = (bank.now, rng.i128(1..4));
        let live: Vec<_> = bank.seen().chain(bank.pending()).filter(|it| it.1 > now).collect();
        let end = live.first().map_or(now + WINDOW, |first| first.1);
        let fits = live.iter().map(|it| it.0).sum::<i128>() + cost <= 8;
        let verdict = call(bank, policy, cost, None);
        assert_eq!((verdict.reason.is_none(), verdict.reading.reset_at), (fits, end));
        fits.then(|| bank.note((cost, end)));
    };
    traces(&[shape], TRANSACTIONS, act, |_| ());
}

#[test]
fn a_shaper_starts_no_more_in_any_span_than_its_burst_and_its_rate() {
    let rate = Rate::new(Amount::ONE.into(), SECOND).ok();
    let policy = Policy { burst: Amount::ONE.times(3), ..Policy::new(Shape::Shaper, None, rate) };
    let act = |bank: &mut Bank<Instant>, rng: &mut Rng| {
        bank.now += rng.i64(0..8) * SECOND / 4;
        let start = call(bank, policy, Amount::ONE.0, None).available_at;
        bank.note(start);
    };
    traces(&[Shape::Shaper], TRANSACTIONS, act, |bank| {
        bank.committed.sort_unstable();
        for (first, from) in bank.committed.iter().enumerate() {
            for (more, to) in bank.committed[first..].iter().enumerate() {
                assert!((more as i64 + 1 - 3) * SECOND <= to - from);
            }
        }
    });
}
