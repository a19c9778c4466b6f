//! Instants and spans, in microseconds.

use crate::error::{Error, Result};

/// Microseconds since the Unix epoch.
pub type Instant = i64;
/// A length of time in microseconds.
pub type Span = i64;

pub const SECOND: Span = 1_000_000;
pub const HOUR: Span = 3600 * SECOND;
pub const DAY: Span = 24 * HOUR;
pub const MAX_SPAN: Span = 36_525 * DAY;

/// The first instant of the year 10000, which ISO 8601 cannot write. It stands for "never".
pub const NEVER: Instant = 253_402_300_800 * SECOND;

/// Checks that a time to decide at leaves room for every window before never.
pub fn plausible(instant: Instant) -> Result<Instant> {
    if !(0..NEVER - 2 * MAX_SPAN).contains(&instant) {
        return Err(Error::invalid("the time is not between the years 1970 and 9799"));
    }
    Ok(instant)
}

/// An instant from wider arithmetic, where all that is too far off is never.
pub(crate) fn instant(micros: i128) -> Instant {
    micros.clamp(0, NEVER.into()) as Instant
}

/// Checks that a duration is positive and within the limit.
pub fn span(micros: i128) -> Result<Span> {
    if micros <= 0 {
        Err(Error::invalid("a duration must be positive"))
    } else if micros > MAX_SPAN.into() {
        Err(too_long())
    } else {
        Ok(micros as Span)
    }
}

pub(crate) fn too_long() -> Error {
    Error::past_limit("a duration may be at most 100 years")
}

/// An SQL interval.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Interval {
    pub months: i32,
    pub days: i32,
    pub micros: i64,
}

impl Interval {
    /// The length of all but the months, with days of 24 hours.
    pub fn fixed_part(self) -> i128 {
        i128::from(self.days) * i128::from(DAY) + i128::from(self.micros)
    }

    /// The interval as a duration, which has no months.
    pub fn span(self) -> Result<Span> {
        match self.months {
            0 => span(self.fixed_part()),
            ..0 => span(-1),
            _ => Err(Error::invalid(
                "months and years vary in length: use a duration such as \"30 days\"",
            )),
        }
    }
}
