//! Every live counter of a database, from shared memory and from the tables.
//!
//! Entries, rows and journal records all go through one sort, which brings together what belongs
//! to a counter, and a key's block with its counters. So memory stays within `work_mem`.

use std::cell::Cell;

use rate_limit_core::counter::Reading;
use rate_limit_core::local::LocalCounter;
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{JournalRecord, Recovery, Sequence, StoredCounter};
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Id, Identity, Result, Shape, encoding};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::customer::{self, Customer};
use crate::engine::limiter::{Limiter, LimiterRef};
use crate::engine::member::{ANY_KEY, Member};
use crate::ledger::{Database, Entries, each_entry};
use crate::pg::{JsonbBuf, error, session, sort};
use crate::shmem::Locking;
use crate::store::generations::Generations;
use crate::store::{SetName, counters, journal};
use crate::{catalog, flush};

pub struct Usage<'a> {
    /// With today's names.
    pub identity: Identity<'a>,
    pub limit: Option<Amount>,
    pub reading: Reading,
    pub blocked_until: Option<Instant>,
    /// The calls that the counter and the key's block have denied while in shared memory.
    pub denied: u32,
}

/// A key's block, which comes just before its counters.
struct Block {
    label: Vec<u8>,
    until: Instant,
    denied: u32,
    /// Whether a counter has shown it.
    is_shown: bool,
}

/// Visits each counter that has usage at `now`, and each blocked key that has none: of all rule
/// sets, or of those that are stored under one name.
pub fn for_each(
    only: Option<SetName<'_>>,
    now: Instant,
    mut visit: impl FnMut(Usage<'_>),
) -> Result<()> {
    let (database, rules) = (flush::database()?, catalog::all_rules()?);
    let generations = Generations::load(&database.schema)?;
    let owner = |identity: &Identity<'_>| owner(&rules, &generations, identity);
    let no_context = JsonbBuf::from_value(&json!({}))?;
    let mut show =
        |label: &[u8], stored: Option<StoredCounter>, denied: u32, block: Option<&Block>| {
            let identity: Identity<'_> = encoding::decode(label)?;
            let Some((limiter, position)) = owner(&identity)? else { return Ok(()) };
            let (member, rule) = (&limiter.members[position], &limiter.members[position].rule);
            let identity = Identity { rule_set: &limiter.name, rule: &rule.name, ..identity };
            let (key, shape) = (identity.key, identity.shape);
            let overrides = &customer::overrides_of_key(&limiter, member, key, now)?;
            let (limiter, context) = (&limiter, &no_context.get());
            let customer =
                Customer { limiter, member, key, context, overrides, is_named: false, now };
            let latest = stored.as_ref().and_then(|stored| stored.limit);
            let policy = customer.policy(customer.plan_of(shape, latest), latest)?;
            let mut counter = LocalCounter::restore(shape, stored.as_ref().map(|it| &it.state))?;
            let reading = counter.with(|counter| counter.read(&policy, now));
            let ((mut reading, _), limit) = (customer.reading(reading, policy)?, policy.limit);
            let blocked_until = block.map(|block| block.until);
            // A key with an account keeps its counter through a reset. With no allowance it never has
            // usage, since credit pays for all.
            let is_unused = reading.used == Amount::ZERO && limit != Some(Amount::ZERO);
            if shape.is_quota() && is_unused && block.is_none() {
                return Ok(());
            }
            if let Some(until) = blocked_until {
                reading.block(until);
            }
            let denied = denied.saturating_add(block.map_or(0, |block| block.denied));
            visit(Usage { identity, limit, reading, blocked_until, denied });
            Ok(())
        };
    let mut block: Option<Block> = None;
    each_counter(&database, only, |label, stored, denied| {
        let identity: Identity<'_> = encoding::decode(&label)?;
        if identity.key == ANY_KEY || identity.shape.is_account() {
            return Ok(());
        }
        let Some(expires_at) = stored.state.expires_at(stored.shape).filter(|&at| at > now) else {
            return Ok(());
        };
        let is_other_key =
            |label: &[u8]| encoding::decode(label).is_ok_and(|of| key_of(&of) != key_of(&identity));
        if let Some(earlier) = block.take_if(|block| is_other_key(&block.label))
            && !earlier.is_shown
        {
            show(&earlier.label, None, 0, Some(&earlier))?;
        }
        if identity.shape == Shape::Block {
            block = Some(Block { label, until: expires_at, denied, is_shown: false });
            return Ok(());
        }
        if let Some(block) = &mut block {
            block.is_shown = true;
        }
        show(&label, Some(stored), denied, block.as_ref())
    })?;
    match block {
        Some(last) if !last.is_shown => show(&last.label, None, 0, Some(&last)),
        _ => Ok(()),
    }
}

/// Visits each key that has an account, with its rule.
pub fn for_each_account(mut visit: impl FnMut(&Member, &str) -> Result<()>) -> Result<()> {
    let (database, rules) = (flush::database()?, catalog::all_rules()?);
    let generations = Generations::load(&database.schema)?;
    // A key's history from version 0.2.0 comes next to its account.
    let mut last = Vec::new();
    each_counter(&database, None, |label, _, _| {
        let identity: Identity<'_> = encoding::decode(&label)?;
        let key = encoding::encode(&key_of(&identity), Vec::new());
        if !identity.shape.is_account() || identity.key == ANY_KEY || key == last {
            return Ok(());
        }
        last = key;
        let Some((limiter, position)) = owner(&rules, &generations, &identity)? else {
            return Ok(());
        };
        visit(&limiter.members[position], identity.key)
    })
}

/// The rule set that defines a counter's rule, and the rule's position there. A rule that has been
/// removed may come back, but its counters limit nobody meanwhile.
fn owner(
    rules: &[(String, String)],
    generations: &Generations,
    identity: &Identity<'_>,
) -> Result<Option<(LimiterRef, usize)>> {
    let name = generations.name_of(SetName::of(identity));
    let exists = |name: &&str| rules.binary_search_by_key(name, |(rule_set, _)| rule_set).is_ok();
    // A rule set that does not compile limits nobody either: its calls fail, and say why.
    let Some(Ok(limiter)) = name.filter(exists).map(Limiter::find) else {
        return Ok(None);
    };
    let position = limiter.members.iter().position(|member| member.owns(identity));
    Ok(position.map(|position| (limiter, position)))
}

/// What a key's block has in common with all its counters.
fn key_of<'a>(identity: &Identity<'a>) -> (&'a str, i64, &'a str, &'a str) {
    (identity.rule_set, identity.generation, identity.rule, identity.key)
}

