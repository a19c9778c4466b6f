//! Checks the first two promises on random interleavings of calls, commits, rollbacks and
//! savepoints, against an oracle that knows nothing of holds and replays only what committed.

mod bank;
mod oracle;
mod policies;
mod quota_replay;
mod quotas;
mod settling;
mod world;

use fastrand::Rng;
use rate_limit_core::time::SECOND;
use rate_limit_core::{Act, Amount, Policy, Rate, Shape};

use oracle::{Event, Kind};
use world::World;

const TRACES: u64 = 300;
const STEPS: usize = 150;
const WINDOW: i64 = 6 * SECOND;

const SHAPES: [Shape; 9] = [
    Shape::FixedWindow { window: WINDOW },
    Shape::SlidingLog { window: WINDOW },
    Shape::SlidingCounter { window: WINDOW, slices: 1 },
    Shape::SlidingCounter { window: WINDOW, slices: 7 },
    Shape::Quota { period: None },
    Shape::TokenBucket,
    Shape::LeakyBucket,
    Shape::Gcra,
    Shape::Shaper,
];

/// What a trace may contain.
#[derive(Clone, Copy)]
struct Mix {
    transactions: usize,
    rollbacks: bool,
    /// Refunds, resets and debt.
    corrections: bool,
}

fn policy(shape: Shape, rng: &mut Rng) -> Policy {
    let bucket =
        matches!(shape, Shape::TokenBucket | Shape::LeakyBucket | Shape::Gcra | Shape::Shaper);
    let (units, seconds) = [(1, 1), (3, 1), (2, 3), (7, 2)][rng.usize(..4)];
    let rate = Rate::new(Amount::ONE.times(units).into(), seconds * SECOND).unwrap();
    Policy::new(shape, Some(Amount::ONE.times(rng.i64(4..12))), bucket.then_some(rate))
}

/// Runs every shape on many seeds. `check` sees each call: the transaction that made it, the
/// event, and whether it was allowed.
fn traces(mix: Mix, check: impl Fn(&World, usize, &Event, bool), finish: impl Fn(&mut World)) {
    for shape in SHAPES {
        let mut outcomes = [0; 2];
        for seed in 0..TRACES {
            let rng = &mut Rng::with_seed(seed);
            let mut world = World::new(policy(shape, rng), mix.transactions, seed);
            for _ in 0..STEPS {
                let transaction = rng.usize(..mix.transactions);
                let cost = Amount(rng.i128(1..8) * 500_000);
                match rng.u32(..100) {
                    0..45 => {
                        let attempt = mix.transactions > 1 && rng.u32(..8) == 0;
                        let (event, allowed) = world.call(transaction, Act::Consume, cost, attempt);
                        check(&world, transaction, &event, allowed);
                        outcomes[usize::from(allowed)] += 1;
                    }
                    45..60 => world.now += rng.i64(0..=8) * SECOND / 4 + rng.i64(0..2),
                    60..62 => world.policy = policy(shape, rng),
                    62..72 => world.commit(transaction),
                    72..78 => world.savepoint(transaction),
                    78..82 => world.release(transaction),
                    82..87 if mix.rollbacks => world.roll_back_to_savepoint(transaction),
                    87..92 if mix.rollbacks => world.roll_back(transaction),
                    92..96 if mix.corrections => world.correct(transaction, Kind::Refund(cost)),
                    96 if mix.corrections => world.correct(transaction, Kind::Reset),
                    97 if mix.corrections => _ = world.call(transaction, Act::Charge, cost, false),
                    98 => world.restart_if_idle(),
                    _ => {}
                }
            }
            (0..mix.transactions).for_each(|transaction| world.commit(transaction));
            finish(&mut world);
        }
        assert!(outcomes.iter().all(|&count| count > TRACES), "{shape:?} was hardly tried");
    }
}

fn assert_exact(world: &World, _: usize, event: &Event, allowed: bool) {
    let fits = world.oracle(world.committed_and_open(event)).fits(event);
    assert_eq!(allowed, fits, "{world}: {event:?}");
}

#[test]
fn what_commits_is_never_too_many() {
    let mix = Mix { transactions: 4, rollbacks: true, corrections: false };
    traces(mix, |_, _, _, _| (), World::assert_never_too_many);
}

