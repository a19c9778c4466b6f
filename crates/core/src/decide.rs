//! Judging a call by all of its rules, and charging all or none.

use smallvec::SmallVec;

use crate::amount::Amount;
use crate::applying::{Applying, Claim, Reason, Verdict};
use crate::counter::{Cells, CounterMut, Reading, Reserving};
use crate::counters::{Counters, Handle};
use crate::decision::Decision;
use crate::error::{Error, Result};
use crate::line::Posting;
use crate::policy::{HeldBy, Policy, Shape};
use crate::quota::AccountCharge;
use crate::terms::Standing;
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
    /// Set if the charges may be taken back: those of a reservation, or of an event with an id.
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
        if needs_reservation
            && !claim.shadow
            && self.act != Act::Peek
            && self.reservation().is_none()
        {
            return Err(Error::invalid("this function could not give back a concurrency slot")
                .hint("Use rl_reserve, or give the policy \"held_by\": \"transaction\"."));
        }
        Ok(())
    }

    /// Whether the caller is going to sleep and call again, so that this denial is not its answer.
    pub fn waits_for(&self, decision: &Decision) -> bool {
        !decision.allowed() && self.wait_until.is_some_and(|until| decision.available_at <= until)
    }

    /// Only a reservation's charges are estimates, and only it can free slots.
    fn reservation(&self) -> Option<Reserving> {
        if self.act == Act::Charge { None } else { self.reserving }
    }
}

/// Whether a quota's key has no account and needs one for this call, since a sum will not do.
pub fn needs_account<T>(
    rule: &Applying<T>,
    counters: &mut impl Counters,
    act: Act,
    now: Instant,
) -> bool {
    let Applying { claim: Claim { policy, cost, counts_all, .. }, account, .. } = rule;
    if account.late.is_some() || act == Act::Peek {
        return false;
    }
    let Some(usage) = rule.quota().lone_sum(counters, now) else { return false };
    counters.with(usage, |counter| {
        counter.outgrows_sum(policy, *cost, policy.expiry(now), now)
            && (act == Act::Charge || *counts_all || counter.fits(policy, *cost, now))
    })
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
    let mut prepared = SmallVec::<[_; 8]>::new();
    for rule in &mut *rules {
        match rule.usage {
            Some(usage) if charges && rule.is_due(call.reservation().is_some()) => {
                prepared.push((prepare(rule, usage, counters, call, now)?, usage, rule));
            }
            Some(usage) => find_refill(rule, usage, counters, now),
            None => {}
        }
    }
    for (charge, usage, rule) in prepared {
        match charge {
            Prepared::Account(charge) => apply_to_account(rule, *charge, counters, call, now),
            charge => apply_to_usage(rule, usage, &charge, counters, call, &decision),
        }
        if let Some(until) = rule.verdict.blocked_until {
            rule.verdict.block(until);
        }
    }
    Ok(decision)
}

fn judge<T>(rule: &Applying<T>, counters: &mut impl Counters, call: Call, now: Instant) -> Verdict {
    let mut verdict = match rule.usage {
        Some(usage) => counters.with(usage, |counter| judge_usage(counter, &rule.claim, call, now)),
        None => Verdict::unlimited(now),
    };
    if let Some(standing) = rule.quota().standing(counters, now) {
        judge_account(&mut verdict, rule, counters, standing, now);
    }
    // What is charged afterwards has already happened.
    if call.act == Act::Charge {
        return Verdict { reason: None, available_at: now, ..verdict };
    }
    if let Some(block) = rule.block
        && let Some(until) = counters.with(block, |block| block.blocked_until(now))
    {
        if verdict.reason.is_none() {
            verdict.available_at = now;
        }
        verdict.reason = Some(Reason::Blocked);
        verdict.block(until);
    }
    verdict
}

fn judge_usage(
    counter: &mut CounterMut<'_, impl Cells>,
    Claim { policy, cost, .. }: &Claim,
    call: Call,
    now: Instant,
) -> Verdict {
    if call.act != Act::Peek {
        counter.advance(policy, now);
    }
    let (reading, fit) = counter.judge(policy, now, Some(*cost));
    let mut verdict = Verdict { reading, ..Verdict::unlimited(now) };
    if !policy.shape.is_bucket() {
        verdict.charged_until = counter.expiry(policy, now, &reading);
    }
    let slot = if *cost > Amount::ZERO { fit.slot } else { None };
    let late_slot = slot.filter(|&slot| slot > call.book_until);
    if policy.limit.is_some_and(|limit| cost.0 > limit.0 + policy.overage.0) {
        verdict.deny(Reason::Cost, NEVER);
    } else if let Some(at) = late_slot.or(fit.wait_until) {
        verdict.deny(Reason::Limit, at);
    } else {
        verdict.available_at = slot.unwrap_or(now);
    }
    verdict
}

