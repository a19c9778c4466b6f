//! Between instants and Postgres's timestamps.

use std::ops::Range;

use pgrx::pg_sys;
use rate_limit_core::time::{DAY, Instant, SECOND};

use super::unguarded;

/// Postgres counts from 2000, and we from 1970.
const EPOCH: Instant = 10_957 * DAY;

pub(super) fn to_timestamp(instant: Instant) -> pg_sys::TimestampTz {
    instant - EPOCH
}

pub(super) fn from_timestamp(timestamp: pg_sys::TimestampTz) -> Instant {
    timestamp.saturating_add(EPOCH)
}

/// An instant from 1970 to 9999, as `to_jsonb` writes one in UTC. A decision has three for each
/// rule, which is why they are not left to `format!`.
pub struct IsoTime {
    text: [u8; 32],
    length: usize,
}

impl IsoTime {
    const POINT: usize = 19;
    const UTC: &[u8] = b"+00:00";

    pub fn new(instant: Instant) -> Self {
        let julian_day = pg_sys::UNIX_EPOCH_JDATE as i32 + instant.div_euclid(DAY) as i32;
        let (mut year, mut month, mut day) = (0, 0, 0);
        // SAFETY: only computes, and writes the three numbers.
        unsafe { unguarded::j2date(julian_day, &mut year, &mut month, &mut day) };
        let seconds = (instant.rem_euclid(DAY) / SECOND) as u32;

        let mut text = *b"YYYY-MM-DDThh:mm:ss.ffffff+00:00";
        let mut put = |place: Range<usize>, mut number: u32| {
            for digit in text[place].iter_mut().rev() {
                *digit = b'0' + (number % 10) as u8;
                number /= 10;
            }
        };
        put(0..4, year as u32);
        put(5..7, month as u32);
        put(8..10, day as u32);
        put(11..13, seconds / 3600);
        put(14..16, seconds / 60 % 60);
        put(17..19, seconds % 60);
        put(20..26, instant.rem_euclid(SECOND) as u32);

        // The fraction has no zeros at its end, and no point if that leaves nothing.
        let mut end = text.len() - Self::UTC.len();
        while end > Self::POINT && matches!(text[end - 1], b'0' | b'.') {
            end -= 1;
        }
        let length = end + Self::UTC.len();
        text[end..length].copy_from_slice(Self::UTC);
        Self { text, length }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.text[..self.length]
    }
}
