//! The answer to a call.

use crate::applying::{Applying, Reason};
use crate::fraction::Fraction;
use crate::time::Instant;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Decision {
    pub now: Instant,
    /// The first rule that denies, if any does.
    pub failed: Option<usize>,
    pub available_at: Instant,
    /// It is denied whatever its rules would say.
    pub is_banned: bool,
}

impl Decision {
    pub fn banned(now: Instant, until: Instant) -> Self {
        Self { now, failed: None, available_at: until.max(now), is_banned: true }
    }

    pub fn allowed(&self) -> bool {
        self.failed.is_none() && !self.is_banned
    }

    /// Why the call is denied, if it is.
    pub fn reason<T>(&self, rules: &[Applying<T>]) -> Option<Reason> {
        let of_rule = self.failed.and_then(|failed| rules[failed].verdict.reason);
        of_rule.or(self.is_banned.then_some(Reason::Banned))
    }

    /// The rule that speaks for the decision: the failed one, else the enforced one that would
    /// admit the fewest further calls of its cost. Among equals, it is the one with the smallest
    /// share of its limit left.
    pub fn leading<'a, T>(&self, rules: &'a [Applying<T>]) -> Option<&'a Applying<T>> {
        self.failed.map(|failed| &rules[failed]).or_else(|| {
            let limited = rules.iter().filter(|rule| !rule.claim.shadow).filter_map(|rule| {
                let (limit, reading) = (rule.claim.policy.limit?, &rule.verdict.reading);
                // What refills continuously is reported in whole units, but compared exactly.
                let left = reading.remaining?.0.max(limit.0 - reading.used.0);
                let cost = rule.claim.cost.0;
                let calls = if cost == 0 { i128::MAX } else { left / cost };
                Some((rule, calls, Fraction::new(left.min(limit.0), limit.0)))
            });
            let tightest = limited
                .reduce(|a, b| if b.1 < a.1 || (b.1 == a.1 && b.2.is_below(a.2)) { b } else { a });
            tightest.map(|(rule, ..)| rule)
        })
    }
}
