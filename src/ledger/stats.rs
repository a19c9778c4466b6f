//! How many calls each rule has allowed and denied. Counting takes no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rate_limit_core::rule::Storage;
use rate_limit_core::{Decision, Error, Id, Identity, Result, Shape, stored};

use super::decide::Batch;
use super::room;
use super::source::{ANY_KEY, Source};
use super::space::{Space, SpaceKey};
use crate::pg::process;
use crate::pg::shared::{Pin, Table};

pub struct Stats;

pub struct Tallies {
    pub space: SpaceKey,
    /// Each process counts in one lane, so that few pass a cache line back and forth.
    lanes: [Lane; LANES],
}

const LANES: usize = 8;

#[derive(Default)]
#[repr(C)]
struct Lane {
    /// For each [`Outcome`].
    calls: [AtomicU64; 3],
    _apart: [u64; 8],
}

#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Allowed,
    Denied,
    ShadowDenied,
}

impl Table for Stats {
    const NUMBER: usize = 2;
    type Fixed = Tallies;
    type Value = ();
}

/// In the form of a counter's label, so that both are orphaned alike.
fn label(rule_set: &str, generation: i64, rule: &str) -> Vec<u8> {
    let (key, shape, home) = (ANY_KEY, Shape::Unlimited, Storage::Memory);
    stored::encode(&Identity { rule_set, generation, rule, key, shape, home }, Vec::new())
}

impl Source {
    /// Finds or makes the rule's statistics. This comes before a decision, since it can fail.
    pub(super) fn prepare_stats(&self) -> Result<()> {
        if self.stats.get().is_some() {
            return Ok(());
        }
        let space = Space::current()?.key;
        let label = label(&self.rule_set, self.generation, &self.rule);
        let id = Id::of(&label);
        let pin: Pin<Stats> = room::retrying(|| {
            let mut locked = Stats::lock_for(id);
            if let Some(entry) = locked.find(id, |entry| entry.fixed.space == space) {
                return Ok(entry.pin());
            }
            let entry = locked.insert(id, Tallies { space, lanes: Default::default() }, (), &label);
            entry.map(|entry| entry.pin()).ok_or_else(Error::full)
        })?;
        self.stats.get_or_init(|| pin);
        Ok(())
    }

    pub(super) fn count(&self, outcome: Outcome) {
        if let Some(stats) = self.stats.get() {
            let lane = &stats.fixed().lanes[process::id() as usize % LANES];
            lane.calls[outcome as usize].fetch_add(1, Relaxed);
        }
    }
}

/// A rule that passes a call which another denies counts it neither way.
pub fn count(batch: &Batch<'_>, decision: &Decision) {
    for ((request, claim), verdict) in
        batch.requests.iter().zip(&batch.claims).zip(&decision.verdicts)
    {
        request.source.count(match verdict.reason {
            None if decision.allowed() => Outcome::Allowed,
            None => continue,
            Some(_) if claim.shadow => Outcome::ShadowDenied,
            Some(_) => Outcome::Denied,
        });
    }
}

/// A rule's allowed, denied and shadow-denied calls.
pub fn read(rule_set: &str, generation: i64, rule: &str) -> Result<[u64; 3]> {
    let (space, id) = (Space::current()?.key, Id::of(&label(rule_set, generation, rule)));
    let mut locked = Stats::lock_for(id);
    let entry = locked.find(id, |entry| entry.fixed.space == space);
    let lanes = entry.map_or(&[][..], |entry| &entry.fixed.lanes);
    Ok([0, 1, 2].map(|outcome| lanes.iter().map(|lane| lane.calls[outcome].load(Relaxed)).sum()))
}
