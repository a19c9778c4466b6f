//! Getting shared memory onto disk, and freeing it.
//!
//! A commit adds to the journal and does nothing else. All other writing is background work, in
//! [`jobs`]: it only tries locks, skips what is busy, and survives its own errors. A worker does
//! it where one can be had. Otherwise committing backends do, and the last process to leave a
//! database finishes it.

mod callbacks;
mod cleanup;
mod commit_records;
mod current;
mod eviction;
mod jobs;
mod leftovers;
mod outside_edits;
mod replication;
mod save;
mod schedule;
mod surplus;
mod surplus_lines;
mod worker;
mod worker_slots;

pub use current::database;
pub use eviction::{make_some_room, pin, retrying};
pub use outside_edits::{admit_record, admit_row, note_arrival, note_rules_edit, note_table_edit};
pub use worker_slots::request_worker;
