//! Resetting and refunding keys.

use rate_limit_core::host::Context;
use rate_limit_core::{Amount, Counters, Policy, Result, Shape, quota};

use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, PinnedCounters};
use crate::engine::member::{ApplyingRule, Member};
use crate::engine::reports::customer;
use crate::pg::Postgres;

/// Clears the usage and the block of the context's key in each rule. Returns how many counters
/// and blocks had anything to clear.
pub fn reset(members: &[&Member], context: &impl Context<Postgres>) -> Result<i64> {
    reset_with(members, |member| Ok((member.rule.key(context)?, member.rule.shapes(context)?)))
}

/// The same for a key as it is stored.
pub fn reset_key(members: &[&Member], key: &str, context: &impl Context<Postgres>) -> Result<i64> {
    reset_with(members, |member| Ok((key.to_owned(), customer::shapes(member, key, context)?)))
}

/// Ends a key's block, and leaves its usage. Returns whether there was one.
pub fn unblock(member: &Member, key: &str) -> Result<bool> {
    Ok(reset_with(&[member], |_| Ok((key.to_owned(), Vec::new())))? > 0)
}

fn reset_with(
    members: &[&Member],
    key_and_shapes: impl Fn(&Member) -> Result<(String, Vec<Shape>)>,
) -> Result<i64> {
    let (mut pinned, clock) = (PinnedCounters::new(Intent::Change)?, Clock::current()?);
    let (database, mut counters, mut accounts) = (pinned.database.clone(), Vec::new(), Vec::new());
    for member in members.iter().filter(|member| !member.rule.is_allocation()) {
        let ((key, shapes), counts) = (key_and_shapes(member)?, member.rule.counts(false));
        if shapes.iter().any(|shape| shape.is_quota())
            && member.may_have_accounts(&database, clock)?
        {
            let counts = member.account_counts(counts);
            accounts.extend(pinned.add_to_lower(member.account_target(&key), counts)?);
        }
        for shape in shapes.into_iter().chain([Shape::Block]) {
            let handle = pinned.add_to_lower(member.target(&key, shape), counts)?;
            counters.extend(handle.map(|handle| (handle, shape)));
        }
    }
    pinned.with_locked(|locked| {
        let (now, mut cleared, mut transfers) = (clock.now(), 0, Vec::new());
        for &account in &accounts {
            transfers.push(quota::prepare_reset(locked, account, now)?);
        }
        for transfer in transfers {
            transfer.apply(locked);
        }
        for &(handle, shape) in &counters {
            locked.with(handle, |counter| {
                let policy = Policy::new(shape, None, None);
                counter.advance(&policy, now);
                cleared += i64::from(counter.read(&policy, now).used > Amount::ZERO);
                counter.reset();
            });
        }
        Ok(cleared)
    })
}

/// Gives each rule its cost back, newest charges first.
pub fn refund(rules: &mut [ApplyingRule<'_>]) -> Result<()> {
    let (mut pinned, clock) = (PinnedCounters::new(Intent::Change)?, Clock::current()?);
    let database = pinned.database.clone();
    for rule in &mut *rules {
        rule.set_period(|| clock.now());
        let (member, key, shape) =
            (rule.resolved.member, &rule.resolved.key, rule.claim.policy.shape);
        let counts = member.rule.counts(false);
        if shape.is_quota() && member.may_have_accounts(&database, clock)? {
            member.describe_account(&mut rule.account);
            let counts = member.account_counts(counts);
            rule.account.handle = pinned.add_to_lower(member.account_target(key), counts)?;
        }
        if shape.counted().is_some() {
            rule.usage = pinned.add_to_lower(member.target(key, shape), counts)?;
        }
    }
    pinned.with_locked(|locked| {
        let (now, mut transfers) = (clock.now(), Vec::new());
        for rule in &*rules {
            transfers.push(rule.quota().prepare_refund(locked, rule.claim.cost, now)?);
        }
        for (rule, transfer) in rules.iter().zip(transfers) {
            transfer.apply(locked);
            if let Some(usage) = rule.usage {
                locked.with(usage, |counter| {
                    counter.advance(&rule.claim.policy, now);
                    counter.refund(rule.claim.cost);
                });
            }
        }
        Ok(())
    })
}
