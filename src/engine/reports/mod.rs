//! What the views and the functions that only read show. None of it changes a counter.

pub mod customer;
pub mod usage;
pub mod views;
