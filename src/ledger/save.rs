//! Writing entries to their rows, within the current transaction.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use rate_limit_core::counter::Hold;
use rate_limit_core::rule::Storage;
use rate_limit_core::{Identity, Result, stored};

use super::entries::Entries;
use super::holds::{Held, TRANSACTION};
use super::space::Space;
use crate::pg::lock::Lock;
use crate::pg::session;
use crate::pg::shared::{Partitions, Pin, Table};
use crate::store::counters::{Writer, stripe};

/// Writes what will be final of this transaction's holds, on the storages that `wanted` chooses.
#[inline(never)]
pub fn held(space: &Rc<Space>, wanted: impl Fn(Storage) -> bool) -> Result<()> {
    let pins: Vec<_> = TRANSACTION.with(|open| {
        let due = |held: &&Held| {
            held.storage != Storage::Memory && wanted(held.storage) && !held.hold.is_empty()
        };
        open.held.iter().filter(due).map(|held| held.pin.clone()).collect()
    });
    if pins.is_empty() {
        return Ok(());
    }
    session::with_snapshot(|| {
        let writer = &mut writer_for(space, &pins);
        let stripes: Partitions = pins.iter().map(Pin::partition).collect();
        stripes.iter().for_each(|stripe| Lock::Stripe(stripe).acquire());
        pins.iter().try_for_each(|pin| write(space, writer, pin))
    })
}

/// Writes dirty entries. With `wait`, they must all be of one stripe; without, those whose stripe
/// is taken are left for later.
pub fn dirty(space: &Rc<Space>, pins: &[Pin<Entries>], wait: bool) -> Result<()> {
    let writer = &mut writer_for(space, pins);
    if let Some(pin) = pins.first().filter(|_| wait) {
        stripe(pin.id()).acquire();
    }
    for pin in pins {
        // What this transaction holds is its commit's to write.
        let held = TRANSACTION.with(|open| open.position(pin).is_some());
        if !held && (wait || stripe(pin.id()).try_acquire()) {
            write(space, writer, pin)?;
        }
    }
    Ok(())
}

fn writer_for<'a>(space: &'a Space, pins: &[Pin<Entries>]) -> Writer<'a> {
    let storages = pins.iter().filter_map(|pin| {
        let home = stored::decode::<Identity<'_>>(pin.label()).ok()?.home;
        Some((home, Entries::lock_one(pin.partition()).get(pin).value.storage))
    });
    Writer::new(&space.schema, storages)
}

/// Writes one row, whose stripe is locked.
fn write(space: &Rc<Space>, writer: &mut Writer<'_>, pin: &Pin<Entries>) -> Result<()> {
    let identity: Identity<'_> = stored::decode(pin.label())?;
    let row = TRANSACTION.with(|open| {
        let mut locked = Entries::lock_one(pin.partition());
        let mut entry = locked.get(pin);
        if !entry.is_in(space) || open.edits.truncated(entry.value.storage) {
            return None;
        }
        if entry.value.is_dirty() {
            open.join(space);
            open.saved.push((pin.clone(), entry.value.version));
        }
        let mut none = Hold::default();
        let hold = match open.position(pin).map(|position| &mut open.held[position]) {
            Some(held) => {
                held.written = true;
                &mut held.hold
            }
            None if entry.value.is_dirty() => &mut none,
            None => return None,
        };
        Some(entry.snapshot(&identity, hold, false))
    });
    let Some(counter) = row else { return Ok(()) };
    session::check_for_interrupts();
    if !space.worker.is_running() {
        space.written.fetch_add(1, Relaxed);
    }
    writer.write(pin.id(), &identity, &counter)
}
