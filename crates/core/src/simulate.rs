//! Replaying calls against rules, with counters of the simulation's own.

use std::collections::HashMap;

use crate::amount::Amount;
use crate::decide::{Act, Call, Claim, decide};
use crate::error::{Error, Result};
use crate::host::{Context, Host};
use crate::identity::Id;
use crate::memory::LocalCounter;
use crate::policy::Shape;
use crate::rule::Rule;
use crate::stored::encode;
use crate::time::Instant;

pub struct Simulation<H: Host> {
    rules: Vec<Rule<H>>,
    counters: HashMap<Id, LocalCounter>,
    now: Instant,
    /// How many counters there may be before the expired ones are dropped.
    sweep_at: usize,
}

impl<H: Host> Simulation<H> {
    /// Shadow rules are taken as enforced, since the question is whom they would stop.
    pub fn new(rules: Vec<Rule<H>>) -> Self {
        Self { rules, counters: HashMap::new(), now: 0, sweep_at: 0 }
    }

    /// The name of the rule that denies this call, if any does.
    pub fn call(&mut self, now: Instant, context: &impl Context<H>) -> Result<Option<&str>> {
        if now < self.now {
            return Err(
                Error::invalid("rows are not in time order").hint("Add ORDER BY to the query.")
            );
        }
        self.now = now;
        if self.counters.len() > self.sweep_at {
            self.counters.retain(|_, counter| counter.expires_at() > now);
            self.sweep_at = 1024 + 2 * self.counters.len();
        }
        let (mut names, mut claims, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
        for (index, rule) in self.rules.iter().enumerate() {
            if rule.skips(context)?.is_some() {
                continue;
            }
            let mut resolved = rule.resolve(context, Amount::ONE)?;
            resolved.claim.policy.period =
                resolved.calendar.map(|calendar| calendar.period_at(now));
            let usage =
                Some(resolved.claim.policy.shape).filter(|&shape| shape != Shape::Unlimited);
            let id = |shape| (Id::of(&encode(&(index, &resolved.key, shape), Vec::new())), shape);
            wanted.extend([usage.map(id), rule.blocks().then(|| id(Shape::Block))]);
            claims.push(Claim { shadow: false, ..resolved.claim });
            names.push(rule.name.as_str());
        }
        let mut take =
            |(id, shape)| self.counters.remove(&id).unwrap_or_else(|| LocalCounter::new(shape));
        let mut counters: Vec<_> = wanted.iter().map(|wanted| wanted.map(&mut take)).collect();
        let decision = decide(&claims, &mut counters, Call::booking(Act::Consume), now)?;
        let ids = wanted.into_iter().flatten().map(|(id, _)| id);
        self.counters.extend(ids.zip(counters.into_iter().flatten()));
        Ok(decision.failed.map(|claim| names[claim]))
    }
}
