//! The tables that outlast shared memory, the locks on their rows, and the worker's process.
//!
//! Whoever writes or deletes a counter's row holds the lock on its stripe until the transaction
//! ends. Tables are locked before stripes, and stripes in ascending order, so there is no cycle.

pub mod cleanup;
pub mod counters;
pub mod generations;
pub mod reservations;
mod schema;
pub mod worker;

pub use schema::{Schema, TableName};
