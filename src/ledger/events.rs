//! The latest decisions, in a ring for each rule set. A ring's slots are spread over partitions and
//! its head is atomic, so that no one lock is shared by all calls.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Id, Reason, Result};
use rustc_hash::FxBuildHasher;

use super::database::SharedDatabase;
use crate::pg::Backend;
use crate::shmem::{Locking, Pin};
use crate::store::DatabaseKey;
use crate::{shareable, shared_table};

const SLOTS: u64 = 1000;
/// A denial's hint is in one group, which is a cache line.
const GROUPS: usize = 256;
const TAG_BITS: u32 = 16;
/// How many rings a backend keeps pinned.
const RINGS_AT_HAND: usize = 32;

struct Events;

shared_table!(Events, number: 3, fixed: DatabaseKey, value: LoggedEvent);

/// A ring's label is the name of its rule set.
struct Rings;

shared_table!(Rings, number: 5, fixed: Ring, value: ());

static AT_HAND: Backend<Vec<Pin<Rings>>> = Backend::new(Vec::new());

shareable! {
    struct Ring {
        database: DatabaseKey,
        /// The position of the newest slot. Positions start at 1 and never repeat.
        head: AtomicU64,
        /// Where recent denials are: a position, and below it a tag from the denial's digest.
        hints: [[AtomicU64; 8]; GROUPS],
    }
}

shareable! {
    #[derive(Clone, Copy)]
    pub struct Event {
        pub remaining: Option<Amount>,
        pub cost: Option<Amount>,
        pub at: Instant,
        /// `None` if the call is allowed.
        pub reason: Option<Reason>,
        pub shadow: bool,
    }
}

/// How many bytes are kept of the rule set's name, the rule's name and the key.
const WIDTHS: [usize; 3] = [63, 63, 189];

shareable! {
    /// The names lie end to end after the rest, so that short ones touch few cache lines.
    #[derive(Clone, Copy)]
    pub struct LoggedEvent {
        /// The latest of the events that share the slot, and its number.
        pub event: Event,
        pub id: u64,
        /// When the earliest of them was.
        pub first_at: Instant,
        /// How many share it. With none, the slot is free.
        pub count: u64,
        /// Of all that makes two denials the same, the whole of a long key included.
        digest: u64,
        /// Some name has been cut short.
        pub is_cut: bool,
        /// Of the whole key, if that has been cut.
        pub key_digest: Option<Id>,
        lengths: [u8; 3],
        text: [u8; WIDTHS[0] + WIDTHS[1] + WIDTHS[2]],
    }
}

fn cut(names: [&str; 3]) -> [&str; 3] {
    std::array::from_fn(|n| &names[n][..names[n].floor_char_boundary(WIDTHS[n])])
}

impl LoggedEvent {
    fn blank(event: Event) -> Self {
        Self {
            event,
            id: 0,
            first_at: event.at,
            count: 0,
            digest: 0,
            is_cut: false,
            key_digest: None,
            lengths: [0; _],
            text: [0; _],
        }
    }

