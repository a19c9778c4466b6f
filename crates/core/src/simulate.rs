//! Replaying calls against rules, with counters of the simulation's own.

use std::collections::BTreeMap;

use crate::amount::Amount;
use crate::decide::{Act, Call, decide, needs_account};
use crate::encoding::encode;
use crate::error::{Error, Result};
use crate::host::{Context, Host};
use crate::identity::Id;
use crate::local::{LocalCounter, LocalCounters};
use crate::overrides::Overrides;
use crate::policy::{HeldBy, Shape};
use crate::rule::{Rule, resolve};
use crate::time::Instant;

/// A sweep waits until the counters have grown by this much, or by a quarter if that is more.
const BYTES_PER_SWEEP: usize = 256 * 1024;

/// What a simulated call comes to.
#[derive(Debug, PartialEq, Eq)]
pub enum Answer<'a> {
    Allowed,
    Banned,
    /// With the name of the first rule that denies it.
    Denied(&'a str),
}

pub struct Simulation<H: Host> {
    rules: Vec<Rule<H>>,
    counters: BTreeMap<[u8; 16], LocalCounter>,
    now: Instant,
    /// What the counters take, and may take.
    bytes: usize,
    max_bytes: usize,
    /// The `bytes` at which the expired counters are next dropped.
    sweep_at: usize,
}

impl<H: Host> Simulation<H> {
    /// Shadow and paused rules are taken as enforced, since the question is whom they would stop.
    pub fn new(rules: Vec<Rule<H>>, max_bytes: usize) -> Self {
        Self { rules, counters: BTreeMap::new(), now: 0, bytes: 0, max_bytes, sweep_at: 0 }
    }

    fn sweep(&mut self) -> Result<()> {
        self.counters.retain(|_, counter| counter.expires_at() > self.now);
        self.bytes = self.counters.values().map(LocalCounter::bytes).sum();
        self.sweep_at = self.bytes + BYTES_PER_SWEEP.max(self.bytes / 4);
        if self.bytes > self.max_bytes {
            return Err(Error::past_limit("the counters take more than rate_limit.max_memory")
                .hint("Replay some of the keys at a time."));
        }
        Ok(())
    }

    pub fn call(
        &mut self,
        now: Instant,
        context: &impl Context<H>,
        overrides: &Overrides,
    ) -> Result<Answer<'_>> {
        if now < self.now {
            return Err(
                Error::invalid("rows are not in time order").hint("Add ORDER BY to the query.")
            );
        }
        self.now = now;
        if self.bytes > self.sweep_at {
            self.sweep()?;
        }
        let mut rules = resolve(&self.rules, context, Amount::ONE, overrides, |_, _| ())?;
        if overrides.ban(&self.rules, context).is_some() {
            return Ok(Answer::Banned);
        }
        let (mut ids, mut counters) = (Vec::new(), LocalCounters::default());
        for rule in &mut rules {
            // Nothing reads the history, which would keep every key's account.
            rule.resolved.calendar = rule.resolved.calendar.map(|it| it.without_keep());
            rule.set_period(|| now);
            rule.claim.shadow = false;
            // A row does not say how long its call took, so its slots are free for the next.
            if let Shape::Concurrency { held_by } = &mut rule.claim.policy.shape {
                *held_by = HeldBy::Transaction;
            }
            let (member, key) = (rule.resolved.member, &rule.resolved.key);
            let mut take = |shape: Shape| {
                let id = Id::of(&encode(&(&member.name, key, shape), Vec::new())).0;
                ids.push(id);
                let known = self.counters.remove(&id);
                self.bytes -= known.as_ref().map_or(0, LocalCounter::bytes);
                counters.add(known.unwrap_or_else(|| LocalCounter::new(shape)))
            };
            rule.usage = rule.claim.policy.shape.counted().map(&mut take);
            rule.block = member.blocks().then(|| take(Shape::Block));
            if rule.claim.policy.shape.is_quota() {
                (rule.account.handle, rule.account.may_start) = (Some(take(Shape::Account)), true);
                rule.account.is_required = member.needs_accounts_to_decide()
                    || needs_account(rule, &mut counters, Act::Consume, now);
            }
        }
        let decision = decide(&mut rules, &mut counters, Call::booking(Act::Consume), now)?;
        for (id, counter) in ids.into_iter().zip(counters.0) {
            if counter.expires_at() > now {
                self.bytes += counter.bytes();
                self.counters.insert(id, counter);
            }
        }
        let failed = decision.failed.map(|failed| rules[failed].resolved.member.name.as_str());
        Ok(failed.map_or(Answer::Allowed, Answer::Denied))
    }
}
