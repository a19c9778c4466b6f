//! Between instants and Postgres's timestamps.

use pgrx::pg_sys;
use rate_limit_core::time::{DAY, Instant, SECOND};

use super::backend::Backend;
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

type Text = [u8; 32];

const FIRST_MIDNIGHT: Text = *b"1970-01-01T00:00:00.000000+00:00";

/// The day that was written last, and its start. Most instants of a decision are on one day.
static MIDNIGHT: Backend<(i64, Text)> = Backend::new((0, FIRST_MIDNIGHT));

pub(super) fn to_timestamp(instant: Instant) -> pg_sys::TimestampTz {
    instant - EPOCH
}

pub(super) fn from_timestamp(timestamp: pg_sys::TimestampTz) -> Instant {
    timestamp.saturating_add(EPOCH)
}

/// Appends an instant from 1970 to 9999 as `to_jsonb` writes one in UTC.
pub(super) fn append(bytes: &mut Vec<u8>, instant: Instant) {
    let (day, micros) = (instant.div_euclid(DAY), instant.rem_euclid(DAY));
    let (seconds, fraction) = ((micros / SECOND) as u32, (micros % SECOND) as u32);
    let mut text = MIDNIGHT.with(|midnight| {
        if midnight.0 != day {
            *midnight = (day, midnight_of(day));
        }
        midnight.1
    });
    put(&mut text, [(11, seconds / 3600), (14, seconds / 60 % 60), (17, seconds % 60)]);
    put(&mut text, [(20, fraction / 10_000), (22, fraction / 100 % 100), (24, fraction % 100)]);
    // The fraction has no zeros at its end, and no point if that leaves nothing.
    let end = text[20..26].iter().rposition(|&digit| digit != b'0').map_or(19, |last| 21 + last);
    let start = bytes.len();
    bytes.extend_from_slice(&text);
    bytes.truncate(start + end);
    bytes.extend_from_slice(b"+00:00");
}

/// The start of a day, counted from 1970.
fn midnight_of(day: i64) -> Text {
    let julian_day = pg_sys::UNIX_EPOCH_JDATE as i32 + day as i32;
    let (mut year, mut month, mut day) = (0, 0, 0);
    // SAFETY: only computes, and writes the three numbers.
    unsafe { unguarded::j2date(julian_day, &mut year, &mut month, &mut day) };
    let (year, mut text) = (year as u32, FIRST_MIDNIGHT);
    put(&mut text, [(0, year / 100 % 100), (2, year % 100), (5, month as u32), (8, day as u32)]);
    text
}

/// Writes each number below 100 at its place.
fn put<const N: usize>(text: &mut Text, numbers: [(usize, u32); N]) {
    for (at, number) in numbers {
        text[at..at + 2].copy_from_slice(&PAIRS[number as usize]);
    }
}
