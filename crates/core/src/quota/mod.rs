//! A quota's two counters: its usage and its [account](crate::account).
//!
//! A key with no credit, history, overage, rollover or ids needs only the counter of usage, which has
//! the running period's sum. Once a key has an account, that takes over the sum, and all changes.

mod charging;
mod corrections;
mod credit;
mod forecast;
mod pair;

pub(crate) use charging::AccountCharge;
pub use corrections::{Correction, Transfer, prepare_reset};
pub use credit::KeyQuotas;
pub use pair::{Account, PastPeriod, Periods, Quota, Scaling};
