//! Deciding a call on the shared counters.

use rate_limit_core::local::LocalCounters;
use rate_limit_core::rule::{Counts, Resolved, Storage};
use rate_limit_core::time::Instant;
use rate_limit_core::{
    Act, Applying, Call, Counters, Decision, ErrorKind, Handle, Reason, Result, Shape, decide,
};

use super::events;
use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, PinnedCounters, not_on_standby};
use crate::engine::member::Member;
use crate::engine::statistics::Statistics;
use crate::flush;
use crate::ledger::events::Event;
use crate::ledger::stats::Outcome;
use crate::ledger::{Database, Target};
use crate::pg::settings::{self, LogEvents};
use crate::pg::{Postgres, session};

pub type ApplyingRule<'a> = Applying<Resolved<'a, Postgres, Member>>;

/// A call's applying rules, in order. Each has its verdict once the call has been decided.
pub struct Evaluation<'a> {
    rule_set: &'a str,
    pub statistics: Option<&'a Statistics>,
    pub rules: Vec<ApplyingRule<'a>>,
    /// A denial raises an error which ends a whole HTTP request.
    pub for_request: bool,
    /// Set if the call is banned.
    pub banned_until: Option<Instant>,
}

/// A calendar quota's counter is not in the period that was worked out for it: the rule's position,
/// and the counter's time.
type WrongPeriod = (usize, Instant);

impl<'a> Evaluation<'a> {
    pub fn new(rule_set: &'a str, rules: Vec<ApplyingRule<'a>>) -> Self {
        Self { rule_set, statistics: None, rules, for_request: false, banned_until: None }
    }

    pub fn counts(&self, rule: &ApplyingRule<'_>) -> Counts {
        match rule.claim.policy.shape.held_by() {
            // A rollback takes away whatever could give a slot back.
            Some(_) => Counts::Commits,
            None => rule.resolved.member.rule.counts(self.for_request),
        }
    }

    /// Decides, and has the statistics and events tell of it.
    pub fn decide(&mut self, call: Call, clock: Clock) -> Result<Decision> {
        if call.act != Act::Consume {
            return self.judge(call, clock);
        }
        let decision = self.judge(call, clock).inspect_err(|_| self.count_call(Outcome::Error))?;
        // A block that `block_for` has started outlasts an edit that takes `block_for` away.
        for Applying { resolved, verdict, .. } in &self.rules {
            if let (Some(Reason::Limit), Some(until)) = (verdict.reason, verdict.blocked_until) {
                unless_full(resolved.member.announce_block(decision.now, until))?;
            }
        }
        if !call.waits_for(&decision) {
            self.count(&decision);
            self.log(&decision)?;
        }
        Ok(decision)
    }

    fn judge(&mut self, call: Call, clock: Clock) -> Result<Decision> {
        // What `rl_charge` is told of has already happened, so no ban stops it, as no block does.
        if let Some(until) = self.banned_until.filter(|_| call.act != Act::Charge) {
            self.rules.clear();
            return Ok(Decision::banned(clock.now(), until));
        }
        // The calendar is Postgres's, so it cannot be asked under a lock.
        for rule in &mut self.rules {
            let name = &rule.resolved.member.rule.name;
            call.check_can_release(&rule.claim).map_err(|error| error.in_rule(name))?;
            rule.set_period(|| clock.now());
        }
        let (database, peeks) = (flush::database()?, call.act == Act::Peek);
        if peeks && session::in_recovery() {
            let mut copies = LocalCounters::default();
            self.find_counters(&database, clock, |target, _| match target.placement.storage {
                Storage::Unlogged => Err(not_on_standby(&target)),
                _ => Ok(copies.add(target.copy(&database)?)),
            })?;
            return self.in_period(|rules| decide_in_period(rules, &mut copies, call, clock.now()));
        }
        let mut pinned = PinnedCounters::new(if peeks { Intent::Read } else { Intent::Change })?;
        self.find_counters(&database, clock, |target, counts| pinned.add(target, counts))?;
        self.in_period(|rules| {
            pinned.operate(|locked| {
                for rule in rules.iter().filter(|_| !peeks) {
                    rule.usage.inspect(|&usage| locked.note_limit(usage, rule.claim.policy.limit));
                }
                let decision = decide_in_period(rules, locked, call, clock.now());
                if call.act == Act::Charge {
                    locked.log_debts();
                }
                if let Ok(Ok(decision)) = &decision
                    && !(decision.allowed() || peeks || call.waits_for(decision))
                {
                    let denying =
                        rules.iter().filter(|it| it.verdict.reason.is_some() && !it.claim.shadow);
                    for rule in denying {
                        // A block can outlast the entry of the usage, and its count with it.
                        let block = rule.block.filter(|_| rule.verdict.blocked_until.is_some());
                        block.or(rule.usage).inspect(|&it| locked.note_denial(it, decision.now));
                    }
                }
                decision
            })
        })
    }

