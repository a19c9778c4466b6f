//! Overrides, exemptions, bans and pauses: finding those of a call, and editing them.
//!
//! They are no part of a compiled rule set, and their edits do not take the catalog's lock.

pub mod edit;
mod lookup;
pub(super) mod moves;
mod search;
mod summary;

pub use lookup::OverrideFinder;
