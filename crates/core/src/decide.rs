//! Judging a call by all of its rules, and charging all or none.

use smallvec::SmallVec;

use crate::accounts::Transfer;
use crate::amount::Amount;
use crate::applying::{Applying, Claim, Reason, Verdict};
use crate::counter::Reserving;
use crate::counters::Counters;
use crate::decision::Decision;
use crate::error::{Error, Result};
use crate::policy::{HeldBy, Policy, Shape};
use crate::time::{Instant, NEVER};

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
    pub reserving: Option<Reserving>,
}

impl Call {
    /// A call that can be given a slot at any later time.
    pub fn booking(act: Act) -> Self {
        Self { act, book_until: NEVER, wait_until: None, reserving: None }
    }

    /// A call that goes ahead now or not at all.
    pub fn immediate() -> Self {
        Self { book_until: 0, ..Self::booking(Act::Consume) }
    }

    /// Fails if the call would take slots that it has no way to give back.
    pub fn check_can_release(&self, claim: &Claim) -> Result<()> {
        let needs_reservation = claim.policy.shape.held_by() == Some(HeldBy::Reservation);
        if needs_reservation && !claim.shadow && self.act != Act::Peek && self.reserving.is_none() {
            return Err(Error::invalid("this function could not give back a concurrency slot")
                .hint("Use rl_reserve, or give the policy \"held_by\": \"transaction\"."));
        }
        Ok(())
    }

    pub fn waits_for(&self, decision: &Decision) -> bool {
        !decision.allowed() && self.wait_until.is_some_and(|until| decision.available_at <= until)
    }
}

/// Fills in each rule's verdict. An error charges nothing, so the call can be made again.
pub fn decide<T>(
    rules: &mut [Applying<T>],
    counters: &mut impl Counters,
    call: Call,
    now: Instant,
) -> Result<Decision> {
    for rule in &mut *rules {
        rule.verdict = judge(rule, counters, call, now);
    }
    let mut decision = conclude(rules, now);
    if rules.iter().any(|rule| rule.claim.block_for.is_some()) && !call.waits_for(&decision) {
        start_blocks(rules, counters, call, now)?;
        decision = conclude(rules, now);
    }
    let charges = decision.allowed() && call.act != Act::Peek;
    for rule in rules.iter_mut().filter(|rule| !(charges && is_due(&rule.claim, &rule.verdict))) {
        find_refill(rule, counters, now);
    }
    if charges {
        charge(rules, counters, &decision, call.reserving)?;
    }
    Ok(decision)
}

fn judge<T>(rule: &Applying<T>, counters: &mut impl Counters, call: Call, now: Instant) -> Verdict {
    let credit = rule.accounts.balance(counters, now);
    let (policy, cost) = (&rule.claim.policy.with_credit(credit), rule.claim.cost);
    let mut verdict = Verdict { credit, ..Verdict::unlimited(now) };
    if let Some(usage) = rule.usage {
        counters.with(usage, |counter| {
            if call.act != Act::Peek {
                counter.advance(policy, now);
            }
            let (reading, fit) = counter.judge(policy, now, Some(cost));
            verdict.reading = reading;
            if !policy.shape.is_bucket() {
                verdict.charged_until = counter.expiry(policy, now, &reading);
            }
            let slot = fit.slot.filter(|_| cost > Amount::ZERO);
            let late_slot = slot.filter(|&slot| slot > call.book_until);
            (verdict.reason, verdict.available_at) = match late_slot.or(fit.wait_until) {
                _ if call.act == Act::Charge => (None, now),
                _ if policy.limit.is_some_and(|limit| cost > limit) => (Some(Reason::Cost), NEVER),
                Some(at) => (Some(Reason::Limit), at),
                None => (None, slot.unwrap_or(now)),
            };
        });
    }
    let block = rule.block.filter(|_| call.act != Act::Charge);
    if let Some(until) =
        block.and_then(|block| counters.with(block, |block| block.blocked_until(now)))
    {
        if verdict.reason.replace(Reason::Blocked).is_none() {
            verdict.available_at = now;
        }
        verdict.block(until);
    }
    verdict
}

/// Sums the verdicts up. Usage only falls as time passes, so the call passes every rule once it
/// passes the last.
fn conclude<T>(rules: &[Applying<T>], now: Instant) -> Decision {
    let failed = rules.iter().position(|rule| !rule.claim.shadow && rule.verdict.reason.is_some());
    let deciding = (rules.iter())
        .filter(|rule| !rule.claim.shadow && rule.verdict.reason.is_some() == failed.is_some());
    let available_at = deciding.map(|rule| rule.verdict.available_at).max().unwrap_or(now);
    Decision { now, failed, available_at, is_banned: false }
}

