//! Arithmetic on `i128` that takes one instruction for values that fit 64 bits, as nearly all do.

use num_integer::Integer;

/// Keeps the long way out of its callers' code.
#[cold]
#[inline(never)]
pub(crate) fn slowly(work: impl FnOnce() -> i128) -> i128 {
    work()
}

/// The product, saturating.
pub(crate) fn times(a: i128, b: i128) -> i128 {
    if let (Ok(a), Ok(b)) = (i64::try_from(a), i64::try_from(b)) {
        return i128::from(a) * i128::from(b);
    }
    slowly(|| a.saturating_mul(b))
}

/// The quotient, rounded up.
pub(crate) fn div_ceil(a: i128, b: i128) -> i128 {
    if let (Ok(a), Ok(b)) = (u64::try_from(a), u64::try_from(b)) {
        return a.div_ceil(b).into();
    }
    slowly(|| Integer::div_ceil(&a, &b))
}

/// The quotient, rounded toward zero.
pub(crate) fn div(a: i128, b: i128) -> i128 {
    if let (Ok(a), Ok(b)) = (u64::try_from(a), u64::try_from(b)) {
        return (a / b).into();
    }
    slowly(|| a / b)
}

/// The greatest common divisor.
pub(crate) fn gcd(a: i128, b: i128) -> i128 {
    if let (Ok(a), Ok(b)) = (u64::try_from(a), u64::try_from(b)) {
        return a.gcd(&b).into();
    }
    slowly(|| a.gcd(&b))
}

/// The remainder, with the sign of `a`.
pub(crate) fn rem(a: i128, b: u64) -> i128 {
    if let Ok(a) = u64::try_from(a) {
        return (a % b).into();
    }
    slowly(|| a % i128::from(b))
}

/// A fraction whose terms are too large to multiply out.
#[derive(Clone, Copy)]
pub(crate) struct Share(i128, i128);

impl Share {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_plain_arithmetic_on_both_sides_of_64_bits() {
        let edges = [0, 1_000_000, 1 << 32, 1 << 63, 1 << 64, 1 << 100, i128::MAX - 1];
        let values = edges.map(|edge| [edge - 1, edge, edge + 1, -edge, -edge - 1]).concat();
        for &a in &values {
            assert_eq!(rem(a, 1_000_000), a % 1_000_000, "{a}");
            for &b in &values {
                assert_eq!(times(a, b), a.saturating_mul(b), "{a} {b}");
                assert!(b == 0 || div(a, b) == a / b, "{a} {b}");
                assert_eq!(gcd(a, b), a.gcd(&b), "{a} {b}");
                assert!(b <= 0 || div_ceil(a, b) == Integer::div_ceil(&a, &b), "{a} {b}");
            }
        }
    }
}
