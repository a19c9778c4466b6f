//! Judging a call by all of its rules, and charging all or none.

use smallvec::SmallVec;

use crate::amount::Amount;
use crate::counter::{Reading, Tally};
use crate::decision::{Decision, Reason, Verdict};
use crate::error::Result;
use crate::policy::{Policy, Shape};
use crate::time::{Instant, NEVER, Span};

/// A list with an item for each of a call's counters. Up to four rules' need no heap.
pub type PerCounter<T> = SmallVec<[T; 8]>;

/// What one applying rule asks of its counter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Claim {
    pub policy: Policy,
    pub cost: Amount,
    pub block_for: Option<Span>,
    pub shadow: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Act {
    /// Judge, and change nothing.
    Peek,
    Consume,
    /// Charge even past the limit.
    Charge,
}

#[derive(Debug, Clone, Copy)]
pub struct Call {
    pub act: Act,
    /// The latest start of a shaper's slot that the caller accepts. A slot that starts now is
    /// always accepted.
    pub book_until: Instant,
    /// A denial that ends by then is no denial yet: the caller will wait and ask again.
    pub wait_until: Option<Instant>,
}

impl Call {
    /// A call that can be given a slot at any later time.
    pub fn booking(act: Act) -> Self {
        Self { act, book_until: NEVER, wait_until: None }
    }

    /// A call that goes ahead now or not at all.
    pub fn immediate() -> Self {
        Self { book_until: 0, ..Self::booking(Act::Consume) }
    }

    pub fn waits_for(&self, decision: &Decision) -> bool {
        !decision.allowed() && self.wait_until.is_some_and(|until| decision.available_at <= until)
    }
}

/// Which of a claim's two counters.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Usage,
    Block,
    /// The block's counter, for a change that no rollback undoes.
    NewBlock,
}

impl Part {
    /// Where this counter is in a list that has each claim's usage and then its block.
    pub fn position(self, claim: usize) -> usize {
        2 * claim + usize::from(self != Self::Usage)
    }
}

/// The counters of a call's claims, all held still for the length of the call.
pub trait Counters {
    type Ref: Copy + PartialEq;

    /// Runs an operation on a counter. `None` if the claim has no such counter: an unlimited one
    /// has no usage, and one that cannot be blocked needs no block.
    fn with<T>(
        &mut self,
        claim: usize,
        part: Part,
        operation: impl FnOnce(&mut Tally<'_, Self::Ref>) -> T,
    ) -> Option<T>;
}

/// An error charges nothing, so the call can be made again.
pub fn decide(
    claims: &[Claim],
    counters: &mut impl Counters,
    call: Call,
    now: Instant,
) -> Result<Decision> {
    let verdicts: Vec<_> =
        (0..claims.len()).map(|index| judge(claims, index, counters, call, now)).collect();
    let mut decision = Decision { now, failed: None, available_at: now, verdicts };
    conclude(&mut decision, claims);
    if claims.iter().any(|claim| claim.block_for.is_some()) && !call.waits_for(&decision) {
        start_blocks(&mut decision, claims, counters, call)?;
        conclude(&mut decision, claims);
    }
    if decision.allowed() && call.act != Act::Peek {
        charge(&mut decision, claims, counters)?;
    }
    Ok(decision)
}

fn judge(
    claims: &[Claim],
    index: usize,
    counters: &mut impl Counters,
    call: Call,
    now: Instant,
) -> Verdict {
    let Claim { policy, cost, .. } = &claims[index];
    let mut verdict = Verdict {
        reason: None,
        reading: Reading::unlimited(now),
        available_at: now,
        blocked_until: None,
        charged_until: now,
    };
    counters.with(index, Part::Usage, |tally| {
        if call.act != Act::Peek {
            tally.advance(policy, now);
        }
        let (reading, fit) = tally.judge(policy, now, Some(*cost));
        verdict.reading = reading;
        if !policy.shape.is_bucket() {
            verdict.charged_until = policy.expiry(tally.time(now));
        }
        let slot = fit.slot.filter(|_| *cost > Amount::ZERO);
        let late_slot = slot.filter(|&slot| slot > call.book_until);
        (verdict.reason, verdict.available_at) = match late_slot.or(fit.wait_until) {
            _ if call.act == Act::Charge => (None, now),
            _ if policy.limit.is_some_and(|limit| *cost > limit) => (Some(Reason::Cost), NEVER),
            Some(at) => (Some(Reason::Limit), at),
            None => (None, slot.unwrap_or(now)),
        };
    });
    let blocked_until = counters.with(index, Part::Block, |tally| tally.blocked_until(now));
    if let Some(until) = blocked_until.flatten().filter(|_| call.act != Act::Charge) {
        if verdict.reason.replace(Reason::Blocked).is_none() {
            verdict.available_at = now;
        }
        verdict.block(until);
    }
    verdict
}

/// Sums the verdicts up. Usage only falls as time passes, so the call passes every rule once it
/// passes the last.
fn conclude(decision: &mut Decision, claims: &[Claim]) {
    let enforced =
        || decision.verdicts.iter().enumerate().filter(|(index, _)| !claims[*index].shadow);
    let failed = enforced().find(|(_, verdict)| verdict.reason.is_some()).map(|(index, _)| index);
    let deciding = enforced().filter(|(_, verdict)| verdict.reason.is_some() == failed.is_some());
    let available_at = deciding.map(|(_, verdict)| verdict.available_at).max();
    (decision.failed, decision.available_at) = (failed, available_at.unwrap_or(decision.now));
}

fn start_blocks(
    decision: &mut Decision,
    claims: &[Claim],
    counters: &mut impl Counters,
    call: Call,
) -> Result<()> {
    let now = decision.now;
    for (index, verdict) in decision.verdicts.iter_mut().enumerate() {
        let (Some(Reason::Limit), Some(span)) = (verdict.reason, claims[index].block_for) else {
            continue;
        };
        let until = counters.with(index, Part::NewBlock, |tally| {
            let until = NEVER.min(tally.time(now) + span);
            if call.act != Act::Peek {
                tally.advance(&Policy::BLOCK, now);
                tally.block(until)?;
            }
            Ok(until)
        });
        until.transpose()?.inspect(|&until| verdict.block(until));
    }
    Ok(())
}

fn charge<C: Counters>(decision: &mut Decision, claims: &[Claim], counters: &mut C) -> Result<()> {
    let mut prepared = PerCounter::new();
    for (index, (claim, verdict)) in claims.iter().zip(&decision.verdicts).enumerate() {
        if verdict.reason.is_none() && claim.cost > Amount::ZERO {
            let prepare = |tally: &mut Tally<'_, C::Ref>| {
                tally.prepare(&claim.policy, claim.cost, verdict.charged_until)
            };
            let cell = counters.with(index, Part::Usage, prepare).transpose()?;
            cell.inspect(|&cell| prepared.push((index, cell)));
        }
    }
    for &(index, cell) in &prepared {
        let (claim, verdict) = (&claims[index], &mut decision.verdicts[index]);
        // The call runs when its last slot starts, so that is when it occupies every shaper.
        let start = Some(decision.available_at)
            .filter(|&start| claim.policy.shape == Shape::Shaper && start > verdict.available_at);
        counters.with(index, Part::Usage, |tally| {
            verdict.charged_until = tally.charge(claim.cost, cell, start);
            verdict.reading = tally.read(&claim.policy, decision.now);
            verdict.available_at = start.unwrap_or(verdict.available_at);
        });
    }
    Ok(())
}
