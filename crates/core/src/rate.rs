//! Rates, kept as ratios.

use num_integer::{Integer, div_ceil, gcd};
use serde::{Deserialize, Serialize};

use crate::amount::{Amount, Decimal};
use crate::error::{Error, Result};
use crate::time::Span;

/// The largest denominator that a bucket computes with. It is above the longest span, so every
/// rate with up to six decimals is exact.
pub(crate) const MAX_SCALE: i128 = 1 << 52;

/// `millionths` of a unit in each `micros` microseconds, in lowest terms. Both are positive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub(crate) millionths: i128,
    pub(crate) micros: i128,
}

impl Rate {
    /// Keeps as many decimals of `units` as fit, and rounds down the rest.
    pub fn new(units: Decimal, per: Span) -> Result<Self> {
        let keeping = |decimals: u32| {
            let millionths = units.scaled() / 10i128.pow(Decimal::EXTRA_DECIMALS - decimals);
            let micros = i128::from(per) * 10i128.pow(decimals);
            let (millionths, micros) = lowest_terms(millionths, micros);
            Self { millionths, micros }
        };
        let rate = (1..=Decimal::EXTRA_DECIMALS)
            .rev()
            .map(keeping)
            .find(|rate| rate.millionths.max(rate.micros) <= MAX_SCALE)
            .unwrap_or_else(|| keeping(0));
        match rate.millionths {
            0 => Err(Error::invalid("a rate must be positive")),
            _ => Ok(rate),
        }
    }

    /// This rate times `new / old`, both positive. If that does not fit, it is a little slower.
    pub(crate) fn scaled(self, new: Amount, old: Amount) -> Self {
        let (new, old) = fit(new.0, old.0);
        let (millionths, micros) = fit(self.millionths * new, self.micros * old);
        Self { millionths, micros }
    }

    /// How long `amount` takes, rounded up to the microsecond.
    pub fn time_for(self, amount: Amount) -> i128 {
        div_ceil(amount.0.saturating_mul(self.micros), self.millionths)
    }

    /// How much passes in `span`, rounded down.
    pub fn amount_in(self, span: Span) -> Amount {
        Amount(self.millionths.saturating_mul(span.into()) / self.micros)
    }

    /// The rate as an exact amount, and the smallest multiple of `span` that gives one.
    pub fn in_units(self, span: Span) -> (Amount, i128) {
        let per = self.micros.lcm(&span.into());
        (Amount(self.millionths * (per / self.micros)), per)
    }
}

fn lowest_terms(numerator: i128, denominator: i128) -> (i128, i128) {
    let divisor = gcd(numerator, denominator);
    (numerator / divisor, denominator / divisor)
}

/// A fraction in lowest terms from 1 to [`MAX_SCALE`], rounded down as far as those allow.
fn fit(numerator: i128, denominator: i128) -> (i128, i128) {
    let (numerator, denominator) = lowest_terms(numerator, denominator);
    match div_ceil(numerator.max(denominator), MAX_SCALE) {
        1 => (numerator, denominator),
        excess => lowest_terms((numerator / excess).max(1), div_ceil(denominator, excess)),
    }
}