/// One source of a counter's state.
#[derive(Serialize, Deserialize)]
enum Part {
    /// Stands in for the others, and counts what open transactions hold. With its denials.
    Entry(StoredCounter, u32),
    Row(StoredCounter),
    Record(Sequence, JournalRecord),
}

/// The length of what an item is sorted by.
const SORT_KEY: usize = 16 + 1 + 16 + 8;

/// Items sort by key, with its block first; by counter; and then by `order`.
fn item(identity: &Identity<'_>, order: u64, part: &Part) -> Vec<u8> {
    let label = encoding::encode(identity, Vec::new());
    let key = Id::of(&encoding::encode(&key_of(identity), Vec::new()));
    let sort_key = [
        &key.0[..],
        &[(identity.shape != Shape::Block).into()],
        &Id::of(&label).0,
        &order.to_be_bytes(),
    ];
    encoding::encode(&(&label[..], part), sort_key.concat())
}

/// Visits each counter once, with its encoded identity and its denials. A key's counters follow its block.
fn each_counter(
    database: &Database,
    only: Option<SetName<'_>>,
    mut visit: impl FnMut(Vec<u8>, StoredCounter, u32) -> Result<()>,
) -> Result<()> {
    // The counter in hand, and its denials if its entry has been seen.
    let mut current: Option<(Vec<u8>, Recovery, Option<u32>)> = None;
    let corrupt = Cell::new(0);
    let mut finish = |(label, recovery, denied): (_, Recovery, Option<u32>)| {
        let stored = recovery.finish().inspect_err(|_| corrupt.update(|count| count + 1));
        stored.ok().flatten().map_or(Ok(()), |stored| visit(label, stored, denied.unwrap_or(0)))
    };
    sort::sorted(
        |add| {
            let collected = if session::in_recovery() {
                session::with_latest_snapshot(|| collect(database, only, add))
            } else {
                collect(database, only, add)
            };
            collected.map(|count| corrupt.set(count))
        },
        |item| {
            session::check_for_interrupts();
            let (label, part): (&[u8], Part) = encoding::decode(&item[SORT_KEY..])?;
            current.take_if(|(own, ..)| own != label).map(&mut finish).transpose()?;
            let start = |stored, denied| (label.to_vec(), Recovery::new(stored), denied);
            match part {
                Part::Entry(stored, denied) => current = Some(start(Some(stored), Some(denied))),
                Part::Row(stored) => _ = current.get_or_insert_with(|| start(Some(stored), None)),
                Part::Record(sequence, record) => {
                    if let (_, recovery, None) = current.get_or_insert_with(|| start(None, None))
                        && recovery.apply(sequence, record).is_err()
                    {
                        corrupt.update(|count| count + 1);
                    }
                }
            }
            Ok(())
        },
    )?;
    current.map_or(Ok(()), finish)?;
    if let count @ 1.. = corrupt.get() {
        error::warn(&format!("stored state is corrupt: {count} of its rows are left out"));
    }
    Ok(())
}

/// Rows are read before records, so that a fold in between can hide a record but never double it.
/// Returns how many of either could not be read.
fn collect(
    database: &Database,
    only: Option<SetName<'_>>,
    add: &mut dyn FnMut(&[u8]),
) -> Result<usize> {
    let is_wanted = |of: &Identity<'_>| only.is_none_or(|only| only == SetName::of(of));
    each_entry(
        only.map(|set| database.key.group(set)),
        |entry| entry.is_current(database),
        |pin| {
            let identity = encoding::decode(pin.label())?;
            if is_wanted(&identity) {
                let part = {
                    let mut locked = Entries::lock_one(pin.partition());
                    let mut entry = locked.get(&pin);
                    Part::Entry(entry.live_state(&identity), entry.value.denials().count)
                };
                add(&item(&identity, 0, &part));
            }
            Ok(())
        },
    )?;
    let rows = counters::for_each(&database.schema, only.map(|set| set.name), |identity, row| {
        // A counter that has moved is in the logged table only once it has been saved there.
        let order = if row.storage == Storage::Logged { 2 } else { 1 };
        if is_wanted(&identity) {
            add(&item(&identity, order, &Part::Row(row.clone())));
        }
    })?;
    let records = journal::for_each(&database.schema, |identity, sequence, record| {
        if is_wanted(&identity) {
            let order = 3 + sequence.max(0) as u64;
            add(&item(&identity, order, &Part::Record(sequence, record.clone())));
        }
    })?;
    Ok(rows + records)
}
