//! What an override does.

use serde::{Deserialize, Serialize};

use crate::amount::Amount;
use crate::policy::{Policy, Shape};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    Ban,
    Exempt,
    Factor(Amount),
    ToLimit(Amount),
    Pause,
}

impl Effect {
    /// As the table of overrides has it.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Ban => "ban",
            Self::Exempt => "exempt",
            Self::Factor(_) | Self::ToLimit(_) => "scale",
            Self::Pause => "pause",
        }
    }

    pub fn scales(self) -> bool {
        matches!(self, Self::Factor(_) | Self::ToLimit(_))
    }

    /// The policy with its limit scaled, and its rate in proportion. The shape stays, and with it
    /// the counter. `None` if there is nothing to scale.
    pub fn scale(self, policy: Policy) -> Option<Policy> {
        let (limit, ratio) = match self {
            _ if policy.shape == Shape::Unlimited => return None,
            Self::ToLimit(limit) => (Some(limit), policy.limit.map(|old| (limit, old))),
            Self::Factor(Amount::ZERO) => (Some(Amount::ZERO), None),
            Self::Factor(factor) => {
                (policy.limit.map(|limit| product(limit, factor)), Some((factor, Amount::ONE)))
            }
            _ => return None,
        };
        // A bucket with no capacity still has to drain what it holds.
        let ratio = ratio.filter(|&(new, old)| new.min(old) > Amount::ZERO);
        let rate = policy.rate.map(|rate| ratio.map_or(rate, |(new, old)| rate.scaled(new, old)));
        Some(Policy { limit, rate, ..policy })
    }
}

/// Rounded down, and no more than the largest amount.
fn product(a: Amount, b: Amount) -> Amount {
    Amount(a.0.saturating_mul(b.0) / Amount::ONE.0).min(Amount::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rate::{MAX_SCALE, Rate};
    use crate::time::{MAX_SPAN, SECOND};

    fn bucket(capacity: Amount, per: i64) -> Policy {
        Policy::new(Shape::TokenBucket, Some(capacity), Rate::new(capacity.into(), per).ok())
    }

    #[test]
    fn a_bucket_refills_in_the_same_time() {
        let (small, large) = (Amount::ONE.times(7), Amount::ONE.times(21));
        for effect in [Effect::Factor(Amount::ONE.times(3)), Effect::ToLimit(large)] {
            assert_eq!(effect.scale(bucket(small, SECOND)), Some(bucket(large, SECOND)));
        }
    }

    #[test]
    fn extremes_stay_within_range() {
        let amounts = [Amount(1), Amount::ONE, Amount(Amount::MAX.0 - 1)];
        for (capacity, per) in amounts.into_iter().flat_map(|it| [(it, 1), (it, MAX_SPAN)]) {
            for effect in
                amounts.into_iter().flat_map(|it| [Effect::Factor(it), Effect::ToLimit(it)])
            {
                let scaled = effect.scale(bucket(capacity, per)).unwrap();
                let rate = scaled.rate.unwrap();
                assert!(scaled.limit.unwrap() <= Amount::MAX);
                assert!(
                    [rate.millionths, rate.micros].iter().all(|it| (1..=MAX_SCALE).contains(it))
                );
            }
        }
    }
}
