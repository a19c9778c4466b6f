//! When a denied call would pass, if some of its overrides end before then.
//!
//! At 10:00, a key has used 10 of a daily quota of 40, which is lowered to 10 until 14:00. Under
//! that limit it waits until midnight. But the limit ends first, so the call is tried again without
//! it. It then fits, and is available at 14:00.

use std::collections::BTreeSet;

use rate_limit_core::time::Instant;
use rate_limit_core::{Decision, Result, Shape};

use crate::engine::member::ApplyingRule;
use crate::pg::session;

/// The ends of a call's overrides.
pub(super) struct Endings<'a> {
    pub times: BTreeSet<Instant>,
    /// Works the call out again, under the overrides that outlast a time.
    pub resolve_after: Box<dyn Fn(Instant) -> Result<Later<'a>> + 'a>,
}

/// What a call comes to once some of its overrides have ended.
pub(super) enum Later<'a> {
    BannedUntil(Instant),
    Rules(Vec<ApplyingRule<'a>>),
}

impl<'a> Endings<'a> {
    /// Corrects the `available_at` of a denial, and of its rules. `peek` gives rules the verdicts
    /// that they would have now.
    pub fn correct(
        &self,
        decision: &mut Decision,
        rules: &mut [ApplyingRule<'a>],
        peek: impl Fn(Vec<ApplyingRule<'a>>) -> Result<Vec<ApplyingRule<'a>>>,
    ) {
        for &end in &self.times {
            if end > decision.available_at {
                break;
            }
            session::check_for_interrupts();
            let available_at = (self.resolve_after)(end).and_then(|later| match later {
                Later::BannedUntil(until) => Ok(until),
                Later::Rules(mut later) => {
                    carry_over(rules, &mut later);
                    Ok(take_times(rules, &peek(later)?, end))
                }
            });
            // A rule that is exempt now may need more than the context has. That is an error for
            // a later call, and not for this one.
            let Ok(available_at) = available_at else { break };
            decision.available_at = available_at;
        }
    }
}

fn position(rules: &[ApplyingRule<'_>], wanted: &ApplyingRule<'_>) -> Option<usize> {
    rules.iter().position(|rule| std::ptr::eq(rule.resolved.member, wanted.resolved.member))
}

/// The caller makes no call in between. So none starts a block, a bucket keeps its rate, and idle
/// periods roll over under an override until it ends.
fn carry_over(rules: &[ApplyingRule<'_>], later: &mut [ApplyingRule<'_>]) {
    for rule in later {
        rule.claim.block_for = None;
        let Some(now) = position(rules, rule) else { continue };
        rule.account.scaling = rules[now].account.scaling;
        // A shaper drains at the pace of the clock, whatever its rate.
        if rule.claim.policy.shape != Shape::Shaper {
            rule.claim.policy.rate = rules[now].claim.policy.rate;
        }
    }
}

/// Gives each rule that denies until `end` its later time. Returns when all later rules pass.
fn take_times(rules: &mut [ApplyingRule<'_>], later: &[ApplyingRule<'_>], end: Instant) -> Instant {
    let passes_at = |rule: &ApplyingRule<'_>| match rule.verdict.reason {
        Some(_) => rule.verdict.available_at.max(end),
        None => end,
    };
    let mut all_pass_at = end;
    for rule in later.iter().filter(|rule| !rule.claim.shadow) {
        // A peek shows a block that it has not started, so the counter may lack it.
        let blocked_until = position(rules, rule).and_then(|now| rules[now].verdict.blocked_until);
        all_pass_at = all_pass_at.max(passes_at(rule)).max(blocked_until.unwrap_or(end));
    }
    for rule in rules {
        if rule.verdict.reason.is_some() && rule.verdict.available_at >= end {
            let at = position(later, rule).map_or(end, |index| passes_at(&later[index]));
            let verdict = &mut rule.verdict;
            verdict.available_at = at.max(verdict.blocked_until.unwrap_or(end));
            verdict.refill_at = verdict.refill_at.min(verdict.available_at);
        }
    }
    all_pass_at
}