/// Replaces what the counter of usage has said.
fn judge_account<T>(
    verdict: &mut Verdict,
    rule: &Applying<T>,
    counters: &mut impl Counters,
    standing: Standing,
    now: Instant,
) {
    let Claim { policy, cost, .. } = &rule.claim;
    verdict.read_account(standing, policy, now);
    (verdict.reason, verdict.available_at) = (None, now);
    let Some(limit) = policy.limit else { return };
    let needed = Amount(cost.0 - policy.overage.0);
    if needed.0 <= standing.balance(limit.0) {
        return;
    }
    let at = rule.quota().balance_reaches(counters, standing, limit, needed, now);
    // Each of the earlier periods but one can have rolled over into a period.
    let earlier = rule.account.periods.as_ref().map_or(0, |periods| periods.earlier.len());
    let most = limit.0 * earlier.max(1) as i128 + standing.credit;
    verdict.deny(if at == NEVER && needed.0 > most { Reason::Cost } else { Reason::Limit }, at);
}

/// Sums the verdicts up. Usage only falls as time passes, so the call passes every rule once it
/// passes the last.
pub fn conclude<T>(rules: &[Applying<T>], now: Instant) -> Decision {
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

/// Finds when more comes free of a rule that is not charged. A block has its own time for that.
fn find_refill<T>(
    rule: &mut Applying<T>,
    usage: Handle,
    counters: &mut impl Counters,
    now: Instant,
) {
    if rule.verdict.blocked_until.is_some() {
        return;
    }
    let (quota, verdict) = (rule.quota(), &rule.verdict);
    let at = match verdict.standing {
        Some(standing) => quota.refill_at(counters, standing, now),
        None => counters.with(usage, |it| it.refill_at(quota.policy, now, &verdict.reading)),
    };
    rule.verdict.refill_at =
        if verdict.reason.is_some() { at.min(verdict.available_at) } else { at };
}

/// A rule's charge that can no longer fail.
enum Prepared<R> {
    /// A window has the cell, and a bucket has none.
    Usage(Option<R>),
    Slots(Box<Posting>),
    Account(Box<AccountCharge>),
    Nothing,
}

fn prepare<T, K: Counters>(
    rule: &Applying<T>,
    usage: Handle,
    counters: &mut K,
    call: Call,
    now: Instant,
) -> Result<Prepared<K::Ref>> {
    let Applying { claim: Claim { policy, cost, .. }, verdict, .. } = rule;
    let open_until = call.reserving.map_or(0, |reserving| reserving.forgotten_at(now));
    if let Some(charge) = rule.quota().prepare_charge(counters, *cost, open_until, now)? {
        return Ok(Prepared::Account(Box::new(charge)));
    }
    if rule.account.late.is_some() || *cost == Amount::ZERO {
        return Ok(Prepared::Nothing);
    }
    counters.with(usage, |counter| {
        let Some(held_by) = policy.shape.held_by() else {
            return counter.prepare(policy, *cost, verdict.charged_until).map(Prepared::Usage);
        };
        let Some(slots) = counter.slot_posting(held_by, *cost, call.reservation()) else {
            return Ok(Prepared::Nothing);
        };
        counter.make_room(&slots)?;
        Ok(Prepared::Slots(Box::new(slots)))
    })
}

fn apply_to_usage<T, K: Counters>(
    rule: &mut Applying<T>,
    usage: Handle,
    charge: &Prepared<K::Ref>,
    counters: &mut K,
    call: Call,
    decision: &Decision,
) {
    let (Claim { policy, cost, .. }, now) = (&rule.claim, decision.now);
    let verdict = &mut rule.verdict;
    // The call runs when its last slot starts, so that is when it occupies every shaper.
    let start = Some(decision.available_at)
        .filter(|&start| policy.shape == Shape::Shaper && start > verdict.available_at);
    verdict.available_at = start.unwrap_or(verdict.available_at);
    counters.with(usage, |counter| {
        match charge {
            Prepared::Usage(cell) => {
                verdict.charged_until = counter.charge(*cost, *cell, start);
                if policy.shape.is_quota() {
                    counter.note_cover(policy, *cost);
                }
                if let Some(reserving) = call.reservation() {
                    verdict.receipt = counter.reserve(*cost, verdict.charged_until, reserving);
                }
            }
            Prepared::Slots(slots) => {
                counter.post(slots);
                verdict.charged_until = slots.label.position.at;
            }
            Prepared::Account(_) | Prepared::Nothing => {}
        }
        verdict.reading = counter.read(policy, now);
        verdict.refill_at = counter.refill_at(policy, now, &verdict.reading);
    });
}

fn apply_to_account<T>(
    rule: &mut Applying<T>,
    AccountCharge { account, posting, booking, standing }: AccountCharge,
    counters: &mut impl Counters,
    call: Call,
    now: Instant,
) {
    counters.with(account, |counter| counter.post(&posting));
    if let Some(standing) = standing.or_else(|| rule.quota().standing(counters, now)) {
        rule.verdict.read_account(standing, &rule.claim.policy, now);
        rule.verdict.refill_at = rule.quota().refill_at(counters, standing, now);
    }
    if call.reserving.is_some() {
        rule.account.booking = Some(Box::new(booking));
    }
}

impl Verdict {
    fn deny(&mut self, reason: Reason, available_at: Instant) {
        (self.reason, self.available_at) = (Some(reason), available_at);
    }

    fn read_account(&mut self, standing: Standing, policy: &Policy, now: Instant) {
        self.reading = Reading::of_account(standing, policy, now);
        (self.standing, self.refill_at) = (Some(standing), self.reading.reset_at);
    }
}