    fn find_counters(
        &mut self,
        database: &Database,
        clock: Clock,
        mut find: impl FnMut(Target<'_>, Counts) -> Result<Handle>,
    ) -> Result<()> {
        for index in 0..self.rules.len() {
            let counts = self.counts(&self.rules[index]);
            let Applying {
                resolved: Resolved { member, key, .. },
                claim,
                usage,
                block,
                accounts,
                ..
            } = &mut self.rules[index];
            let is_blockable = claim.block_for.is_some() || member.may_block(database, clock)?;
            if claim.policy.shape.is_quota() {
                member.find_accounts(database, key, accounts, |it| find(it, counts).map(Some))?;
            }
            let mut find = |shape| find(member.target(key, shape), counts);
            *usage = claim.policy.shape.counted().map(&mut find).transpose()?;
            *block = is_blockable.then(|| find(Shape::Block)).transpose()?;
        }
        Ok(())
    }

    /// Runs `attempt` until every calendar quota is in the period of its counter.
    fn in_period(
        &mut self,
        mut attempt: impl FnMut(
            &mut [ApplyingRule<'a>],
        ) -> Result<std::result::Result<Decision, WrongPeriod>>,
    ) -> Result<Decision> {
        loop {
            match attempt(&mut self.rules)? {
                Ok(decision) => return Ok(decision),
                Err((index, at)) => self.rules[index].set_period(|| at),
            }
            session::check_for_interrupts();
        }
    }

    fn count_call(&self, outcome: Outcome) {
        self.statistics.inspect(|statistics| statistics.count(outcome));
    }

    /// A rule that passes a call which another denies counts it neither way.
    fn count(&self, decision: &Decision) {
        self.count_call(if decision.allowed() { Outcome::Allowed } else { Outcome::Denied });
        for Applying { resolved, claim, verdict, .. } in &self.rules {
            resolved.member.count(match verdict.reason {
                None if decision.allowed() => Outcome::Allowed,
                None => continue,
                Some(_) if claim.shadow => Outcome::ShadowDenied,
                Some(_) => Outcome::Denied,
            });
        }
    }

    /// Logs the decision, and each denial that a shadow rule would have made, as the setting says.
    fn log(&self, decision: &Decision) -> Result<()> {
        let setting = settings::log_events();
        if setting == LogEvents::None {
            return Ok(());
        }
        let log = |rule: Option<&ApplyingRule<'_>>, reason: Option<Reason>, shadow: bool| {
            let resolved = rule.map(|rule| &rule.resolved);
            let (name, key) = resolved.map_or(("", ""), |it| (&it.member.rule.name, &it.key));
            let remaining = rule.and_then(|rule| rule.verdict.reading.remaining);
            let cost = rule.map(|rule| rule.claim.cost);
            events::log(
                [self.rule_set, name, key],
                Event { at: decision.now, reason, shadow, remaining, cost },
            )
        };
        if setting == LogEvents::All || !decision.allowed() {
            log(
                decision.leading(&self.rules).or(self.rules.first()),
                decision.reason(&self.rules),
                false,
            )?;
        }
        let mut would_deny =
            self.rules.iter().filter(|rule| rule.claim.shadow && rule.verdict.reason.is_some());
        would_deny.try_for_each(|rule| log(Some(rule), rule.verdict.reason, true))
    }
}

/// For what is not worth failing a call whose counters are in memory.
pub fn unless_full(result: Result<()>) -> Result<()> {
    result.or_else(|error| match error.kind {
        ErrorKind::Full | ErrorKind::OverShare => Ok(()),
        _ => Err(error),
    })
}

fn decide_in_period(
    rules: &mut [ApplyingRule<'_>],
    counters: &mut impl Counters,
    call: Call,
    now: Instant,
) -> Result<std::result::Result<Decision, WrongPeriod>> {
    for (index, rule) in rules.iter().enumerate() {
        if let (Some((start, end)), Some(usage)) = (rule.claim.policy.period, rule.usage)
            && let at = counters.with(usage, |counter| counter.time(now))
            && !(start..end).contains(&at)
        {
            return Ok(Err((index, at)));
        }
    }
    decide(rules, counters, call, now).map(Ok)
}
