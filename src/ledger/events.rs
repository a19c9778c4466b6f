//! The ring of the latest decisions. Its slots are spread over partitions, so that no one lock is
//! shared by all calls.

use std::sync::atomic::Ordering::Relaxed;

use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Decision, Result};

use super::decide::Batch;
use super::room;
use super::space::{Space, SpaceKey};
use crate::pg::settings::{self, LogEvents};
use crate::pg::shared::Table;

const SLOTS: u64 = 1000;

pub struct Events;

impl Table for Events {
    const NUMBER: usize = 3;
    type Fixed = SpaceKey;
    type Value = Event;
}

#[derive(Clone, Copy)]
pub struct Event {
    pub id: u64,
    pub at: Instant,
    pub rule_set: Clipped<63>,
    pub rule: Clipped<63>,
    pub key: Clipped<189>,
    pub allowed: bool,
    pub shadow: bool,
    pub remaining: Option<Amount>,
}

/// The first `N` bytes of some text, in whole characters.
#[derive(Clone, Copy)]
pub struct Clipped<const N: usize>(u8, [u8; N]);

impl<const N: usize> Clipped<N> {
    fn new(text: &str) -> Self {
        let (length, mut bytes) = (text.floor_char_boundary(N), [0; N]);
        bytes[..length].copy_from_slice(&text.as_bytes()[..length]);
        Self(length as u8, bytes)
    }

    /// `None` for no text.
    pub fn get(&self) -> Option<&str> {
        str::from_utf8(&self.1[..self.0.into()]).ok().filter(|text| !text.is_empty())
    }
}

/// Logs the decision, and each denial that a shadow rule would have made, as the setting says.
pub fn log(rule_set: &str, batch: &Batch<'_>, decision: &Decision) -> Result<()> {
    let setting = settings::log_events();
    if setting == LogEvents::None {
        return Ok(());
    }
    let log = |claim: Option<usize>, allowed: bool, shadow: bool| {
        let request = claim.map(|claim| &batch.requests[claim]);
        let space = Space::current()?;
        put(
            &space,
            Event {
                id: space.events.fetch_add(1, Relaxed) + 1,
                at: decision.now,
                rule_set: Clipped::new(rule_set),
                rule: Clipped::new(request.map_or("", |request| &request.source.rule)),
                key: Clipped::new(request.map_or("", |request| &request.key)),
                allowed,
                shadow,
                remaining: claim.and_then(|claim| decision.verdicts[claim].reading.remaining),
            },
        );
        Ok(())
    };
    if setting == LogEvents::All || !decision.allowed() {
        let first = (!batch.claims.is_empty()).then_some(0);
        log(decision.leading(&batch.claims).or(first), decision.allowed(), false)?;
    }
    let would_deny =
        |&claim: &usize| batch.claims[claim].shadow && decision.verdicts[claim].reason.is_some();
    (0..batch.claims.len()).filter(would_deny).try_for_each(|claim| log(Some(claim), false, true))
}

/// An event is not worth failing or stalling a call for, so it is lost if memory stays full.
fn put(space: &Space, event: Event) {
    let id = space.key.id(event.id % SLOTS);
    for _ in 0..4 {
        let mut locked = Events::lock_for(id);
        if let Some(slot) = locked.find(id, |_| true) {
            if slot.value.id < event.id {
                *slot.value = event;
            }
            return;
        }
        if locked.insert(id, space.key, event, &[]).is_some() {
            return;
        }
        drop(locked);
        if !room::make_some() {
            return;
        }
    }
}

/// Oldest first.
pub fn read() -> Result<Vec<Event>> {
    let (space, mut events) = (Space::current()?.key, Vec::new());
    Events::for_each(|slot| events.extend((*slot.fixed == space).then_some(*slot.value)));
    events.sort_by_key(|event| event.id);
    Ok(events)
}
