//! The tables that outlast shared memory, and the locks on their rows.
//!
//! Whoever writes or deletes a counter's row, or deletes its journal records, holds the lock on its
//! stripe until the transaction ends. That lock is only ever tried, never waited for, but by
//! `rl_forget` and by a subscription, which shares the stripe of whatever it applies. Adding to the
//! journal needs no stripe.

pub mod cleanup;
mod clearings;
mod columns;
pub mod counters;
mod database_key;
pub mod generations;
pub mod give_backs;
pub mod journal;
pub mod override_ids;
pub mod overrides;
pub mod reservations;
mod rule_identity;
pub mod rules;
mod schema;
pub mod storages;

pub use columns::{FIRST_ID, STATE, id, stripe, with_identity};
pub use database_key::DatabaseKey;
pub use rule_identity::{RuleIdentity, Series, SetName};
pub use schema::{Schema, TableName};
