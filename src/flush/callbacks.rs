//! What happens when a transaction ends.

use std::sync::atomic::Ordering::Relaxed;

use rate_limit_core::{ErrorKind, Result};

use super::{commit_records, jobs, replication, surplus_lines, worker_slots};
use crate::ledger::{SavedBy, TRANSACTION, Transaction};
use crate::pg::hooks::Transactions;
use crate::pg::session;
use crate::shmem::commits;

pub struct Callbacks;

impl Transactions for Callbacks {
    fn before_commit() -> Result<()> {
        let Some(database) = TRANSACTION.with(|open| open.database.clone()) else { return Ok(()) };
        // Does nothing unless this transaction has applied a publisher's changes.
        replication::supersede_entries(&database);
        let (changed, edited_rules) = TRANSACTION.with(|open| {
            let held = open.held.iter().filter(|held| held.saved_by != SavedBy::Nobody);
            (held.count() + open.final_changes, open.edited_rules)
        });
        // A restore edits rules too, and must not find rows that a worker has made from its journal.
        let has_work = changed > 0 || (edited_rules && database.activity.is_in_use.load(Relaxed));
        if !has_work || session::in_recovery() {
            return Ok(());
        }
        let has_worker = worker_slots::request_worker(&database);
        // The worker saves the charges of a transaction that cannot write. One that was made
        // read-only after it had written must still commit its charges with its rows.
        if session::is_read_only() && !session::has_written() {
            surplus_lines::commits_as_subscriber(&database)?;
            return Ok(());
        }
        commit_records::append(&database)?;
        // A worker that is only starting needs no help.
        if !has_worker && database.activity.refused.load(Relaxed) {
            jobs::help(&database, changed);
        }
        Ok(())
    }

    /// No callback says how a prepared transaction ends, so it can leave nothing that depends on that.
    fn before_prepare() -> Result<()> {
        let Some(database) = TRANSACTION.with(|open| open.database.clone()) else { return Ok(()) };
        replication::supersede_entries(&database);
        let refusal = |what: &str| {
            ErrorKind::Unsupported.error(format!("cannot PREPARE a transaction that has {what}"))
        };
        TRANSACTION.with(|open| {
            if open.undo_log.has_new_counters() {
                return Err(refusal("used a rate limit which it has defined or cleared")
                    .hint("Commit the edit of the rules first."));
            }
            if !open.edits.is_empty() || open.held.iter().any(|held| !held.hold.is_empty()) {
                return Err(refusal("changed a rate limit's counter")
                    .hint("Rules that count attempts can be used in prepared transactions."));
            }
            Ok(())
        })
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

    fn after_panic() {
        TRANSACTION.with(|open| *open = Transaction::new());
        commits::end();
    }
}
