//! Allocations: counters that equal what the rows of some tables hold.
//!
//! [`holding`] says what one row holds, and [`changes`] follows a write. [`totals`] sums what all
//! rows hold. Those three know contexts and counters, and no table. [`tracking`] has the tables and
//! their triggers, [`counting`] reads them, and [`rule_edits`] has that done again after an edit.
//! [`fit`] checks the rules against the tables, and [`truncation`] follows a TRUNCATE.
//! [`unconfirmed`] undoes what a hosted database has given back in a commit that failed.

mod carried;
pub mod changes;
pub mod counting;
mod fit;
pub mod holding;
pub mod rule_edits;
mod totals;
pub mod tracking;
pub mod truncation;
pub mod unconfirmed;

pub use carried::move_depth;
