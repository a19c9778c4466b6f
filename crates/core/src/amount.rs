//! Exact numbers: decimals as users write them, and amounts in millionths.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, quoted};

const MILLION: i128 = 1_000_000;

/// A limit, cost or usage, in millionths of a unit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Amount(pub i128);

impl Amount {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(MILLION);
    pub const MAX: Self = Self(10i128.pow(21));
    /// The most debt that a counter may run up: ten times the largest amount. Times any span or
    /// scale, this still fits an `i128`.
    pub(crate) const MAX_USAGE: i128 = 10i128.pow(22);

    /// Whether a stored limit or cost is one that can be computed with.
    pub(crate) fn is_sound(self) -> bool {
        (0..=Self::MAX_USAGE).contains(&self.0)
    }

    pub fn times(self, factor: i64) -> Self {
        Self(self.0 * i128::from(factor))
    }

    /// The number of units, if there is no fraction.
    pub fn as_integer(self) -> Option<i64> {
        let millionths = i64::try_from(self.0).ok()?;
        (millionths % MILLION as i64 == 0).then_some(millionths / MILLION as i64)
    }

    pub(crate) fn whole_units(self) -> Self {
        Self(self.0 - self.0 % MILLION)
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(units) = self.as_integer() {
            return f.write_str(itoa::Buffer::new().format(units));
        }
        let sign = if self.0 < 0 { "-" } else { "" };
        let (whole, fraction) = (self.0.abs() / MILLION, self.0.abs() % MILLION);
        match fraction {
            0 => write!(f, "{sign}{whole}"),
            _ => write!(f, "{sign}{whole}.{}", format!("{fraction:06}").trim_end_matches('0')),
        }
    }
}

/// A number from 0 to 10^15, to 18 decimals.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Decimal {
    scaled: i128,
    /// The next twelve decimals, rounded up.
    finer: i128,
}

impl Decimal {
    const DECIMALS: i64 = 18;
    const MAX: i128 = 10i128.pow(33);
    /// How many decimals there are beyond an [`Amount`]'s.
    pub(crate) const EXTRA_DECIMALS: u32 = 12;
    const PER_MILLIONTH: i128 = 10i128.pow(Self::EXTRA_DECIMALS);

    /// For limits, which must never grow by rounding.
    pub fn floor(self) -> Amount {
        Amount(self.scaled / Self::PER_MILLIONTH)
    }

    pub fn ceil(self) -> Amount {
        let floor = self.floor().0;
        Amount(floor + i128::from(self.finer > 0 || floor * Self::PER_MILLIONTH != self.scaled))
    }

    /// For costs, which must never shrink by rounding. But a float is seldom exactly the decimal
    /// that it stands for, so an excess of up to 10^-15 of the number is dropped.
    pub fn to_cost(self) -> Amount {
        // Both are in units of 10^-30.
        let excess = self.scaled % Self::PER_MILLIONTH * Self::PER_MILLIONTH + self.finer;
        let tolerance = (self.scaled / 1000).min(Self::PER_MILLIONTH.pow(2) / 2);
        if excess <= tolerance { self.floor() } else { self.ceil() }
    }

    pub(crate) fn scaled(self) -> i128 {
        self.scaled
    }
}

impl From<Amount> for Decimal {
    fn from(amount: Amount) -> Self {
        Self { scaled: amount.0 * Self::PER_MILLIONTH, finer: 0 }
    }
}

/// The parts of a number in decimal or scientific notation.
pub(crate) struct Notation<'a> {
    negative: bool,
    whole: &'a str,
    fraction: &'a str,
    exponent: i32,
}

impl<'a> Notation<'a> {
    pub(crate) fn of(text: &'a str) -> Option<Self> {
        let text = text.trim();
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (digits, exponent) = match unsigned.split_once(['e', 'E']) {
            Some((digits, exponent)) => (digits, exponent.parse().ok()?),
            None => (unsigned, 0),
        };
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let notation = Self { negative: text.starts_with('-'), whole, fraction, exponent };
        let well_formed = notation.digits().all(|digit| digit.is_ascii_digit());
        (well_formed && whole.len() + fraction.len() > 0).then_some(notation)
    }

    fn digits(&self) -> impl Iterator<Item = u8> {
        self.whole.bytes().chain(self.fraction.bytes())
    }
}

impl FromStr for Decimal {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let notation = Notation::of(text)
            .ok_or_else(|| Error::invalid(format!("{} is not a number", quoted(text))))?;
        if notation.negative && notation.digits().any(|digit| digit != b'0') {
            return Err(Error::invalid(format!("{} is negative", quoted(text))));
        }
        let too_large = || Error::past_limit(format!("{} is more than 10^15", quoted(text)));
        let (mut value, mut truncated) = (Self { scaled: 0, finer: 0 }, false);
        let mut power = notation.whole.len() as i64 + i64::from(notation.exponent) + Self::DECIMALS;
        for digit in notation.digits() {
            power -= 1;
            match power {
                _ if digit == b'0' => {}
                ..-12 => truncated = true,
                -12..0 => value.finer += i128::from(digit - b'0') * 10i128.pow((power + 12) as u32),
                0..=33 => value.scaled += i128::from(digit - b'0') * 10i128.pow(power as u32),
                _ => return Err(too_large()),
            }
        }
        value.finer += i128::from(truncated);
        if value.scaled + i128::from(value.finer > 0) > Self::MAX {
            return Err(too_large());
        }
        Ok(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn costs_round_up_and_limits_down() {
        for (text, floor, ceil) in [
            ("1", "1", "1"),
            (" +2.50 ", "2.5", "2.5"),
            ("-0.0", "0", "0"),
            (".5e3", "500", "500"),
            ("0.0000011", "0.000001", "0.000002"),
            ("1e-300", "0", "0.000001"),
            ("1e15", "1000000000000000", "1000000000000000"),
        ] {
            let value: Decimal = text.parse().unwrap();
            assert_eq!(value.floor().to_string(), floor, "{text}");
            assert_eq!(value.ceil().to_string(), ceil, "{text}");
        }
    }

    #[test]
    fn refuses_what_is_no_amount() {
        let kind = |text: &str| text.parse::<Decimal>().unwrap_err().kind;
        for text in ["", ".", "1,000", "NaN", "Infinity", "-1", "-1e-30", "1e", "0x10", "1.2.3"] {
            assert_eq!(kind(text), ErrorKind::Invalid, "{text}");
        }
        for text in ["1000000000000000.000001", "1e16", "9e999999"] {
            assert_eq!(kind(text), ErrorKind::PastLimit, "{text}");
        }
    }
}
