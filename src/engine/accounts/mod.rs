//! What a key has used and may use, beyond a plain call: reservations, events, credit and corrections.

pub mod corrections;
pub mod credit;
mod event_rows;
pub mod events;
mod pinned_charge;
pub mod reserving;
pub mod settlement;
