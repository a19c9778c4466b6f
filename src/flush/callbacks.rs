//! What happens when a transaction ends.

use std::sync::atomic::Ordering::Relaxed;

use rate_limit_core::rule::Storage;
use rate_limit_core::{ErrorKind, Result};

use super::{jobs, journal, worker_slots};
use crate::ledger::{TRANSACTION, Transaction};
use crate::pg::hooks::Transactions;
use crate::pg::session;
use crate::shmem::commits;

pub struct Callbacks;

impl Transactions for Callbacks {
    fn before_commit() -> Result<()> {
        let changed = TRANSACTION.with(|open| {
            let held = |storage| open.held.iter().filter(|held| held.storage == storage).count();
            let logged = held(Storage::Logged);
            let entries = logged + held(Storage::Unlogged) + open.attempts.0;
            let is_idle = entries == 0 && !open.edited_rules;
            Some((open.database.clone().filter(|_| !is_idle)?, entries, logged > 0))
        });
        let Some((database, entries, has_logged)) = changed else { return Ok(()) };
        // A restore edits rules too, and must not find rows that a worker has made from its journal.
        let is_in_use = database.activity.is_in_use.load(Relaxed);
        if session::in_recovery() || (entries == 0 && !is_in_use) {
            return Ok(());
        }
        let has_worker = worker_slots::request_worker(&database);
        // The worker saves the charges of a transaction that cannot write.
        if session::is_read_only() && !session::has_written() {
            return Ok(());
        }
        if has_logged {
            journal::append(&database)?;
        }
        if !has_worker && database.activity.refused.load(Relaxed) {
            jobs::help(&database, entries);
        }
        Ok(())
    }

    /// No callback says how a prepared transaction ends.
    fn before_prepare() -> Result<()> {
        let holds = |open: &mut Transaction| {
            !open.edits.is_empty() || open.held.iter().any(|held| !held.hold.is_empty())
        };
        match TRANSACTION.with(holds) {
            true => Err(ErrorKind::Unsupported
                .error("cannot PREPARE a transaction that has changed a rate limit's counter")
                .hint("Rules that count attempts can be used in prepared transactions.")),
            false => Ok(()),
        }
    }

    fn commit() {
        TRANSACTION.with(Transaction::commit);
    }

    fn abort() {
        TRANSACTION.with(Transaction::abort);
    }

    fn commit_subtransaction(child: u32, parent: u32) {
        TRANSACTION.with(|open| open.commit_subtransaction(child, parent));
    }

    fn abort_subtransaction(child: u32) {
        TRANSACTION.with(|open| open.abort_subtransaction(child));
    }

    fn recover() {
        TRANSACTION.with(|open| *open = Transaction::new());
        commits::end();
    }
}
