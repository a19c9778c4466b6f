//! Amounts and times for `json!`, as a decision writes them.

use rate_limit_core::Amount;
use rate_limit_core::time::{Instant, NEVER};
use serde_json::Value as Json;

use crate::pg::IsoTime;

/// In units. `json!` by itself would write an amount's millionths.
pub fn number(amount: impl Into<Option<Amount>>) -> Json {
    match amount.into() {
        Some(amount) => Json::Number(amount.to_string().parse().expect("an amount is a number")),
        None => Json::Null,
    }
}

/// ISO 8601 in UTC; null for never.
pub fn time(instant: impl Into<Option<Instant>>) -> Json {
    match instant.into() {
        Some(instant) if instant < NEVER => {
            String::from_utf8_lossy(IsoTime::new(instant).as_bytes()).into()
        }
        _ => Json::Null,
    }
}
