//! Calendar periods: which one holds a given instant.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::host::Host;
use crate::time::{self, DAY, HOUR, Instant, Interval, Span};

/// Stored and hashed by position, as part of a [`crate::Shape`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Period {
    /// Hours on the wall clock, so that 24 of them are a day however long it is.
    Hours(u32),
    Months(u32),
}

impl Period {
    pub(crate) fn new(interval: Interval) -> Result<Self> {
        let uneven = || Error::invalid("a period is whole hours, days, weeks, months or years");
        match (interval.months, interval.fixed_part()) {
            (0, micros) => match time::span(micros)? {
                span if span % HOUR == 0 => Ok(Self::Hours((span / HOUR) as u32)),
                _ => Err(uneven()),
            },
            (months @ 1..=1200, 0) => Ok(Self::Months(months as u32)),
            (1201.., 0) => Err(time::too_long()),
            _ => Err(uneven()),
        }
    }

    pub(crate) fn mean_length(self) -> Span {
        match self {
            Self::Hours(hours) => Span::from(hours) * HOUR,
            Self::Months(months) => Span::from(months) * (DAY * 146_097 / 4800),
        }
    }

    /// Where the cycle starts without an anchor: at the epoch, or on the Monday after it.
    fn origin(self) -> Instant {
        match self {
            Self::Hours(hours) if hours % (7 * 24) == 0 => 4 * DAY,
            _ => 0,
        }
    }

    /// The start and end of the period that holds `now`.
    pub(crate) fn around<H: Host>(
        self,
        now: Instant,
        zone: H::Zone,
        anchor: Option<Anchor>,
    ) -> (Instant, Instant) {
        let origin = match anchor {
            Some(Anchor::At(instant)) => H::wall_clock(zone, instant),
            Some(Anchor::WallClock(wall_clock)) => wall_clock,
            None => self.origin(),
        };
        let since_origin = H::wall_clock(zone, now) - origin;
        if self == Self::Hours(1) {
            // The hour that is repeated when summer time ends is a period of its own.
            let start = now - since_origin.rem_euclid(HOUR);
            return (start, start + HOUR);
        }
        // Each start is reckoned from the origin, so a short month does not shift the next.
        let start = |n: i64| {
            H::instant(
                zone,
                match self {
                    Self::Hours(_) => origin + n * self.mean_length(),
                    Self::Months(months) => H::add_months(origin, n as i32 * months as i32),
                },
            )
        };
        let mut n = since_origin.div_euclid(self.mean_length());
        let mut period = (start(n), start(n + 1));
        while now < period.0 {
            n -= 1;
            period = (start(n), period.0);
        }
        while now >= period.1 {
            n += 1;
            period = (period.1, start(n + 1));
        }
        period
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, unit) = match *self {
            Self::Hours(hours) if hours % 24 == 0 => (hours / 24, "day"),
            Self::Hours(hours) => (hours, "hour"),
            Self::Months(months) => (months, "month"),
        };
        write!(f, "{count} {unit}{}", if count == 1 { "" } else { "s" })
    }
}

/// The start of one of a quota's periods.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Anchor {
    At(Instant),
    /// Written without an offset, so it is a time in the quota's own zone.
    WallClock(Instant),
}
