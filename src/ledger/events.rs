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
    type Value = Slot;
}

#[derive(Clone, Copy)]
pub struct Event {
    pub at: Instant,
    pub allowed: bool,
    pub shadow: bool,
    pub remaining: Option<Amount>,
}

/// How many bytes are kept of the rule set's name, the rule's name and the key.
const WIDTHS: [usize; 3] = [63, 63, 189];

/// The names lie end to end after the rest, so that short ones touch few cache lines.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Slot {
    pub event: Event,
    pub id: u64,
    lengths: [u8; 3],
    text: [u8; WIDTHS[0] + WIDTHS[1] + WIDTHS[2]],
}

impl Slot {
    fn set_names(&mut self, names: [&str; 3]) {
        let mut start = 0;
        for ((name, width), length) in names.into_iter().zip(WIDTHS).zip(&mut self.lengths) {
            let kept = &name.as_bytes()[..name.floor_char_boundary(width)];
            self.text[start..start + kept.len()].copy_from_slice(kept);
            *length = kept.len() as u8;
            start += kept.len();
        }
    }

    /// The rule set, rule and key; `None` for no text.
    pub fn names(&self) -> [Option<&str>; 3] {
        let mut rest = &self.text[..];
        self.lengths.map(|length| {
            let name = rest.split_off(..length.into())?;
            str::from_utf8(name).ok().filter(|name| !name.is_empty())
        })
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
        let (rule, key) = request.map_or(("", ""), |request| (&request.source.rule, &request.key));
        let remaining = claim.and_then(|claim| decision.verdicts[claim].reading.remaining);
        let event = Event { at: decision.now, allowed, shadow, remaining };
        Space::current().map(|space| put(&space, [rule_set, rule, key], event))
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
pub(super) fn put(space: &Space, names: [&str; 3], event: Event) {
    let number = space.events.fetch_add(1, Relaxed) + 1;
    let id = space.key.id(number % SLOTS);
    let fill = |slot: &mut Slot| {
        if slot.id < number {
            (slot.id, slot.event) = (number, event);
            slot.set_names(names);
        }
    };
    for _ in 0..4 {
        let mut locked = Events::lock_for(id);
        if let Some(slot) = locked.find(id, |_| true) {
            return fill(slot.value);
        }
        let blank = Slot { event, id: 0, lengths: [0; _], text: [0; _] };
        if let Some(slot) = locked.insert(id, space.key, blank, &[]) {
            return fill(slot.value);
        }
        drop(locked);
        if !room::make_some() {
            return;
        }
    }
}

/// Oldest first.
pub fn read() -> Result<Vec<Slot>> {
    let (space, mut events) = (Space::current()?.key, Vec::new());
    Events::for_each(|slot| events.extend((*slot.fixed == space).then_some(*slot.value)));
    events.sort_by_key(|slot| slot.id);
    Ok(events)
}
