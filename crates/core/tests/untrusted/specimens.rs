//! Valid input for each of the targets, to be damaged.

use rate_limit_core::counter::Surplus;
use rate_limit_core::local::LocalCounter;
use rate_limit_core::reads::Reads;
use rate_limit_core::reservation::{Charge, Reservation};
use rate_limit_core::rule::Storage::Logged;
use rate_limit_core::stored::{JournalRecord, StoredCounter};
use rate_limit_core::time::{HOUR, SECOND};
use rate_limit_core::{Amount, LatestLimit, Shape, Verdict, encoding};
use serde_json::json;

use crate::targets::{Journal, NOW, call, policy_of};

const SHAPES: [Shape; 7] = [
    Shape::FixedWindow { window: HOUR },
    Shape::SlidingLog { window: HOUR },
    Shape::SlidingCounter { window: HOUR, slices: 4 },
    Shape::Quota { period: None },
    Shape::TokenBucket,
    Shape::Shaper,
    Shape::Block,
];

fn used(shape: Shape) -> (LocalCounter, Verdict) {
    let (counter, _) = call(LocalCounter::new(shape), policy_of(shape), NOW).unwrap();
    call(counter, policy_of(shape), NOW + SECOND).unwrap()
}

fn limit_of(shape: Shape) -> Option<LatestLimit> {
    policy_of(shape).limit.map(|amount| LatestLimit { amount, is_scaled: false })
}

fn row(shape: Shape) -> Vec<u8> {
    let (state, limit) = (used(shape).0.with(|counter| counter.state()), limit_of(shape));
    let (first_storage, storage) = (Logged, Logged);
    encoding::seal(&StoredCounter {
        surplus: Some(Surplus { subscription: 1, state: state.clone() }),
        shape,
        first_storage,
        storage,
        limit,
        state,
        horizon: 5,
        first_record: 3,
        is_replicated: true,
    })
    .into_vec()
}

fn record(shape: Shape) -> Vec<u8> {
    let (mut counter, verdict) = used(shape);
    let delta = counter.with(|counter| {
        if let Some(receipt) = &verdict.receipt {
            counter.restate(5, receipt, verdict.charged_until);
        }
        counter.refund(Amount::ONE);
        counter.delta()
    });
    let limit = limit_of(shape);
    encoding::seal(&JournalRecord {
        shape,
        first_storage: Logged,
        limit,
        delta,
        is_replicated: false,
    })
    .into_vec()
}

fn reservation(shape: Shape) -> Vec<u8> {
    let (_, verdict) = used(shape);
    let charge = Charge {
        rule_set: "r".into(),
        generation: 0,
        rule: "n".into(),
        key: "k".into(),
        first_storage: Logged,
        storage: Logged,
        policy: policy_of(shape),
        shadow: false,
        cost: Amount::ONE,
        until: verdict.charged_until,
        pricing: (shape == Shape::Shaper).then(|| "\"$.tokens\"".into()),
    };
    encoding::seal(&Reservation {
        expires_at: NOW + HOUR,
        closed: false,
        request: [2; 16],
        answer: Some("{}".into()),
        reads_cost: true,
        reads: Reads::default(),
        context: "{}".into(),
        charges: vec![charge],
        receipts: vec![verdict.receipt],
        kept_until: vec![Some(NOW + HOUR)],
        ..Reservation::closed([1; 16], 0)
    })
    .into_vec()
}

pub fn rows() -> Vec<Vec<u8>> {
    SHAPES.map(row).into()
}

pub fn records() -> Vec<Vec<u8>> {
    SHAPES.map(record).into()
}

/// A record that committed late, and one that did not.
pub fn journal(row: Option<&[u8]>, late: &[u8], timely: &[u8]) -> Vec<u8> {
    let journal: Journal<'_> = (row, vec![(4, late), (6, timely)]);
    encoding::encode(&journal, Vec::new())
}

pub fn reservations() -> Vec<Vec<u8>> {
    SHAPES.map(reservation).into()
}

pub fn key_templates() -> Vec<Vec<u8>> {
    let templates =
        ["all", "acc:{user.id}", "{email|lower|hash}:{ip|ip}", r#"{jwt."a\u00e9/b"}é{hops[0].id}"#];
    templates.map(Vec::from).into()
}

/// Paths are in the form that Postgres writes, since the host here leaves them as they are.
pub fn rule_documents() -> Vec<Vec<u8>> {
    let policies = [
        json!({"algorithm": "fixed_window", "limit": 5, "window": 60, "start": "first_call"}),
        json!({"algorithm": "sliding_log", "limit": r#"$."n""#, "window": "0.5"}),
        json!({"algorithm": "sliding_window_counter", "limit": 5, "window": 60, "slices": 6}),
        json!({"algorithm": "token-bucket", "capacity": 1e3, "refillRate": 0.25, "per": 7}),
        json!({"algorithm": "shaping_leaky_bucket", "leak_rate": r#"$."n""#, "burst": 2}),
        json!({"algorithm": "gcra", "burst": 3, "interval": 2}),
        json!({"algorithm": "quota", "limit": "unlimited"}),
        json!([{"when": r#"($."a" > 1)"#, "algorithm": "unlimited"},
               {"algorithm": "concurrency", "limit": 2, "held_by": "transaction"}]),
    ];
    let conditions = [
        r#"((($."a" == "7" || $."a" == "b") || $."a"."b" != null) && !(exists ($."c")))"#,
        r#"($."a"[0]?(@."b" == $."c") == 1 || $."p" starts with "/é\n")"#,
        r#"strict ($."p" like_regex "^/a")"#,
    ];
    let document = |(policy, when)| {
        let cost = json!([{"when": r#"$."big""#, "cost": 10}, {"cost": r#"$."n""#}]);
        let rule = json!({"name": "n", "key": "{a|lower}:{b.c[0]|hash}", "policy": policy,
                          "when": when, "cost": cost, "block_for": 9, "storage": "logged"});
        json!([rule, {"include": "other", "mode": "shadow"}]).to_string().into_bytes()
    };
    policies.into_iter().zip(conditions.into_iter().cycle()).map(document).collect()
}
