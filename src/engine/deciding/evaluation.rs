//! Deciding a call on its counters.

use std::rc::Rc;

use rate_limit_core::local::LocalCounters;
use rate_limit_core::rule::{Counts, Mode, Storage};
use rate_limit_core::time::Instant;
use rate_limit_core::{
    Act, Amount, Applying, Call, Counters, Decision, Error, Handle, Reason, Result, Shape,
    conclude, decide, needs_account,
};

use super::ban::Ban;
use super::endings::Endings;
use super::recording;
use crate::engine::account_lookup::require_account;
use crate::engine::clock::Clock;
use crate::engine::counters::{
    Intent, LockedCounters, PinnedCounters, not_on_standby, unless_full,
};
use crate::engine::member::ApplyingRule;
use crate::engine::shortfall::Shortfall;
use crate::engine::statistics::Statistics;
use crate::flush;
use crate::ledger::stats::Outcome;
use crate::ledger::{Database, Fate, Target};
use crate::pg::session;

/// A call's applying rules, in order. Each has its verdict once the call has been decided.
pub struct Evaluation<'a> {
    rule_set: &'a str,
    pub(super) statistics: Option<&'a Statistics>,
    pub rules: Vec<ApplyingRule<'a>>,
    /// A denial raises an error which ends a whole HTTP request.
    pub for_request: bool,
    /// The call is a tracked table's, and so may charge allocations.
    pub for_tracked_row: bool,
    /// A rollback gives every charge back, whatever its rule counts.
    pub follows_transaction: bool,
    /// Set if the call is for something that happened earlier.
    pub happened_at: Option<Instant>,
    pub ban: Option<Ban<'a>>,
    /// Set if any of the call's overrides has an end.
    pub(super) endings: Option<Endings<'a>>,
}

/// What comes of one try at a decision.
enum Try {
    Decided(Decision),
    /// The counters that were found for the call may not be all.
    Outdated,
    /// A quota's sum will not do for this charge.
    NeedsAccount {
        rule: usize,
    },
    /// A calendar quota's counter is at a time outside the period that was worked out for its rule.
    /// The calendar is Postgres's, so it cannot be asked under a lock.
    WrongPeriod {
        rule: usize,
        at: Instant,
    },
}

impl<'a> Evaluation<'a> {
    pub(super) fn new(rule_set: &'a str, rules: Vec<ApplyingRule<'a>>) -> Self {
        Self {
            rule_set,
            statistics: None,
            rules,
            for_request: false,
            for_tracked_row: false,
            follows_transaction: false,
            happened_at: None,
            ban: None,
            endings: None,
        }
    }

    pub fn counts(&self, rule: &ApplyingRule<'_>) -> Counts {
        match rule.claim.policy.shape.held_by() {
            // A rollback takes away whatever could give a slot back.
            Some(_) => Counts::Commits,
            None if self.follows_transaction => Counts::Commits,
            None => rule.resolved.member.rule.counts(self.for_request),
        }
    }

    /// Decides, and has the statistics and events tell of it.
    pub fn decide(&mut self, call: Call, clock: Clock) -> Result<Decision> {
        let decision =
            self.reach_decision(call, clock).map(|it| self.allow_for_endings(it, call, clock));
        // Statistics and events are of admissions, and a peek or an `rl_charge` asks for none.
        if call.act != Act::Consume {
            return decision;
        }
        if let (Err(_), Some(statistics)) = (&decision, self.statistics) {
            statistics.count(Outcome::Error);
        }
        let decision = decision?;
        self.announce_blocks(decision.now)?;
        if !call.waits_for(&decision) {
            recording::count(self.statistics, &self.rules, &decision);
            recording::log(self.rule_set, &self.rules, self.ban.as_ref(), &decision)?;
        }
        Ok(decision)
    }

