//! What a key has used and may use, beyond a plain call: reservations, credit and corrections.

pub mod corrections;
pub mod credit;
pub mod reserving;
pub mod settlement;
