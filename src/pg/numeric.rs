//! Reading and making values of type numeric.

use std::ffi::CStr;

use pgrx::pg_sys::{self, Datum};
use rate_limit_core::Amount;
use rate_limit_core::host::Found;
use rate_limit_core::rule::limits;
use smallvec::SmallVec;

use super::builtin::call;
use super::varlena::{self, payload};

// The header, from numeric.c. Tables have it on disk, so it cannot change.
const FORM: u16 = 0xC000;
const SHORT: u16 = 0x8000;
const NAN_OR_INFINITY: u16 = 0xC000;
// The short form has everything in its first word.
const NEGATIVE: u16 = 0x2000;
const DISPLAY_SCALE: u16 = 0x1F80;
const NEGATIVE_WEIGHT: u16 = 0x0040;
const WEIGHT: u16 = 0x003F;
// The long form has its weight in a second word.
const LONG_DISPLAY_SCALE: u16 = 0x3FFF;

/// Each word after the header is one digit in this base. The weight is the first one's power.
const BASE: u16 = 10_000;
const DECIMALS_PER_DIGIT: usize = 4;
/// The most digits that an amount has.
const MAX_DIGITS: usize = 12;
const MAX_BYTES: usize = pg_sys::VARHDRSZ + 2 * (1 + MAX_DIGITS);

/// A numeric in the current memory context.
pub(super) fn make(amount: Amount) -> Datum {
    varlena::palloc(&encode(amount)[pg_sys::VARHDRSZ..])
}

/// A numeric as Postgres would store it, with its four-byte header and no trailing zeros.
pub(super) fn encode(amount: Amount) -> SmallVec<[u8; MAX_BYTES]> {
    let (size, one) = (amount.0.unsigned_abs(), Amount::ONE.0.unsigned_abs());
    let (mut whole, millionths) = (size / one, (size % one) as u32);

    // The digits, last first. Two of them hold the six decimals.
    let mut digits = [0; MAX_DIGITS];
    digits[0] = (millionths % 100 * 100) as u16;
    digits[1] = (millionths / 100) as u16;
    let mut count = 2;
    while whole > 0 {
        digits[count] = (whole % u128::from(BASE)) as u16;
        whole /= u128::from(BASE);
        count += 1;
    }
    // Zeros at either end are not stored.
    while count > 0 && digits[count - 1] == 0 {
        count -= 1;
    }
    let stored = digits[..count].iter().skip_while(|&&digit| digit == 0).count();

    let weight = if count == 0 { 0 } else { count as i16 - 3 };
    let sign = if amount.0 < 0 { NEGATIVE } else { 0 };
    let header = SHORT
        | sign
        | decimals(millionths) << DISPLAY_SCALE.trailing_zeros()
        | weight as u16 & (NEGATIVE_WEIGHT | WEIGHT);

    let (mut bytes, length) = ([0; MAX_BYTES], pg_sys::VARHDRSZ + 2 * (1 + stored));
    let (start, words) = bytes.split_at_mut(pg_sys::VARHDRSZ);
    start.copy_from_slice(&varlena::header(length));
    let (words, _) = words.as_chunks_mut();
    words[0] = header.to_ne_bytes();
    for place in 0..stored {
        words[1 + place] = digits[count - 1 - place].to_ne_bytes();
    }
    SmallVec::from_buf_and_len(bytes, length)
}

/// How many decimals a fraction takes to write.
fn decimals(mut millionths: u32) -> u16 {
    let mut decimals = 0;
    while millionths > 0 {
        millionths = millionths % 100_000 * 10;
        decimals += 1;
    }
    decimals
}

/// # Safety
/// `datum` must be a numeric.
pub(super) unsafe fn read(datum: Datum) -> Found<'static> {
    // SAFETY: a numeric is a varlena.
    let (words, _) = unsafe { payload(datum) }.as_chunks();
    if let Some(integer) = integer(words) {
        return Found::Integer(integer);
    }
    // Only the long form can have too many digits, and it is not written out to find that it has.
    if let Some(digits) = digits_of_long_form(words)
        && let Err(error) = limits::check_digits(digits)
    {
        return Found::Unreadable(error);
    }
    // SAFETY: as the caller promises.
    Found::Number(unsafe { text(datum) }.into())
}

/// The value, if it is written with no decimals and fits. Most keys and costs are.
fn integer(words: &[[u8; 2]]) -> Option<i64> {
    let (&header, digits) = words.split_first()?;
    let header = u16::from_ne_bytes(header);
    if header & (FORM | DISPLAY_SCALE | NEGATIVE_WEIGHT) != SHORT {
        return None;
    }
    let mut size = 0i64;
    for place in 0..=usize::from(header & WEIGHT) {
        // Zeros at the end are not stored.
        let digit = digits.get(place).map_or(0, |&digit| i16::from_ne_bytes(digit));
        size = size.checked_mul(BASE.into())?.checked_add(digit.into())?;
    }
    Some(if header & NEGATIVE == 0 { size } else { -size })
}

/// How many decimal digits it is written with, not counting a lone 0 before the point.
fn digits_of_long_form(words: &[[u8; 2]]) -> Option<usize> {
    let word = |at: usize| words.get(at).map_or(0, |&word| u16::from_ne_bytes(word));
    if matches!(word(0) & FORM, SHORT | NAN_OR_INFINITY) {
        return None;
    }
    let before_point = match (usize::try_from(word(1) as i16), word(2).checked_ilog10()) {
        (Ok(weight), Some(power)) => weight * DECIMALS_PER_DIGIT + power as usize + 1,
        _ => 0,
    };
    Some(before_point + usize::from(word(0) & LONG_DISPLAY_SCALE))
}

/// # Safety
/// `datum` must be a numeric.
pub(super) unsafe fn text(datum: Datum) -> String {
    // SAFETY: `numeric_out` returns a new C string of ASCII.
    unsafe {
        let digits = call(pg_sys::numeric_out, [datum]).cast_mut_ptr();
        let text = CStr::from_ptr(digits).to_string_lossy().into_owned();
        pg_sys::pfree(digits.cast());
        text
    }
}
