//! Comparing fractions exactly.

/// A fraction whose terms are too large to multiply out.
#[derive(Clone, Copy)]
pub(crate) struct Fraction(i128, i128);

impl Fraction {
    pub(crate) fn new(part: i128, whole: i128) -> Self {
        Self(part, whole.max(1))
    }

    pub(crate) fn is_below(self, other: Self) -> bool {
        let product = |a: i128, b: i128| {
            let (low, high) = a.unsigned_abs().carrying_mul(b.unsigned_abs(), 0);
            (high, low)
        };
        product(self.0, other.1) < product(other.0, self.1)
    }
}