#[test]
fn refunds_resets_and_debt_let_no_more_through_than_they_gave_back() {
    let mix = Mix { transactions: 4, rollbacks: true, corrections: true };
    traces(mix, |_, _, _, _| (), World::assert_never_too_many);
}

#[test]
fn overlapping_transactions_are_exact_without_rollbacks() {
    let mix = Mix { transactions: 4, rollbacks: false, corrections: false };
    traces(mix, assert_exact, World::assert_usage_is_exact);
}

#[test]
fn one_transaction_at_a_time_is_exact_with_rollbacks_and_corrections() {
    let mix = Mix { transactions: 1, rollbacks: true, corrections: true };
    traces(mix, assert_exact, World::assert_usage_is_exact);
}

#[test]
fn overlapping_rollbacks_leave_windows_exact_and_cost_buckets_at_most_what_was_rolled_back() {
    let check = |world: &World, transaction: usize, event: &Event, allowed: bool| {
        if world.policy.rate.is_none() {
            return assert_exact(world, transaction, event, allowed);
        }
        let mut oracle = world.oracle(world.committed_and_open(event));
        assert!(!allowed || oracle.fits(event), "{world}: {event:?}");
        oracle.add_slack(&world.rolled_back);
        assert!(allowed || !oracle.fits(event), "{world}: {event:?}");
    };
    traces(Mix { transactions: 4, rollbacks: true, corrections: false }, check, |_| ());
}

#[test]
fn a_crowded_log_merges_toward_denial_and_stays_bounded() {
    let policy = Policy::new(Shape::SlidingLog { window: WINDOW }, Some(Amount::MAX), None);
    let mut world = World::new(policy, 1, 0);
    for call in 1..=100_000 {
        world.now += 100;
        world.call(0, Act::Consume, Amount::ONE, false);
        let exact = Amount::ONE.times(call.min(WINDOW / 100));
        let merged = Amount::ONE.times(if call <= 10_000 { 0 } else { 6 });
        assert!((exact.0..=exact.0 + merged.0).contains(&world.used(0).0), "call {call}");
        assert!(world.cell_count() <= 20_001);
    }
    world.roll_back(0);
    assert_eq!(world.used(0), Amount::ZERO);
}

/// Commits that overlap each other and folds, with `check` given what a crash would bring back
/// after each step, and what was final in memory.
fn crashes(mix: Mix, check: impl Fn(&World, Amount, Amount)) {
    for (shape, seed) in SHAPES.into_iter().flat_map(|shape| (0..60).map(move |seed| (shape, seed)))
    {
        let rng = &mut Rng::with_seed(seed);
        let mut world = World::new(policy(shape, rng), mix.transactions, seed);
        for _ in 0..STEPS {
            let (transaction, cost) =
                (rng.usize(..mix.transactions), Amount(rng.i128(1..8) * 500_000));
            match rng.u32(..100) {
                0..15 => world.now += rng.i64(0..=8) * SECOND / 4,
                15..20 if mix.transactions > 1 || !world.is_committing(0) => world.fold(),
                20..35 => world.commit(transaction),
                35..40 if mix.rollbacks => world.roll_back(transaction),
                _ if world.is_committing(transaction) => {}
                40..55 => world.begin_commit(transaction),
                55..60 if mix.corrections => world.correct(transaction, Kind::Refund(cost)),
                60 if mix.corrections => world.correct(transaction, Kind::Reset),
                _ => _ = world.call(transaction, Act::Consume, cost, false),
            }
            let [recovered, in_memory] = world.recovered_and_final();
            check(&world, recovered, in_memory);
        }
    }
}

#[test]
fn the_journal_never_brings_back_less_than_was_committed_and_windows_exactly_that() {
    crashes(Mix { transactions: 4, rollbacks: true, corrections: false }, |world, recovered, _| {
        let committed = world.committed_usage();
        match world.policy.rate {
            Some(_) => assert!(recovered >= committed, "{world}"),
            None => assert_eq!(recovered, committed, "{world}"),
        }
    });
}

#[test]
fn the_journal_of_one_transaction_at_a_time_brings_back_what_memory_had() {
    crashes(
        Mix { transactions: 1, rollbacks: true, corrections: true },
        |world, recovered, in_memory| {
            assert_eq!(recovered, in_memory, "{world}");
        },
    );
}