fn start_blocks<T>(
    rules: &mut [Applying<T>],
    counters: &mut impl Counters,
    call: Call,
    now: Instant,
) -> Result<()> {
    for Applying { claim, block, verdict, .. } in rules {
        let (Some(Reason::Limit), Some(span), Some(block)) =
            (verdict.reason, claim.block_for, *block)
        else {
            continue;
        };
        let until = counters.with_final(block, |counter| {
            let until = NEVER.min(counter.time(now) + span);
            if call.act != Act::Peek {
                counter.advance(&Policy::BLOCK, now);
                counter.block(until)?;
            }
            Ok(until)
        });
        verdict.block(until?);
    }
    Ok(())
}

/// Whether a rule is charged if its call is.
fn is_due(claim: &Claim, verdict: &Verdict) -> bool {
    verdict.reason.is_none() && claim.cost > Amount::ZERO
}

/// Finds when more comes free of a rule that is not charged. A block has its own time for that.
fn find_refill<T>(rule: &mut Applying<T>, counters: &mut impl Counters, now: Instant) {
    let Applying { claim, usage, verdict, .. } = rule;
    let Some(usage) = usage.filter(|_| verdict.blocked_until.is_none()) else { return };
    let policy = &claim.policy.with_credit(verdict.credit);
    verdict.refill_at =
        counters.with(usage, |counter| counter.refill_at(policy, now, &verdict.reading));
    if verdict.reason.is_some() {
        verdict.refill_at = verdict.refill_at.min(verdict.available_at);
    }
}

fn charge<T>(
    rules: &mut [Applying<T>],
    counters: &mut impl Counters,
    decision: &Decision,
    reserving: Option<Reserving>,
) -> Result<()> {
    let (now, mut prepared) = (decision.now, SmallVec::<[_; 8]>::new());
    for Applying { claim, usage, accounts, verdict, .. } in rules {
        let Some(usage) = usage.filter(|_| is_due(claim, verdict)) else { continue };
        let place = counters.with(usage, |counter| match claim.policy.shape.held_by() {
            None => {
                counter.prepare(&claim.policy, claim.cost, verdict.charged_until).map(Place::Cell)
            }
            Some(held_by) => {
                let line = counter.slot_line(held_by, claim.cost.0, reserving);
                counter.make_room(line.map(|line| (line, claim.cost.0)).as_slice())?;
                Ok(Place::Line(held_by))
            }
        })?;
        let change = (Some(verdict.reading.used), claim.cost);
        let transfer = (!accounts.is_empty())
            .then(|| accounts.prepare(counters, &claim.policy, change, now).map(Box::new))
            .transpose()?;
        prepared.push((&*claim, verdict, usage, place, transfer));
    }
    for (claim, verdict, usage, place, transfer) in &mut prepared {
        let from_credit = transfer.as_ref().map_or(0, |transfer| transfer.credit.0);
        transfer.take().into_iter().for_each(|transfer| Transfer::apply(*transfer, counters));
        verdict.credit.0 -= from_credit;
        let policy = &claim.policy.with_credit(verdict.credit);
        // The call runs when its last slot starts, so that is when it occupies every shaper.
        let start = Some(decision.available_at)
            .filter(|&start| policy.shape == Shape::Shaper && start > verdict.available_at);
        counters.with(*usage, |counter| {
            match *place {
                Place::Line(held_by) => {
                    let line = counter.slot_line(held_by, claim.cost.0, reserving);
                    line.inspect(|&line| counter.post(line, claim.cost.0));
                }
                Place::Cell(cell) => {
                    let cost = Amount(claim.cost.0 - from_credit);
                    verdict.charged_until = counter.charge(cost, cell, start);
                    // The estimate is the whole cost: another settlement may return its credit.
                    verdict.receipt = reserving.and_then(|reserving| {
                        counter.reserve(claim.cost, verdict.charged_until, reserving)
                    });
                }
            }
            verdict.reading = counter.read(policy, now);
            verdict.refill_at = counter.refill_at(policy, now, &verdict.reading);
            verdict.available_at = start.unwrap_or(verdict.available_at);
        });
    }
    Ok(())
}

/// Where in its counter a prepared charge goes.
enum Place<R> {
    Cell(Option<R>),
    Line(HeldBy),
}
