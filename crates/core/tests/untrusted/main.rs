//! Stored state is untrusted input. Damaged at random, it is either refused or safe to use.

mod specimens;
mod targets;

use std::path::Path;
use std::{fs, panic};

use fastrand::Rng;
use rate_limit_core::time::{MAX_SPAN, NEVER};
use rate_limit_core::{Amount, Result, encoding};

const ROUNDS: usize = 30_000;

/// Replaces a few of the numbers or bytes, mostly by values at the edge of some range.
fn damage(rng: &mut Rng, specimen: &[u8]) -> Vec<u8> {
    let edges = [0, MAX_SPAN.into(), NEVER.into(), Amount::MAX.0, 10 * Amount::MAX.0, i128::MAX];
    let mut numbers: Vec<Vec<u8>> =
        specimen.split_inclusive(|&byte| byte < 0x80).map(Vec::from).collect();
    for _ in 0..rng.usize(1..4) {
        let edge = if rng.bool() { rng.choice(edges).unwrap() } else { 1 << rng.u32(..127) };
        let value = edge.saturating_add(rng.i128(-1..2)) * if rng.u8(..4) == 0 { -1 } else { 1 };
        let at = rng.usize(..numbers.len());
        numbers[at] = match rng.u8(..8) {
            0 => Vec::new(),
            1 => vec![rng.u8(..)],
            2 => vec![rng.choice(*b"{}|.\"\\[]$").unwrap()],
            _ => encoding::encode(&value, Vec::new()),
        };
    }
    numbers.concat()
}

fn check(target: fn(&[u8]) -> Result<()>, mut input: impl FnMut(&mut Rng) -> Vec<u8>) {
    let (mut rng, mut accepted) = (Rng::with_seed(1), 0);
    for _ in 0..ROUNDS {
        let bytes = input(&mut rng);
        let outcome = panic::catch_unwind(|| target(&bytes).is_ok());
        accepted += usize::from(outcome.unwrap_or_else(|_| panic!("on {}", hex::encode(&bytes))));
    }
    assert!((ROUNDS / 50..ROUNDS).contains(&accepted), "{accepted} inputs were accepted");
}

fn check_damaged(target: fn(&[u8]) -> Result<()>, specimens: &[Vec<u8>]) {
    specimens.iter().for_each(|specimen| target(specimen).unwrap());
    check(target, |rng| {
        let specimen = rng.choice(specimens).unwrap();
        damage(rng, specimen)
    });
}

#[test]
fn rows() {
    check_damaged(targets::row, &specimens::rows());
}

#[test]
fn journal_records() {
    let pairs: Vec<_> = specimens::rows().into_iter().zip(specimens::records()).collect();
    check(targets::journal, |rng| {
        let (row, record) = rng.choice(&pairs).unwrap();
        let mut parts = [row.clone(), record.clone(), record.clone()];
        for at in [rng.usize(..3), rng.usize(..3)] {
            parts[at] = damage(rng, if at == 0 { row } else { record });
        }
        specimens::journal(rng.bool().then_some(&parts[0]), &parts[1], &parts[2])
    });
}

#[test]
fn reservations() {
    check_damaged(targets::reservation, &specimens::reservations());
}

#[test]
fn key_templates() {
    check_damaged(targets::key_template, &specimens::key_templates());
}

#[test]
fn rule_documents() {
    check_damaged(targets::rule_document, &specimens::rule_documents());
}

#[test]
#[ignore = "gives the fuzzers something to start from"]
fn seed_the_fuzzers() {
    let pairs = specimens::rows().into_iter().zip(specimens::records());
    let journals = pairs.map(|(row, record)| specimens::journal(Some(&row), &record, &record));
    for (target, specimens) in [
        ("row", specimens::rows()),
        ("journal", journals.collect()),
        ("reservation", specimens::reservations()),
        ("key_template", specimens::key_templates()),
        ("rule_document", specimens::rule_documents()),
    ] {
        let folder = Path::new("fuzz/corpus").join(target);
        fs::create_dir_all(&folder).unwrap();
        for (number, specimen) in specimens.iter().enumerate() {
            fs::write(folder.join(number.to_string()), specimen).unwrap();
        }
    }
}
