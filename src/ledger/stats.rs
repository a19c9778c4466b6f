//! What each rule and rule set has made of its calls. Counting takes no lock.
//!
//! A call does nothing for a rule that it skips. It counts once as [`Outcome::Offered`] to the
//! group of its set's rules that can be skipped, and as [`Outcome::Taken`] by each of those that
//! is not. A rule's skipped calls are the difference.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rate_limit_core::member_path::MemberPath;
use rate_limit_core::{Id, Result, encoding};
use serde::{Deserialize, Serialize};

use crate::pg::process;
use crate::shmem::{Locking, Pin};
use crate::store::{DatabaseKey, SetName};
use crate::{shareable, shared_table};

/// An entry's label is an encoded [`StatsKey`].
pub struct Stats;

shared_table!(Stats, number: 2, fixed: CallCounts, value: ());

/// A rule set and one of its rules, by the names that they are stored under.
pub type RuleName<'a> = (SetName<'a>, &'a str);

#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum StatsKey<'a> {
    RuleSet(#[serde(borrow)] SetName<'a>),
    Rule(#[serde(borrow)] RuleName<'a>),
    Group(#[serde(borrow)] Vec<RuleName<'a>>),
}

impl StatsKey<'_> {
    fn label(&self) -> Vec<u8> {
        encoding::encode(self, Vec::new())
    }
}

const LANES: usize = 8;

shareable! {
    pub struct CallCounts {
        pub database: DatabaseKey,
        /// A Bloom filter of the members that calls have supplied. With twenty members in it, about
        /// one lookup in a million is a false positive.
        supplied: [AtomicU64; 16],
        /// Each process counts in one lane, so that few pass a cache line back and forth.
        lanes: [Lane; LANES],
    }
}

shareable! {
    #[derive(Default)]
    struct Lane {
        /// For each [`Outcome`].
        calls: [AtomicU64; 6],
        _padding: [u64; 7],
    }
}

#[derive(Clone, Copy)]
pub enum Outcome {
    Allowed,
    Denied,
    ShadowDenied,
    Error,
    Offered,
    Taken,
}

impl CallCounts {
    pub fn count(&self, outcome: Outcome) {
        self.lanes[process::id() as usize % LANES].calls[outcome as usize].fetch_add(1, Relaxed);
    }

    pub fn total(&self, outcome: Outcome) -> u64 {
        self.lanes.iter().map(|lane| lane.calls[outcome as usize].load(Relaxed)).sum()
    }

    fn bits(&self, member: &MemberPath) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let Id(digest) = Id::of(member.to_string().as_bytes());
        (0..8)
            .map(move |n| (&self.supplied[usize::from(digest[n] % 16)], 1 << (digest[8 + n] % 64)))
    }

    pub fn note_supplied(&self, member: &MemberPath) {
        self.bits(member).for_each(|(word, bit)| _ = word.fetch_or(bit, Relaxed));
    }

    pub fn was_supplied(&self, member: &MemberPath) -> bool {
        self.bits(member).all(|(word, bit)| word.load(Relaxed) & bit != 0)
    }
}

/// Finds or makes statistics.
pub fn pin(database: DatabaseKey, stats_key: &StatsKey<'_>) -> Result<Pin<Stats>> {
    let label = stats_key.label();
    let id = Id::of(&label);
    let mut locked = Stats::lock_for(id);
    if let Some(entry) = locked.find(id, |entry| entry.fixed.database == database) {
        return Ok(entry.pin());
    }
    let stats = CallCounts { database, supplied: Default::default(), lanes: Default::default() };
    Ok(locked.insert(id, stats, (), &label, database.share())?.pin())
}

pub fn find(database: DatabaseKey, stats_key: &StatsKey<'_>) -> Option<Pin<Stats>> {
    let id = Id::of(&stats_key.label());
    let mut locked = Stats::lock_for(id);
    locked.find(id, |entry| entry.fixed.database == database).map(|entry| entry.pin())
}

/// How many calls each rule has been offered through the groups that it is in.
#[derive(Default)]
pub struct Offers(HashMap<Id, u64>);

impl Offers {
    pub fn load(database: DatabaseKey) -> Self {
        let mut offers = Self::default();
        Stats::for_each(|stats| {
            if stats.fixed.database == database
                && let Ok(StatsKey::Group(rules)) = encoding::decode(stats.label())
            {
                offers.add(rules, stats.fixed);
            }
        });
        offers
    }

    pub fn add(&mut self, rules: Vec<RuleName<'_>>, group: &CallCounts) {
        let calls = group.total(Outcome::Offered);
        for rule in rules {
            *self.0.entry(Id::of(&StatsKey::Rule(rule).label())).or_default() += calls;
        }
    }

    pub fn skipped(&self, rule: RuleName<'_>, own: &CallCounts) -> u64 {
        let in_groups = self.0.get(&Id::of(&StatsKey::Rule(rule).label())).unwrap_or(&0);
        (in_groups + own.total(Outcome::Offered)).saturating_sub(own.total(Outcome::Taken))
    }

    /// Credits the rules themselves, for groups that have been dropped.
    pub fn hand_over(self, database: DatabaseKey) {
        for (id, calls) in self.0 {
            let mut locked = Stats::lock_for(id);
            if let Some(rule) = locked.find(id, |entry| entry.fixed.database == database) {
                rule.fixed.lanes[0].calls[Outcome::Offered as usize].fetch_add(calls, Relaxed);
            }
        }
    }
}
