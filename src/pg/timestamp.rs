//! Between instants and Postgres's timestamps.

use pgrx::pg_sys;
use rate_limit_core::time::{DAY, Instant, SECOND};

use super::unguarded;

/// Postgres counts from 2000, and we from 1970.
const EPOCH: Instant = 10_957 * DAY;

/// The numbers below 100, as two digits each.
const PAIRS: [[u8; 2]; 100] = {
    let (mut pairs, mut number) = ([[0; 2]; 100], 0);
    while number < 100 {
        pairs[number as usize] = [b'0' + number / 10, b'0' + number % 10];
        number += 1;
    }
    pairs
};

pub(super) fn to_timestamp(instant: Instant) -> pg_sys::TimestampTz {
    instant - EPOCH
}

pub(super) fn from_timestamp(timestamp: pg_sys::TimestampTz) -> Instant {
    timestamp.saturating_add(EPOCH)
}

/// Appends an instant from 1970 to 9999 as `to_jsonb` writes one in UTC.
pub(super) fn append(bytes: &mut Vec<u8>, instant: Instant) {
    let (mut year, mut month, mut day) = (0, 0, 0);
    let (days, micros) = (instant.div_euclid(DAY), instant.rem_euclid(DAY));
    // SAFETY: only computes, and writes the three numbers.
    unsafe {
        unguarded::j2date(
            pg_sys::UNIX_EPOCH_JDATE as i32 + days as i32,
            &mut year,
            &mut month,
            &mut day,
        )
    };
    let (seconds, fraction) = ((micros / SECOND) as u32, (micros % SECOND) as u32);
    let (year, month, day) = (year as u32, month as u32, day as u32);
    let mut text = *b"0000-00-00T00:00:00.000000+00:00";
    let mut put =
        |at: usize, number: u32| text[at..at + 2].copy_from_slice(&PAIRS[number as usize]);
    put(0, year / 100 % 100);
    put(2, year % 100);
    put(5, month);
    put(8, day);
    put(11, seconds / 3600);
    put(14, seconds / 60 % 60);
    put(17, seconds % 60);
    put(20, fraction / 10_000);
    put(22, fraction / 100 % 100);
    put(24, fraction % 100);
    // The fraction has no zeros at its end, and no point if that leaves nothing.
    let end = text[20..26].iter().rposition(|&digit| digit != b'0').map_or(19, |last| 21 + last);
    let start = bytes.len();
    bytes.extend_from_slice(&text);
    bytes.truncate(start + end);
    bytes.extend_from_slice(b"+00:00");
}
