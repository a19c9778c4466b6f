//! The promises for concurrency slots, credit, history, windows from the first call, and bursts.

use std::collections::BTreeMap;

use fastrand::Rng;
use rate_limit_core::accounts::Accounts;
use rate_limit_core::counter::{Amendment, Reserving};
use rate_limit_core::time::{DAY, Instant, NEVER, SECOND};
use rate_limit_core::{
    Act, Amount, Applying, Call, Claim, Counters, Handle, HeldBy, Policy, Rate, Shape, Verdict,
    decide,
};

use crate::bank::{Bank, TRANSACTIONS};

const USAGE: Handle = Handle(0);
const CREDIT: Handle = Handle(1);
const HISTORY: Handle = Handle(2);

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
    (policy, accounts): (Policy, Accounts),
    cost: i128,
    reserving: Option<Reserving>,
) -> Verdict {
    let claim = Claim { policy, cost: Amount(cost), block_for: None, shadow: false };
    let mut rules = [Applying { usage: Some(USAGE), accounts, ..Applying::new((), claim) }];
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
                bank.with(USAGE, |counter| counter.release_slots(lease.nonce));
                bank.note(Lease { slots: 0, ..lease });
            }
            (1, Some(&lease)) => {
                let reserving = Reserving { ttl, nonce: lease.nonce };
                let is_live = bank.with(USAGE, |counter| counter.prepare_slot_renewal(reserving));
                assert_eq!(is_live, Ok(now < lease.until));
                if now < lease.until {
                    bank.with(USAGE, |counter| counter.renew_slots(reserving));
                    bank.note(Lease { until: now + ttl, ..lease });
                }
            }
            _ => {
                let possible = seen.values().chain(bank.pending());
                let taken = possible.filter(|lease| lease.slots > 0 && lease.until > now);
                let taken: BTreeMap<_, _> = taken.map(|lease| (lease.nonce, lease.slots)).collect();
                let lease = Lease { nonce: rng.u64(..), slots: rng.i128(1..3), until: now + ttl };
                let reserving = Some(Reserving { ttl, nonce: lease.nonce });
                let verdict = call(bank, (policy, Accounts::default()), lease.slots, reserving);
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
        assert_eq!(call(bank, (policy, Accounts::default()), cost, None).reason.is_none(), fits);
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

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "a history is short, and is copied")]
enum Spending {
    TopUp(i128),
    /// A reservation, with what would cancel it.
    Reserve(u64, Policy, Amendment),
    /// It has cost this much less.
    Settle(u64, Instant, i128),
}

const ALLOWANCE: i128 = 10;
const PERIOD: i64 = 2 * DAY;
const QUOTA: [Shape; 3] = [Shape::Quota { period: None }, Shape::Credit, Shape::History];
const ACCOUNTS: Accounts =
    Accounts { credit: Some(CREDIT), history: Some(HISTORY), kept_until: Some(NEVER) };

/// The credit granted, and what each period has used by its end.
fn totals<'a>(events: impl Iterator<Item = &'a Spending>) -> (i128, BTreeMap<Instant, i128>) {
    let (mut granted, mut used) = (0, BTreeMap::new());
    for event in events {
        match *event {
            Spending::TopUp(amount) => granted += amount,
            Spending::Reserve(_, _, cancel) => {
                *used.entry(cancel.until).or_default() -= cancel.by.0
            }
            Spending::Settle(_, until, less) => *used.entry(until).or_default() -= less,
        }
    }
    used.retain(|_, used| *used > 0);
    (granted, used)
}

fn spend(bank: &mut Bank<Spending>, rng: &mut Rng) {
    bank.now += i64::from(rng.u32(..10) == 0) * DAY;
    let (now, start) = (bank.now, bank.now / PERIOD * PERIOD);
    let is_settled = |nonce| {
        let mut all = bank.seen().chain(bank.pending());
        all.any(|event| matches!(event, Spending::Settle(other, ..) if *other == nonce))
    };
    let open = bank.seen().filter_map(|event| match *event {
        Spending::Reserve(nonce, policy, cancel) if cancel.until + 2 * DAY > now => {
            Some((nonce, policy, cancel)).filter(|_| !is_settled(nonce))
        }
        _ => None,
    });
    let open: Vec<_> = open.collect();
    match (rng.u32(..8), rng.choice(open)) {
        (0, _) => {
            let amount = rng.i128(1..12);
            bank.with(CREDIT, |counter| counter.top_up(Amount(amount), NEVER, now)).unwrap();
            bank.note(Spending::TopUp(amount));
        }
        (1..3, Some((nonce, policy, cancel))) => {
            let less = rng.i128(1..=-cancel.by.0);
            let transfer = ACCOUNTS.prepare(bank, &policy, (None, Amount(-less)), now).unwrap();
            let amendment = Amendment { by: Amount(-less - transfer.credit.0), ..cancel };
            transfer.apply(bank);
            bank.with(USAGE, |counter| {
                counter.prepare_amendment(&policy, now, &amendment).unwrap();
                counter.amend(&policy, &amendment);
            });
            bank.note(Spending::Settle(nonce, cancel.until, less));
        }
        _ => {
            let policy = in_period(Some(ALLOWANCE), now);
            let (cost, nonce) = (rng.i128(1..7), rng.u64(..));
            let reserving = Some(Reserving { ttl: 10 * DAY, nonce });
            let verdict = call(bank, (policy, ACCOUNTS), cost, reserving);
            let (until, receipt) = (start + PERIOD, verdict.receipt);
            let cancel = Amendment { until, receipt, by: Amount(-cost) };
            verdict.reason.is_none().then(|| bank.note(Spending::Reserve(nonce, policy, cancel)));
        }
    }
}

