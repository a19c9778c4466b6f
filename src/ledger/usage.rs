//! Every live counter of a database, from shared memory and from the tables.

use std::collections::{HashMap, HashSet};

use rate_limit_core::counter::Hold;
use rate_limit_core::memory::LocalCounter;
use rate_limit_core::stored::{self, StoredCounter};
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Id, Identity, Result, Shape};

use super::entries::Entries;
use super::source::ANY_KEY;
use super::space::Space;
use crate::pg::session;
use crate::pg::shared::{PARTITIONS, Table};
use crate::store::counters;
use crate::store::generations::Generations;

pub struct Usage<'a> {
    pub identity: Identity<'a>,
    /// The limit at the latest call.
    pub limit: Option<Amount>,
    pub counter: LocalCounter,
    pub blocked_until: Option<Instant>,
}

/// Visits each counter that has usage at `now`, and then each blocked key that has none.
pub fn for_each(now: Instant, mut visit: impl FnMut(Usage<'_>) -> Result<()>) -> Result<()> {
    let space = Space::current()?;
    let generations = Generations::load(&space.schema)?;
    let (mut blocks, mut live) = (HashMap::new(), Vec::new());
    each_counter(&space, |identity, counter| {
        let expires_at = counter.state.expires_at(counter.shape).filter(|&at| at > now);
        if identity.key == ANY_KEY || generations.is_dropped(identity.rule_set, identity.generation)
        {
            return;
        }
        match expires_at {
            Some(until) if counter.shape == Shape::Block => {
                _ = blocks.insert(key_of(identity), (until, Some(counter.home)))
            }
            Some(_) => live.push((stored::encode(&identity, Vec::new()), counter)),
            None => {}
        }
    })?;
    for (label, StoredCounter { shape, limit, state, .. }) in live {
        let identity = stored::decode(&label)?;
        let blocked_until = blocks.get_mut(&key_of(identity)).map(|(until, unshown)| {
            *unshown = None;
            *until
        });
        visit(Usage {
            identity,
            limit,
            counter: LocalCounter::restore(shape, Some(&state))?,
            blocked_until,
        })?;
    }
    for (label, (until, unshown)) in blocks {
        let Some(home) = unshown else { continue };
        let identity = Identity { home, ..stored::decode(&label)? };
        let counter = LocalCounter::new(Shape::Block);
        visit(Usage { identity, limit: None, counter, blocked_until: Some(until) })?;
    }
    Ok(())
}

/// What a key's block has in common with all its counters.
fn key_of(identity: Identity<'_>) -> Vec<u8> {
    let home = rate_limit_core::rule::Storage::Memory;
    stored::encode(&Identity { shape: Shape::Block, home, ..identity }, Vec::new())
}

/// An entry stands in for its row, and counts what open transactions hold.
fn each_counter(space: &Space, mut visit: impl FnMut(Identity<'_>, StoredCounter)) -> Result<()> {
    let mut seen = HashSet::new();
    for partition in 0..PARTITIONS {
        Entries::lock_one(partition).retain(|entry| {
            if entry.is_current(space)
                && let Ok(identity) = stored::decode(entry.label())
            {
                seen.insert(entry.id());
                visit(identity, entry.snapshot(&identity, &mut Hold::default(), true));
            }
            true
        });
        session::check_for_interrupts();
    }
    counters::for_each(&space.schema, |id: Id, identity, counter| {
        if seen.insert(id) {
            visit(identity, counter);
        }
        Ok(())
    })
}
