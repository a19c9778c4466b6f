//! Reading and making values of type numeric.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Datum};
use rate_limit_core::Amount;
use rate_limit_core::host::Found;

use super::builtin::call;
use super::varlena::{self, payload};

// The header of the short form, from numeric.c. Tables have it on disk, so it cannot change.
const FORM: u16 = 0xC000;
const SHORT: u16 = 0x8000;
const NEGATIVE: u16 = 0x2000;
const DISPLAY_SCALE: u16 = 0x1F80;
const NEGATIVE_WEIGHT: u16 = 0x0040;
const WEIGHT: u16 = 0x003F;
const BASE: i64 = 10_000;

/// A numeric in the current memory context.
pub(super) fn make(amount: Amount) -> Datum {
    let mut bytes = Vec::new();
    append(&mut bytes, amount);
    varlena::palloc(&bytes[pg_sys::VARHDRSZ..])
}

/// Appends a numeric as Postgres would store it, with its four-byte header and no trailing zeros.
pub(super) fn append(bytes: &mut Vec<u8>, amount: Amount) {
    const PLACES: usize = 12;
    let size = amount.0.unsigned_abs();
    // Nearly all fit 64 bits, and 128 are slow to divide.
    let (mut whole, millionths) = match u64::try_from(size) {
        Ok(size) => ((size / 1_000_000).into(), (size % 1_000_000) as u32),
        Err(_) => (size / 1_000_000, (size % 1_000_000) as u32),
    };
    let mut digits = [0u16; PLACES];
    [digits[PLACES - 2], digits[PLACES - 1]] =
        [millionths / 100, millionths % 100 * 100].map(|digit| digit as u16);
    let mut first = PLACES - 2;
    while whole > 0 {
        first -= 1;
        (whole, digits[first]) = match u64::try_from(whole) {
            Ok(whole) => ((whole / BASE as u64).into(), (whole % BASE as u64) as u16),
            Err(_) => (whole / BASE as u128, (whole % BASE as u128) as u16),
        };
    }
    let end = digits.iter().rposition(|&digit| digit != 0).map_or(first, |last| last + 1);
    first += usize::from(end > first && digits[first] == 0);
    let weight = if end > first { PLACES as i16 - 3 - first as i16 } else { 0 };
    let decimals = match millionths {
        0 => 0,
        _ => 6 - (1..6).take_while(|&zeros| millionths % 10u32.pow(zeros) == 0).count() as u16,
    };
    let sign = if amount.0 < 0 { NEGATIVE } else { 0 };
    let header = SHORT
        | sign
        | decimals << DISPLAY_SCALE.trailing_zeros()
        | weight as u16 & (NEGATIVE_WEIGHT | WEIGHT);
    let mut length = 0u32;
    // SAFETY: writes the one word of a header.
    unsafe { pgrx::set_varsize_4b((&raw mut length).cast(), 6 + 2 * (end - first) as i32) };
    bytes.extend_from_slice(&length.to_ne_bytes());
    bytes.extend_from_slice(&header.to_ne_bytes());
    digits[first..end].iter().for_each(|digit| bytes.extend_from_slice(&digit.to_ne_bytes()));
}

/// # Safety
/// `datum` must be a numeric.
pub(super) unsafe fn read(datum: Datum) -> Found<'static> {
    // SAFETY: a numeric is a varlena.
    match integer(unsafe { payload(datum) }) {
        Some(integer) => Found::Integer(integer),
        // SAFETY: as the caller promises.
        None => Found::Number(unsafe { text(datum) }.into()),
    }
}

/// The value, if it is written with no decimals and fits. Most keys and costs are.
fn integer(numeric: &[u8]) -> Option<i64> {
    let (&header, digits) = numeric.as_chunks().0.split_first()?;
    let header = u16::from_ne_bytes(header);
    if header & (FORM | DISPLAY_SCALE | NEGATIVE_WEIGHT) != SHORT {
        return None;
    }
    // Zeros at the end are not stored.
    let digit = |place: usize| digits.get(place).map_or(0, |&digit| i16::from_ne_bytes(digit));
    let size = (0..usize::from(header & WEIGHT) + 1)
        .try_fold(0i64, |size, place| size.checked_mul(BASE)?.checked_add(digit(place).into()))?;
    Some(if header & NEGATIVE == 0 { size } else { -size })
}

/// # Safety
/// `datum` must be a numeric.
unsafe fn text(datum: Datum) -> String {
    // SAFETY: `numeric_out` returns a C string of ASCII.
    unsafe { CStr::from_ptr(call(pg_sys::numeric_out, [datum]).cast_mut_ptr()) }
        .to_string_lossy()
        .into_owned()
}