/// Checks the history against what has committed. Returns the credit that is left, and what would
/// be left if each period had spent only what it used beyond its allowance.
fn audit(bank: &mut Bank<Spending>) -> (i128, i128) {
    let ((granted, used), now) = (totals(bank.committed.iter()), bank.now);
    let history = bank.with(HISTORY, |counter| counter.history(now));
    let recorded: BTreeMap<_, _> = history.iter().map(|it| (it.end, it.used.0)).collect();
    assert_eq!(recorded, used);
    let left = bank.with(CREDIT, |counter| counter.credit(now)).0;
    assert_eq!(left, granted - history.iter().map(|it| it.credit_used.0).sum::<i128>());
    assert!(history.iter().all(|it| it.used.0 - it.credit_used.0 <= ALLOWANCE));
    (left, granted - used.values().map(|used| (used - ALLOWANCE).max(0)).sum::<i128>())
}

#[test]
fn credit_is_never_overspent_and_history_is_what_committed() {
    traces(&QUOTA, TRANSACTIONS, spend, |bank| {
        let (left, ideal) = audit(bank);
        assert!(left <= ideal);
    });
}

#[test]
fn one_transaction_at_a_time_spends_only_the_credit_that_it_must() {
    traces(&QUOTA, 1, spend, |bank| {
        let (left, ideal) = audit(bank);
        assert_eq!(left, ideal);
    });
}

/// A top-up with its expiry, or else a call.
#[derive(Clone, Copy)]
struct Entry {
    at: Instant,
    amount: i128,
    expires_at: Option<Instant>,
}

/// Whether every call can be paid for from its period's allowance and from credit that has not
/// expired. If any way does, taking what ends soonest does.
fn can_be_paid_for(mut entries: Vec<Entry>) -> bool {
    entries.sort_by_key(|entry| (entry.at, entry.expires_at.is_none()));
    let (mut funds, mut funded_until) = (BTreeMap::<Instant, i128>::new(), 0);
    entries.into_iter().all(|Entry { at, mut amount, expires_at }| {
        if at >= funded_until {
            funded_until = at / PERIOD * PERIOD + PERIOD;
            *funds.entry(funded_until).or_default() += ALLOWANCE;
        }
        if let Some(expires_at) = expires_at {
            *funds.entry(expires_at).or_default() += amount;
            return true;
        }
        for (_, left) in funds.range_mut(at + 1..) {
            let taken = amount.min(*left);
            (*left, amount) = (*left - taken, amount - taken);
        }
        amount == 0
    })
}

fn in_period(limit: Option<i128>, now: Instant) -> Policy {
    let start = now / PERIOD * PERIOD;
    Policy {
        period: Some((start, start + PERIOD)),
        ..Policy::new(QUOTA[0], limit.map(Amount), None)
    }
}

#[test]
fn credit_pays_only_for_calls_before_it_expires() {
    let act = |bank: &mut Bank<Entry>, rng: &mut Rng| {
        bank.now += i64::from(rng.u32(..4) == 0) * DAY / 2;
        let (at, amount) = (bank.now, rng.i128(1..7));
        let expires_at = (rng.u32(..4) == 0).then(|| at + rng.i64(1..8) * DAY / 2);
        let counts = match expires_at {
            Some(end) => {
                bank.with(CREDIT, |counter| counter.top_up(Amount(amount), end, at)).is_ok()
            }
            None => call(bank, (in_period(Some(ALLOWANCE), at), ACCOUNTS), amount, None)
                .reason
                .is_none(),
        };
        counts.then(|| bank.note(Entry { at, amount, expires_at }));
    };
    traces(&QUOTA, TRANSACTIONS, act, |bank| assert!(can_be_paid_for(bank.committed.clone())));
}

#[test]
fn an_unlimited_quota_counts_each_period_for_as_long_as_that_is_kept() {
    const KEEP: i64 = 3 * DAY;
    // An event is the end of a period, and a cost.
    let act = |bank: &mut Bank<(Instant, i128)>, rng: &mut Rng| {
        bank.now += i64::from(rng.u32(..6) == 0) * DAY;
        let (policy, cost) = (in_period(None, bank.now), rng.i128(1..100));
        let end = policy.period.unwrap().1;
        let accounts = Accounts { kept_until: Some(end + KEEP), ..ACCOUNTS };
        assert_eq!(call(bank, (policy, accounts), cost, None).reason, None);
        bank.note((end, cost));
    };
    traces(&QUOTA, TRANSACTIONS, act, |bank| {
        let (now, mut used) = (bank.now, BTreeMap::new());
        for &(end, cost) in bank.committed.iter().filter(|(end, _)| end + KEEP > now) {
            *used.entry(end).or_default() += cost;
        }
        let history = bank.with(HISTORY, |counter| counter.history(now));
        assert_eq!(history.iter().map(|it| (it.end, it.used.0)).collect::<BTreeMap<_, _>>(), used);
    });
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
        let verdict = call(bank, (policy, Accounts::default()), cost, None);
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
        let start = call(bank, (policy, Accounts::default()), Amount::ONE.0, None).available_at;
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
