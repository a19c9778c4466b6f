//! This process's database: opening it on first use, and leaving it at exit.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::Result;
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::Sequence;

use super::callbacks::Callbacks;
use super::{eviction, jobs, leftovers, worker_slots};
use crate::ledger::{Database, Entries, TRANSACTION};
use crate::pg::relation::Access;
use crate::pg::{Backend, Row, hooks, session};
use crate::shmem::{self, Locking};
use crate::store::{self, Schema, TableName, counters, journal};

static CURRENT: Backend<Option<Rc<Database>>> = Backend::new(None);
static HAS_CALLBACKS: Backend<bool> = Backend::new(false);

pub fn database() -> Result<Rc<Database>> {
    let schema = Schema::current()?;
    let current = CURRENT.with(|current| current.clone());
    current.filter(|database| database.schema == schema).map_or_else(|| open(schema), Ok)
}

fn open(schema: Schema) -> Result<Rc<Database>> {
    shmem::attach()?;
    if !HAS_CALLBACKS.with(|registered| std::mem::replace(registered, true)) {
        hooks::register::<Callbacks>();
        hooks::at_exit(leave);
    }
    if let Some(previous) = CURRENT.with(Option::take) {
        previous.activity.processes.fetch_sub(1, SeqCst);
        drop(previous);
        leftovers::drop_dead_databases();
    }
    let database = Rc::new(eviction::retrying(None, || Database::open(schema))?);
    database.activity.processes.fetch_add(1, SeqCst);
    CURRENT.with(|current| *current = Some(database.clone()));
    Ok(database)
}

/// The last process to leave saves everything, so that a clean shutdown loses nothing.
fn leave() {
    let Some(database) = CURRENT.with(Option::take) else { return };
    if database.activity.processes.fetch_sub(1, SeqCst) == 1 && !session::in_recovery() {
        jobs::save_everything(&database);
        // If the last to leave is the worker, it starts a successor later, once it has given up its
        // slot.
        if database.has_backlog() && database.activity.worker.load(SeqCst) == 0 {
            worker_slots::start_workers();
        }
    }
}

/// Says that this transaction writes a table of counters or the journal by hand, or truncates it.
pub fn note_table_edit(table: TableName, truncates: bool) -> Result<()> {
    let (database, owner) = (database()?, session::subtransaction());
    // This keeps background work off the table, so that neither waits for the other's rows.
    database.schema.open(table, Access::WriteAlone)?;
    let storage =
        if table == TableName::UnloggedCounters { Storage::Unlogged } else { Storage::Logged };
    if truncates && table == TableName::LoggedCounters {
        let journal = database.schema.open(TableName::Journal, Access::WriteAlone)?;
        journal::clear(&journal)?;
    }
    TRANSACTION.with(|transaction| {
        transaction.edits.note(storage, truncates && table != TableName::Journal, owner);
        transaction.join(&database);
    });
    Ok(())
}

/// Says that this transaction is about to apply a publisher's change to a counter's row or record.
pub fn note_arrival(table: TableName, row: Row<'_>, deletes: bool) -> Result<()> {
    let (database, id) = (database()?, store::id(row));
    TRANSACTION.with(|transaction| {
        transaction.arrivals.note(id);
        transaction.join(&database);
    });
    // A row that is being deleted is locked already, and whoever has the stripe may be waiting for it.
    store::stripe(id).share(!deletes);
    if deletes {
        return Ok(());
    }
    let first = if table == TableName::Journal {
        journal::sequence(row)
    } else {
        // An unlogged row of this counter would be read in place of the publisher's.
        let unlogged = database.schema.open(TableName::UnloggedCounters, Access::Write)?;
        if let Some(own) = counters::find(&unlogged, id)? {
            counters::delete(&unlogged, own);
        }
        counters::state(row).map_or(Sequence::MAX, |counter| counter.horizon)
    };
    let is_used_here = Entries::lock_for(id).find(id, |entry| entry.is_in(&database)).is_some();
    if is_used_here { journal::lift_bounds(&database.schema, id, first) } else { Ok(()) }
}

/// Has what an edit of rules leaves behind in shared memory freed after its commit.
pub fn note_rules_edit() -> Result<()> {
    let database = database()?;
    TRANSACTION.with(|transaction| {
        transaction.edited_rules = true;
        transaction.join(&database);
    });
    Ok(())
}
