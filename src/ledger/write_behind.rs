//! Saving what no transaction has written, and cleaning up: by the worker, and by backends where
//! there is none.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rate_limit_core::Result;
use rate_limit_core::time::{SECOND, Span};

use super::entries::Entries;
use super::holds::TRANSACTION;
use super::space::{self, Space, Spaces};
use super::table_edits::TableEdits;
use super::{room, save};
use crate::pg::shared::{PARTITIONS, Pin, Table, partition_of};
use crate::pg::{Oid, process, relation, session};
use crate::store::cleanup::{self, Cleanup, Stretch};
use crate::store::{Schema, TableName};

/// The most rows that one transaction writes for others, which bounds how long it keeps a stripe.
const BATCH: usize = 256;
/// How many rows of each table one round of cleanup looks at.
const STRETCH: usize = 2048;
/// Unlogged counters that commits have left to the worker are saved once calls have paused for
/// `QUIET`, and at least every `DEFERRAL`. Until then only a crash could lose them, and that
/// erases their table anyway.
const QUIET: Span = SECOND;
const DEFERRAL: Span = 10 * SECOND;

crate::worker_main!(work);

/// Whether the extension is still the one whose table of rules is `rules`.
fn is_installed(rules: Oid) -> bool {
    Schema::find().is_some_and(|schema| schema.oid(TableName::Rules) == rules)
}

fn work(rules: Oid) -> Result<()> {
    let space = process::transaction(|| {
        space::attach()?;
        room::drop_dead_spaces();
        is_installed(rules).then(Space::current).transpose()
    })?;
    let Some(space) = space else { return Ok(()) };
    let (mut saved_at, mut cleaned_at) = (session::clock(), 0);
    let outcome = space.worker.run(|quiet_for| {
        let pressed = space.pressed.swap(false, Relaxed);
        let everything = pressed || quiet_for >= QUIET || session::has_passed(DEFERRAL, saved_at);
        if space.unsaved.load(SeqCst) {
            save_dirty(&space, everything)?;
        }
        if everything {
            saved_at = session::clock();
        }
        if space.dropped.swap(false, SeqCst) {
            process::transaction(|| room::drop_orphans(&space))?;
        }
        if !session::has_passed(SECOND, cleaned_at) {
            return Ok(false);
        }
        let more = clean_up(&space)?;
        cleaned_at = if more { 0 } else { session::clock() };
        Ok(more)
    });
    // The tables going away under a worker is no fault.
    outcome.or_else(|error| if is_installed(rules) { Err(error) } else { Ok(()) })
}

/// Saves the entries in the queue, or all that are dirty.
fn save_dirty(space: &Rc<Space>, everything: bool) -> Result<()> {
    if everything {
        space.unsaved.store(false, SeqCst);
    }
    for partition in 0..PARTITIONS {
        let mut pins = find_queued(space, partition, usize::MAX);
        if everything {
            pins = find_dirty(space, partition);
        }
        for batch in pins.chunks(BATCH) {
            process::transaction(|| save::dirty(space, batch, true))?;
        }
    }
    Ok(())
}

/// Pins what there is to save in a queue. An entry leaves the queue only once that is done, so a
/// transaction that fails loses none.
fn find_queued(space: &Space, partition: u32, most: usize) -> Vec<Pin<Entries>> {
    let (mut pins, now) = (Vec::new(), session::clock());
    Entries::lock_one(partition).dequeue(|entry| {
        let due = entry.is_in(space) && entry.value.is_dirty() && !entry.is_spent(now);
        pins.extend((due && pins.len() < most).then(|| entry.pin()));
        *entry.fixed == space.key && !due
    });
    pins
}

/// Drops what is not worth saving, and pins the rest of what is dirty.
fn find_dirty(space: &Space, partition: u32) -> Vec<Pin<Entries>> {
    let (mut pins, now) = (Vec::new(), session::clock());
    Entries::lock_one(partition).retain(|entry| {
        if *entry.fixed != space.key || !(entry.value.is_dirty() || entry.value.is_void(space)) {
            return true;
        }
        let keep = !entry.value.is_void(space) && !entry.is_spent(now);
        pins.extend(keep.then(|| entry.pin()));
        keep
    });
    pins
}

/// Surveys the next stretch of a table, by its position in [`cleanup::TABLES`].
fn next_stretch(
    space: &Space,
    cleanup: &Cleanup<'_>,
    table: usize,
    length: usize,
) -> Result<Stretch> {
    let cursors = || Spaces::lock_one(space.pin.partition());
    let after = cursors().get(&space.pin).value[table];
    let stretch = cleanup.survey(cleanup::TABLES[table], after, length)?;
    cursors().get(&space.pin).value[table] = stretch.next;
    Ok(stretch)
}

/// One round of cleanup. Returns whether another is worth it: so dead rows stay a small share.
fn clean_up(space: &Space) -> Result<bool> {
    let cleanup = process::transaction(|| Cleanup::new(&space.schema))?;
    let mut more = false;
    for (position, table) in cleanup::TABLES.into_iter().enumerate() {
        let dead = process::transaction(|| next_stretch(space, &cleanup, position, STRETCH))?.dead;
        more |= dead.len() >= STRETCH / 16;
        for stripe in dead.chunk_by(|&a, &b| partition_of(a) == partition_of(b)) {
            process::transaction(|| cleanup.delete(table, stripe))?;
        }
    }
    Ok(more)
}

/// A committing backend's share of the work of a worker that cannot be had. It waits for no lock,
/// and keeps in step with what is being changed and written.
#[cold]
pub fn stand_in(space: &Rc<Space>) -> Result<()> {
    // After its own edits, this transaction's view of the tables is not what will last.
    if TRANSACTION.with(|open| open.edits != TableEdits::NONE) || !is_installed(space.key.rules) {
        return Ok(());
    }
    // This transaction may hold stripes already, and tables come before those.
    let mut tables = cleanup::TABLES.into_iter().chain([TableName::Generations]);
    if !tables.all(|table| relation::try_lock_for_writing(space.schema.oid(table))) {
        return Ok(());
    }
    session::with_snapshot(|| {
        let most = match space.pressed.swap(false, Relaxed) {
            true => usize::MAX,
            false => BATCH + TRANSACTION.with(|open| open.dirtied),
        };
        let (mut pins, first) = (Vec::new(), session::clock() as u32);
        for partition in (0..PARTITIONS).map(|step| first.wrapping_add(step) % PARTITIONS) {
            pins.extend(find_queued(space, partition, most - pins.len()));
        }
        save::dirty(space, &pins, false)?;
        if space.written.load(Relaxed) < BATCH
            && !session::has_passed(SECOND, space.cleaned_at.load(Relaxed))
        {
            return Ok(());
        }
        space.cleaned_at.store(session::clock(), Relaxed);
        let length = BATCH + 4 * space.written.swap(0, Relaxed);
        let cleanup = Cleanup::new(&space.schema)?;
        for (position, table) in cleanup::TABLES.into_iter().enumerate() {
            cleanup.delete(table, &next_stretch(space, &cleanup, position, length)?.dead)?;
        }
        Ok(())
    })
}

/// Unless a running worker will, saves everything, so that a clean shutdown loses nothing.
pub fn before_exit() -> Result<()> {
    let Some(space) = Space::latest().filter(|_| !session::in_recovery()) else { return Ok(()) };
    // A worker may have been stopped halfway through a round.
    let due = space.worker.resign() || (space.unsaved.load(SeqCst) && !space.worker.is_running());
    if due && process::transaction(|| Ok(is_installed(space.key.rules)))? {
        save_dirty(&space, true)?;
    }
    Ok(())
}