    fn reach_decision(&mut self, call: Call, clock: Clock) -> Result<Decision> {
        // What `rl_charge` is told of has already happened, so no ban stops it, as no block does.
        if let Some(Ban { until, .. }) = self.ban
            && call.act != Act::Charge
        {
            self.rules.clear();
            return Ok(Decision::banned(clock.now(), until));
        }
        for rule in &mut self.rules {
            if call.act != Act::Peek && !self.for_tracked_row {
                rule.resolved.member.rule.refuse_allocation()?;
            }
            let name = &rule.resolved.member.rule.name;
            call.check_can_release(&rule.claim).map_err(|error| error.in_rule(name))?;
            place_in_time(rule, self.happened_at, || clock.now())?;
            // Others still see the old sum, and an account can start from only one.
            let is_quota = rule.claim.policy.shape.is_quota();
            if is_quota && call.act != Act::Peek && rule.resolved.member.clearer().is_some() {
                require_account(rule, clock)?;
            }
        }
        if call.act == Act::Peek { self.peek(call, clock) } else { self.decide_live(call, clock) }
    }

    fn peek(&mut self, call: Call, clock: Clock) -> Result<Decision> {
        let mut shortfalls = Vec::new();
        for (index, Applying { resolved, .. }) in self.rules.iter().enumerate() {
            shortfalls.extend(Shortfall::begin(resolved.member, &resolved.key)?.zip(Some(index)));
        }
        let mut decision = if session::in_recovery() || self.reads_publishers_account(clock)? {
            self.decide_on_copies(call, clock)?
        } else {
            self.decide_live(call, clock)?
        };
        for (shortfall, index) in shortfalls {
            shortfall.add_to_verdict(&mut self.rules[index], decision.now)?;
            decision = conclude(&self.rules, decision.now);
        }
        Ok(decision)
    }

