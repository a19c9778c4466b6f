//! Forgetting all usage of some rules, by giving their counters new names.

use rate_limit_core::quota::{Account, Quota};
use rate_limit_core::rule::Counts;
use rate_limit_core::{Policy, Result, Shape};

use super::edits;
use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, PinnedCounters};
use crate::engine::member::Member;
use crate::engine::{scan, subscriber};
use crate::flush;
use crate::ledger::TRANSACTION;
use crate::pg::{hooks, session};
use crate::store::{Schema, generations};

/// Passes over allocations, which change only with their rows.
pub fn clear(members: &[&Member]) -> Result<()> {
    let members = Vec::from_iter(members.iter().copied().filter(|it| !it.rule.is_allocation()));
    for member in members.iter().filter(|member| member.rule.can_have(Shape::Account)) {
        subscriber::check_lowering(&flush::database()?, member, Clock::current()?)?;
    }
    for member in &members {
        write_outcomes(member)?;
    }
    start_series(&members)?;
    TRANSACTION.with(|open| open.cleared_rules = true);
    Ok(())
}

/// Accounts outlive a clearing, and some may still read what they have carried over from the old
/// counters.
fn write_outcomes(member: &Member) -> Result<()> {
    let (database, clock) = (flush::database()?, Clock::current()?);
    if !member.may_have_accounts(&database, clock)? {
        return Ok(());
    }
    for (key, shape) in scan::retained(&database, member)? {
        session::check_for_interrupts();
        let mut pinned = PinnedCounters::new(Intent::Change)?;
        let usage = Some(pinned.add(member.target(&key, shape), Counts::Commits)?);
        let handle = Some(pinned.add(member.account_target(&key), Counts::Commits)?);
        let mut account = Account { handle, ..Account::default() };
        member.describe_account(&mut account);
        let quota = Quota { policy: &Policy::new(shape, None, None), usage, account: &account };
        pinned.with_locked(|locked| quota.write_outcome(locked, clock.now()))?;
    }
    Ok(())
}

/// Cleanup removes the old counters once this has committed.
pub fn start_series(members: &[&Member]) -> Result<()> {
    for of_set in members.chunk_by(|a, b| a.rule_set == b.rule_set) {
        let rule_set = &of_set[0].rule_set;
        edits::prepare(rule_set)?;
        let rules = of_set.iter().map(|member| member.rule.name.as_str());
        generations::clear_rules(&Schema::current()?, rule_set, rules)?;
        hooks::next_command();
    }
    edits::note_rules_edit()
}
