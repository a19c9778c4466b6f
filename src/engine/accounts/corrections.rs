//! Resetting and refunding keys.

use rate_limit_core::host::Context;
use rate_limit_core::quota::{self, Account, Quota};
use rate_limit_core::rule::Resolved;
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Applying, Counters, Handle, Policy, Result, Shape};
use serde_json::json;

use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, LockedCounters, PinnedCounters};
use crate::engine::member::{ApplyingRule, Member};
use crate::engine::reports::customer;
use crate::engine::subscriber;
use crate::pg::{JsonbBuf, Postgres, session};

/// Clears the usage and the block of the context's key in each rule. Returns how many counters
/// and blocks had anything to clear.
pub fn reset(members: &[&Member], context: &impl Context<Postgres>) -> Result<i64> {
    reset_with(members, context, |member| {
        Ok((member.rule.key(context)?, member.rule.shapes(context)?))
    })
}

/// The same for a key as it is stored.
pub fn reset_key(members: &[&Member], key: &str, context: &impl Context<Postgres>) -> Result<i64> {
    reset_with(members, context, |member| {
        Ok((key.to_owned(), customer::shapes(member, key, context)?))
    })
}

/// Ends a key's block, and leaves its usage. Returns whether there was one.
pub fn unblock(member: &Member, key: &str) -> Result<bool> {
    let no_context = JsonbBuf::from_value(&json!({}))?;
    Ok(reset_with(&[member], &no_context.get(), |_| Ok((key.to_owned(), Vec::new())))? > 0)
}

/// One of a key's counters, and for a quota its account.
struct Pinned {
    policy: Policy,
    usage: Option<Handle>,
    account: Account,
}

impl Pinned {
    fn quota(&self) -> Quota<'_> {
        Quota { policy: &self.policy, usage: self.usage, account: &self.account }
    }
}

fn reset_with(
    members: &[&Member],
    context: &impl Context<Postgres>,
    key_and_shapes: impl Fn(&Member) -> Result<(String, Vec<Shape>)>,
) -> Result<i64> {
    let clock = Clock::current()?;
    loop {
        let (mut pinned, mut counters) = (PinnedCounters::new(Intent::Change)?, Vec::new());
        for member in members.iter().filter(|member| !member.rule.is_allocation()) {
            let ((key, shapes), counts) = (key_and_shapes(member)?, member.rule.counts(false));
            let mut of_quotas = Account::default();
            if shapes.iter().any(|shape| shape.is_quota()) {
                pin_account(&mut pinned, member, &key, &mut of_quotas, clock)?;
            }
            for shape in shapes.into_iter().chain([Shape::Block]) {
                let (policy, mut account) = (Policy::new(shape, None, None), Account::default());
                if shape.is_quota() && of_quotas.handle.is_some() {
                    let (periods, has_sum) =
                        member.periods_of(&key, shape, context, clock.now())?;
                    account = Account { periods, ..of_quotas.clone() };
                    // The sum stays where it is, so only the account will know of the reset.
                    if has_sum {
                        member.keep_accounts(account.period(&policy), counts, clock)?;
                    }
                }
                let usage = pinned.add_to_lower(member.target(&key, shape), counts)?;
                counters.push(Pinned { policy, usage, account });
            }
        }
        let cleared = pinned.with_locked(|locked| {
            if counters.iter().any(|counter| locked.may_lack_account(counter.quota())) {
                return Ok(None);
            }
            reset_locked(locked, &counters, clock.now()).map(Some)
        })?;
        if let Some(cleared) = cleared {
            return Ok(cleared);
        }
        session::check_for_interrupts();
    }
}

fn reset_locked(locked: &mut LockedCounters<'_>, counters: &[Pinned], now: Instant) -> Result<i64> {
    let (mut cleared, mut plain, mut transfers) = (0, Vec::new(), Vec::new());
    for counter in counters {
        match counter.quota().prepare_reset(locked, now)? {
            Some(used) => cleared += i64::from(used > Amount::ZERO),
            None => plain.extend(counter.usage.map(|usage| (usage, counter.policy))),
        }
    }
    let mut accounts: Vec<_> = counters.iter().filter_map(|it| it.account.handle).collect();
    accounts.dedup();
    for account in accounts {
        transfers.push(quota::prepare_reset(locked, account, now)?);
    }
    for transfer in transfers {
        transfer.apply(locked);
    }
    for (usage, policy) in plain {
        locked.with(usage, |counter| {
            counter.advance(&policy, now);
            cleared += i64::from(counter.read(&policy, now).used > Amount::ZERO);
            counter.reset();
        });
    }
    Ok(cleared)
}

/// Gives each rule its cost back, newest charges first.
pub fn refund(rules: &mut [ApplyingRule<'_>]) -> Result<()> {
    let clock = Clock::current()?;
    loop {
        let mut pinned = PinnedCounters::new(Intent::Change)?;
        for rule in &mut *rules {
            rule.set_period(|| clock.now());
            let Applying { resolved: Resolved { member, key, .. }, claim, account, usage, .. } =
                rule;
            let (shape, counts) = (claim.policy.shape, member.rule.counts(false));
            if shape.is_quota() {
                pin_account(&mut pinned, member, key, account, clock)?;
            }
            if account.handle.is_some() {
                member.keep_accounts(account.period(&claim.policy), counts, clock)?;
            }
            if shape.counted().is_some() {
                *usage = pinned.add_to_lower(member.target(key, shape), counts)?;
            }
        }
        let is_done = pinned.with_locked(|locked| {
            if rules.iter().any(|rule| locked.may_lack_account(rule.quota())) {
                return Ok(false);
            }
            refund_locked(locked, rules, clock.now()).map(|()| true)
        })?;
        if is_done {
            return Ok(());
        }
        session::check_for_interrupts();
    }
}

fn refund_locked(
    locked: &mut LockedCounters<'_>,
    rules: &[ApplyingRule<'_>],
    now: Instant,
) -> Result<()> {
    let mut transfers = Vec::new();
    for rule in rules {
        transfers.push(rule.quota().prepare_refund(locked, rule.claim.cost, now)?);
    }
    for (rule, transfer) in rules.iter().zip(transfers) {
        if let Some(transfer) = transfer {
            transfer.apply(locked);
        } else if let Some(usage) = rule.usage {
            locked.with(usage, |counter| {
                counter.advance(&rule.claim.policy, now);
                counter.refund(rule.claim.cost);
            });
        }
    }
    Ok(())
}

fn pin_account(
    pinned: &mut PinnedCounters,
    member: &Member,
    key: &str,
    account: &mut Account,
    clock: Clock,
) -> Result<()> {
    subscriber::check_lowering(&pinned.database, member, clock)?;
    account.handle = None;
    if member.may_have_accounts(&pinned.database, clock)? {
        member.describe_account(account);
        let fate = member.account_fate(member.rule.counts(false));
        account.handle = pinned.add_to_lower(member.account_target(key), fate)?;
    }
    Ok(())
}