    fn set_names(&mut self, names: [&str; 3]) {
        let (kept, mut start) = (cut(names), 0);
        self.is_cut = kept.map(str::len) != names.map(str::len);
        for (name, length) in kept.into_iter().zip(&mut self.lengths) {
            self.text[start..start + name.len()].copy_from_slice(name.as_bytes());
            *length = name.len() as u8;
            start += name.len();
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

/// Runs `body` on the ring of a rule set, which is made if need be.
fn with_ring<T>(
    database: DatabaseKey,
    rule_set: &str,
    body: impl FnOnce(&Pin<Rings>) -> Result<T>,
) -> Result<T> {
    AT_HAND.with(|rings| {
        let is_own = |ring: &&Pin<Rings>| {
            ring.fixed().database == database && ring.label() == rule_set.as_bytes()
        };
        if let Some(ring) = rings.iter().find(is_own) {
            return body(ring);
        }
        let ring = pin_ring(database, rule_set)?;
        let result = body(&ring);
        rings.truncate(RINGS_AT_HAND - 1);
        rings.insert(0, ring);
        result
    })
}

fn pin_ring(database: DatabaseKey, rule_set: &str) -> Result<Pin<Rings>> {
    let id = Id::of(&[&database.to_bits().to_ne_bytes(), rule_set.as_bytes()].concat());
    let mut locked = Rings::lock_for(id);
    if let Some(ring) = locked.find(id, |_| true) {
        return Ok(ring.pin());
    }
    let hints = [const { [const { AtomicU64::new(0) }; _] }; _];
    let ring = Ring { database, head: 0.into(), hints };
    Ok(locked.insert(id, ring, (), rule_set.as_bytes(), database.share())?.pin())
}

fn slot_id(ring: &Pin<Rings>, position: u64) -> Id {
    Id((u128::from_ne_bytes(ring.id().0) ^ u128::from(position % SLOTS)).to_ne_bytes())
}

/// `names` are the rule set, the rule and the key.
pub fn put(database: &SharedDatabase, names: [&str; 3], event: Event) -> Result<()> {
    let number = database.events.fetch_add(1, Relaxed) + 1;
    let digest = FxBuildHasher.hash_one((names, event.reason.map(|it| it as u8), event.shadow));
    let tag = digest >> (u64::BITS - TAG_BITS);
    with_ring(database.key, names[0], |ring| {
        let Ring { head, hints, .. } = ring.fixed();
        let hints = event.reason.map_or(&[][..], |_| &hints[digest as usize % GROUPS]);
        let own = hints.iter().find(|hint| hint.load(Relaxed) % (1 << TAG_BITS) == tag);
        let (mut count, mut first_at, mut moved_from) = (1, event.at, None);
        if let Some(position) = own.map(|hint| hint.load(Relaxed) >> TAG_BITS) {
            let id = slot_id(ring, position);
            let mut locked = Events::lock_for(id);
            if let Some(slot) = locked.find(id, |slot| slot.value.digest == digest) {
                let slot = slot.value;
                slot.first_at = slot.first_at.min(event.at);
                // One that the head is about to reach moves, so a key that is still denied stays.
                if head.load(Relaxed).saturating_sub(position) < SLOTS / 2 {
                    slot.count += 1;
                    if slot.id < number {
                        (slot.id, slot.event) = (number, event);
                    }
                    return Ok(());
                }
                count += std::mem::take(&mut slot.count);
                (first_at, moved_from) = (slot.first_at, Some(id));
            }
        }
        let position = head.fetch_add(1, Relaxed) + 1;
        let key_digest = (names[2].len() > WIDTHS[2]).then(|| Id::of(names[2].as_bytes()));
        let fill = |slot: &mut LoggedEvent| {
            (slot.id, slot.event, slot.count, slot.digest) = (number, event, count, digest);
            (slot.first_at, slot.key_digest) = (first_at, key_digest);
            slot.set_names(names);
        };
        let id = slot_id(ring, position);
        let mut locked = Events::lock_for(id);
        let filled = match locked.find(id, |_| true) {
            Some(slot) => Ok(slot),
            None => locked.insert(
                id,
                database.key,
                LoggedEvent::blank(event),
                &[],
                database.key.share(),
            ),
        }
        .map(|slot| fill(slot.value));
        drop(locked);
        if let (Err(_), Some(old)) = (&filled, moved_from)
            && let Some(slot) = Events::lock_for(old).find(old, |it| it.value.digest == digest)
        {
            slot.value.count += count - 1;
        }
        filled?;
        if let Some(hint) = own.or_else(|| hints.iter().min_by_key(|hint| hint.load(Relaxed))) {
            hint.store(position << TAG_BITS | tag, Relaxed);
        }
        Ok(())
    })
}

/// Oldest first. Denials that have missed each other's hint, as in a race, are joined here.
pub fn read(database: DatabaseKey) -> Vec<LoggedEvent> {
    let mut slots = Vec::new();
    Events::for_each(|slot| {
        slots.extend((*slot.fixed == database && slot.value.count > 0).then_some(*slot.value))
    });
    slots.sort_by_key(|slot| slot.id);
    let (mut events, mut denials) = (Vec::<LoggedEvent>::new(), HashMap::<_, usize>::new());
    for slot in slots.iter().rev() {
        match slot.event.reason.map(|_| denials.entry((slot.digest, slot.names()))) {
            Some(Entry::Occupied(later)) => {
                let later = &mut events[*later.get()];
                later.count += slot.count;
                later.first_at = later.first_at.min(slot.first_at);
            }
            Some(Entry::Vacant(latest)) => {
                latest.insert(events.len());
                events.push(*slot);
            }
            None => events.push(*slot),
        }
    }
    events.reverse();
    events
}

/// Removes events that [`read`] has given, and every other with the same names and outcome.
pub fn erase(database: DatabaseKey, events: &[LoggedEvent]) {
    let digests: std::collections::HashSet<_> = events.iter().map(|slot| slot.digest).collect();
    Events::retain(|slot| *slot.fixed != database || !digests.contains(&slot.value.digest));
}

/// Drops the events of the databases that `chosen` picks. Returns how many entries that frees.
pub fn drop_all(chosen: impl Fn(&DatabaseKey) -> bool) -> usize {
    AT_HAND.with(Vec::clear);
    Events::retain(|slot| !chosen(slot.fixed)) + Rings::retain(|ring| !chosen(&ring.fixed.database))
}
