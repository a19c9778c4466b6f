//! Resetting and refunding keys.

use rate_limit_core::host::Context;
use rate_limit_core::{Amount, Counters, Policy, Result, Shape};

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
    let (mut pinned, mut counters) = (PinnedCounters::new(Intent::Change)?, Vec::new());
    for member in members.iter().filter(|member| !member.rule.is_allocation()) {
        let (key, shapes) = key_and_shapes(member)?;
        for shape in shapes.into_iter().chain([Shape::Block]) {
            let handle =
                pinned.add_to_lower(member.target(&key, shape), member.rule.counts(false))?;
            counters.extend(handle.map(|handle| (handle, shape)));
        }
    }
    let clock = Clock::current()?;
    pinned.operate(|locked| {
        let (now, mut cleared) = (clock.now(), 0);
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

/// Gives each rule its cost back, to a quota's credit first.
pub fn refund(rules: &mut [ApplyingRule<'_>]) -> Result<()> {
    let (mut pinned, clock) = (PinnedCounters::new(Intent::Change)?, Clock::current()?);
    let database = pinned.database.clone();
    for rule in &mut *rules {
        rule.set_period(|| clock.now());
        let (member, key, shape) =
            (rule.resolved.member, &rule.resolved.key, rule.claim.policy.shape);
        let counts = member.rule.counts(false);
        if shape.is_quota() {
            member.find_accounts(&database, key, &mut rule.accounts, |it| {
                pinned.add_to_lower(it, counts)
            })?;
        }
        if shape.counted().is_some() {
            rule.usage = pinned.add_to_lower(member.target(key, shape), counts)?;
        }
    }
    pinned.operate(|locked| {
        let (now, mut prepared) = (clock.now(), Vec::new());
        for rule in &*rules {
            let change = (None, Amount(-rule.claim.cost.0));
            prepared.push(rule.accounts.prepare(locked, &rule.claim.policy, change, now)?);
        }
        for (rule, transfer) in rules.iter().zip(prepared) {
            if let Some(usage) = rule.usage {
                locked.with(usage, |counter| {
                    counter.advance(&rule.claim.policy, now);
                    counter.refund(Amount(rule.claim.cost.0 + transfer.credit.0));
                });
            }
            transfer.apply(locked);
        }
        Ok(())
    })
}
