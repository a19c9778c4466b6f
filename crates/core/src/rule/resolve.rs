//! What rules make of a context. Calls, `rl_explain` and `rl_simulate` all come through here.

use super::compiled::Rule;
use super::options::Mode;
use super::periods::Calendar;
use crate::amount::Amount;
use crate::applying::{Applying, Claim};
use crate::error::{Error, Result};
use crate::host::{Context, Host};
use crate::overrides::Overrides;
use crate::quota::Scaling;
use crate::time::Instant;

/// A rule's reading of one context. `M` is a rule with whatever the caller keeps beside it.
pub struct Resolved<'a, H: Host, M> {
    pub member: &'a M,
    pub key: String,
    /// Which case of the policy holds, from 0.
    pub case: usize,
    /// Set if the policy is a calendar quota.
    pub calendar: Option<Calendar<H>>,
}

impl<H: Host> AsRef<Self> for Rule<H> {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl<H: Host, M: AsRef<Rule<H>>> Applying<Resolved<'_, H, M>> {
    /// Puts a calendar quota in the period that holds the time that `now` gives.
    pub fn set_period(&mut self, now: impl FnOnce() -> Instant) {
        if let Some(calendar) = self.resolved.calendar {
            let periods = self.resolved.member.as_ref().last_period.at(calendar, now());
            self.claim.policy.period = Some((periods.current.start, periods.current.end));
            let is_large = self.claim.policy.limit.is_some_and(|limit| self.claim.cost > limit);
            if is_large && calendar.rollover > 0 {
                self.account.later = calendar.periods_after(periods.current.end);
            }
            self.account.periods = Some(periods);
        }
    }
}

/// The rules that apply to a call, in order. `cost` is the call's, which a rule's own replaces.
///
/// `failed` is told of each rule that cannot be worked out. A shadow or paused rule is then skipped.
pub fn resolve<'a, H: Host, M: AsRef<Rule<H>>>(
    members: impl IntoIterator<Item = &'a M>,
    context: &impl Context<H>,
    cost: Amount,
    overrides: &Overrides,
    mut failed: impl FnMut(&'a M, &Error),
) -> Result<Vec<Applying<Resolved<'a, H, M>>>> {
    let members = members.into_iter();
    let mut applying = Vec::with_capacity(members.size_hint().0.min(4));
    for member in members {
        let rule = member.as_ref();
        if !overrides.is_empty() && overrides.exemption(rule).is_some() {
            continue;
        }
        let error = match rule.applies(context) {
            Ok(false) => continue,
            Ok(true) => match resolve_one(member, context, cost, overrides) {
                Ok(resolved) => {
                    applying.push(resolved);
                    continue;
                }
                Err(error) => error,
            },
            Err(error) => error,
        };
        failed(member, &error);
        if rule.mode != Mode::Shadow && overrides.pause(rule).is_none() {
            return Err(error);
        }
    }
    Ok(applying)
}

/// The same for one rule, whatever its `when` and its exemptions.
pub fn resolve_one<'a, H: Host, M: AsRef<Rule<H>>>(
    member: &'a M,
    context: &impl Context<H>,
    cost: Amount,
    overrides: &Overrides,
) -> Result<Applying<Resolved<'a, H, M>>> {
    let rule = member.as_ref();
    let key = rule.key(context)?;
    let (case, (policy, calendar)) = rule.named(|| rule.policy(context))?;
    let cost = rule.named(|| rule.cost.as_ref().map_or(Ok(cost), |own| own.of(context)))?;
    let block_for =
        rule.named(|| rule.block_for.as_ref().map(|span| span.get(context)).transpose())?;
    let claim = Claim { block_for, shadow: rule.mode == Mode::Shadow, ..Claim::new(policy, cost) };
    let mut applying = Applying::new(Resolved { member, key, case, calendar }, claim);
    if overrides.is_empty() {
        return Ok(applying);
    }
    if let Some((by, scaled)) = overrides.scaling(rule, policy) {
        applying.claim.policy = scaled;
        let (plan_limit, follows_from_key) = (policy.limit, rule.key_shows(&by.scope.path));
        applying.account.scaling = Some(Scaling { plan_limit, until: by.until, follows_from_key });
    }
    if overrides.pause(rule).is_some() {
        applying.claim.counts_all = policy.shape.is_quota() && !claim.shadow;
        applying.claim.shadow = true;
    }
    Ok(applying)
}