    /// A subscriber keeps no entry of an account, so that none is out of date at the cutover.
    fn reads_publishers_account(&self, clock: Clock) -> Result<bool> {
        let database = flush::database()?;
        if !database.schema.is_subscriber() {
            return Ok(false);
        }
        for rule in self.rules.iter().filter(|rule| rule.claim.policy.shape.is_quota()) {
            if rule.resolved.member.may_have_accounts(&database, clock)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn decide_live(&mut self, call: Call, clock: Clock) -> Result<Decision> {
        loop {
            if let Some(decision) = self.decide_on_entries(call, clock)? {
                return Ok(decision);
            }
        }
    }

    /// A denied call may pass sooner, or later, than today's limits say, if an override is to end.
    fn allow_for_endings(&mut self, mut decision: Decision, call: Call, clock: Clock) -> Decision {
        if !decision.allowed()
            && let Some(endings) = &self.endings
        {
            let peek = Call { act: Act::Peek, wait_until: None, ..call };
            endings.correct(&mut decision, &mut self.rules, |rules| {
                let mut later =
                    Self { for_request: self.for_request, ..Self::new(self.rule_set, rules) };
                later.reach_decision(peek, clock)?;
                Ok(later.rules)
            });
        }
        decision
    }

    /// Pins the counters, locks them, reads the clock and decides. `None` if a quota may have got its
    /// first accounts meanwhile, which would miss this call, or has them and is in another period.
    fn decide_on_entries(&mut self, call: Call, clock: Clock) -> Result<Option<Decision>> {
        let intent = if call.act == Act::Peek { Intent::Read } else { Intent::Change };
        let mut pinned = PinnedCounters::new(intent)?;
        let database = pinned.database.clone();
        self.find_counters(&database, clock, |target, fate| pinned.add(target, fate))?;
        if intent == Intent::Change {
            self.announce_accounts(call, clock)?;
        }
        let for_request = self.for_request;
        // Whether a row has an attempt cannot be told once a publisher has replaced that row.
        let journals_attempts = call.reserving.is_some() && !database.schema.is_subscriber();
        self.until_decided(call, clock, |rules| {
            pinned.with_locked(|locked| {
                if rules.iter().any(|rule| locked.may_lack_account(rule.quota())) {
                    return Ok(Try::Outdated);
                }
                let tried = try_once(rules, locked, call, clock.now())?;
                if let Try::Decided(decision) = &tried {
                    note_for_reports(rules, locked, call, decision);
                    if journals_attempts {
                        journal_attempts(rules, locked, for_request);
                    }
                    if call.act == Act::Charge {
                        locked.log_debts();
                    }
                }
                Ok(tried)
            })
        })
    }

    /// A standby keeps no entry of a counter that is in a table, since replay changes the rows.
    fn decide_on_copies(&mut self, call: Call, clock: Clock) -> Result<Decision> {
        let (database, mut copies) = (flush::database()?, LocalCounters::default());
        self.find_counters(&database, clock, |target, _| match target.placement.storage {
            Storage::Unlogged if session::in_recovery() => Err(not_on_standby(&target)),
            _ => Ok(copies.add(target.copy(&database)?)),
        })?;
        let decision = self
            .until_decided(call, clock, |rules| try_once(rules, &mut copies, call, clock.now()))?;
        Ok(decision.expect("copies are never outdated"))
    }

    /// Gives each rule its counters, which `find` pins or copies.
    fn find_counters(
        &mut self,
        database: &Rc<Database>,
        clock: Clock,
        mut find: impl FnMut(Target<'_>, Fate) -> Result<Handle>,
    ) -> Result<()> {
        for index in 0..self.rules.len() {
            let counts = self.counts(&self.rules[index]);
            let rule = &mut self.rules[index];
            let (member, key, shape) =
                (rule.resolved.member, &rule.resolved.key, rule.claim.policy.shape);
            (rule.account.handle, rule.block) = (None, None);
            rule.account.may_start = shape.is_quota() && !session::in_recovery();
            if shape.is_quota() && member.may_have_accounts(database, clock)? {
                member.describe_account(&mut rule.account);
                rule.account.handle =
                    Some(find(member.account_target(key), member.account_fate(counts))?);
            }
            if let Some(shape) = shape.counted() {
                rule.usage = Some(find(member.target(key, shape), counts.into())?);
            }
            if rule.claim.block_for.is_some() || member.may_block(database, clock)? {
                rule.block = Some(find(member.target(key, Shape::Block), counts.into())?);
            }
        }
        Ok(())
    }

    fn until_decided(
        &mut self,
        call: Call,
        clock: Clock,
        mut try_once: impl FnMut(&mut [ApplyingRule<'a>]) -> Result<Try>,
    ) -> Result<Option<Decision>> {
        loop {
            match try_once(&mut self.rules)? {
                Try::Decided(decision) => return Ok(Some(decision)),
                Try::Outdated => return Ok(None),
                Try::NeedsAccount { rule } => {
                    let Applying { resolved, account, claim, .. } = &mut self.rules[rule];
                    (account.is_required, account.may_start) = (true, false);
                    let period = account.period(&claim.policy);
                    unless_full(resolved.member.announce_accounts(period, clock))?;
                }
                Try::WrongPeriod { rule, at } => {
                    place_in_time(&mut self.rules[rule], self.happened_at, || at)?;
                    // Its accounts have been announced only for the other period.
                    if call.act != Act::Peek && self.rules[rule].account.handle.is_some() {
                        session::check_for_interrupts();
                        return Ok(None);
                    }
                }
            }
            session::check_for_interrupts();
        }
    }

    /// Tells all calls to look for the rule's accounts, even after an edit has taken `keep`,
    /// `overage` or `rollover` away. That must come before the first is charged.
    fn announce_accounts(&self, call: Call, clock: Clock) -> Result<()> {
        for rule in self.rules.iter().filter(|rule| rule.account.handle.is_some()) {
            let (member, period) = (rule.resolved.member, rule.account.period(&rule.claim.policy));
            // A charge that can be given back is journaled even if it is an attempt.
            let counts = if call.reserving.is_some() { Counts::Commits } else { self.counts(rule) };
            member.keep_accounts(period, counts, clock)?;
        }
        Ok(())
    }

    /// Tells all calls to look for the blocks that this one has started, even after an edit has
    /// taken `block_for` away.
    fn announce_blocks(&self, now: Instant) -> Result<()> {
        for Applying { resolved, verdict, .. } in &self.rules {
            if let (Some(Reason::Limit), Some(until)) = (verdict.reason, verdict.blocked_until) {
                unless_full(resolved.member.announce_block(now, until))?;
            }
        }
        Ok(())
    }
}

/// Puts a calendar quota in the period that holds the time that `now` gives. What happened in the
/// period before is charged there. What another rule would have forgotten costs it nothing.
fn place_in_time(
    rule: &mut ApplyingRule<'_>,
    happened_at: Option<Instant>,
    now: impl Fn() -> Instant,
) -> Result<()> {
    rule.set_period(&now);
    let Some(at) = happened_at else { return Ok(()) };
    let (Some(calendar), Some((start, _))) = (rule.resolved.calendar, rule.claim.policy.period)
    else {
        if rule.claim.policy.has_forgotten(rule.claim.cost, at, now()) {
            rule.claim.cost = Amount::ZERO;
        }
        return Ok(());
    };
    if at >= start {
        return Ok(());
    }
    let (member, before) = (rule.resolved.member, calendar.period_at(start - 1));
    if at >= before.start && start > 0 {
        rule.account.late =
            Some(Box::new(member.past_period(&rule.resolved.key, before, now())?));
    } else if member.rule.mode == Mode::Shadow {
        rule.claim.cost = Amount::ZERO;
    } else {
        return Err(Error::invalid("at: is before the previous period").in_rule(&member.rule.name));
    }
    Ok(())
}

fn try_once(
    rules: &mut [ApplyingRule<'_>],
    counters: &mut impl Counters,
    call: Call,
    now: Instant,
) -> Result<Try> {
    for (index, rule) in rules.iter().enumerate() {
        if let Some((start, end)) = rule.claim.policy.period {
            let at = rule.quota().time(counters, now);
            if !(start..end).contains(&at) {
                return Ok(Try::WrongPeriod { rule: index, at });
            }
        }
        if needs_account(rule, counters, call.act, now) {
            return Ok(Try::NeedsAccount { rule: index });
        }
    }
    decide(rules, counters, call, now).map(Try::Decided)
}

/// Has the charges that can be given back saved with the transaction, even if they are attempts.
fn journal_attempts(
    rules: &[ApplyingRule<'_>],
    locked: &mut LockedCounters<'_>,
    for_request: bool,
) {
    for Applying { resolved, claim, usage, verdict, account, .. } in rules {
        if let (Some(usage), Some(receipt)) = (*usage, &verdict.receipt) {
            locked.journal_attempt(usage, |counter, number| {
                counter.restate(number, receipt, verdict.charged_until);
            });
        }
        if let (Some(handle), Some(booking)) = (account.handle, &account.booking) {
            locked.journal_attempt(handle, |counter, number| {
                counter.restate_booking(number, booking, claim.cost);
            });
            if resolved.member.rule.counts(for_request) == Counts::Attempts {
                locked.with_held(handle, |counter| counter.restate_lead_up(booking));
            }
        }
    }
}

/// Leaves in the entries what reports show of a call.
fn note_for_reports(
    rules: &[ApplyingRule<'_>],
    locked: &mut LockedCounters<'_>,
    call: Call,
    decision: &Decision,
) {
    if call.act == Act::Peek {
        return;
    }
    let is_denied = !decision.allowed() && !call.waits_for(decision);
    for rule @ Applying { claim, usage, block, verdict, .. } in rules {
        if let Some(usage) = *usage {
            locked.note_limit(usage, rule.latest_limit());
        }
        // A block can outlast the entry of the usage, and its count with it.
        let denier = if verdict.blocked_until.is_some() { *block } else { *usage };
        if let Some(denier) = denier
            && is_denied
            && verdict.reason.is_some()
            && !claim.shadow
        {
            locked.note_denial(denier, decision.now);
        }
    }
}
