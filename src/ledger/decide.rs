//! Deciding a call on the shared counters.

use rate_limit_core::rule::{Calendar, Counts, Storage};
use rate_limit_core::time::Instant;
use rate_limit_core::{
    Act, Call, Claim, Counters, Decision, ErrorKind, Part, PerCounter, Reason, Result, Shape,
    decide,
};

use super::clock::Clock;
use super::entries::Target;
use super::session::{Intent, copies, operate};
use super::source::Source;
use super::space::Space;
use super::{events, stats};
use crate::pg::{Postgres, session};

/// What the ledger needs of an applying rule, besides its claim.
pub struct Request<'a> {
    pub source: &'a Source,
    pub key: String,
    pub counts: Counts,
    pub calendar: Option<Calendar<Postgres>>,
}

/// A call's applying rules, in order: a request and a claim for each.
pub struct Batch<'a> {
    rule_set: &'a str,
    pub requests: Vec<Request<'a>>,
    pub claims: Vec<Claim>,
}

/// A calendar quota's counter is not in the period that was worked out for it, but at this time.
type Late = (usize, Instant);

impl Request<'_> {
    pub fn usage(&self, shape: Shape) -> Option<Target<'_>> {
        (shape != Shape::Unlimited).then(|| self.source.target(&self.key, shape, self.counts))
    }
}

impl<'a> Batch<'a> {
    pub fn new(rule_set: &'a str) -> Self {
        Self { rule_set, requests: Vec::new(), claims: Vec::new() }
    }

    /// Decides, and has the statistics and events tell of it.
    pub fn decide(&mut self, call: Call, clock: Clock) -> Result<Decision> {
        if call.act != Act::Consume {
            return self.judge(call, clock);
        }
        for request in &self.requests {
            unless_full(request.source.prepare_stats())?;
        }
        let decision = self.judge(call, clock)?;
        // A block that `block_for` has started outlasts an edit that takes `block_for` away.
        for (request, verdict) in self.requests.iter().zip(&decision.verdicts) {
            if let (Some(Reason::Limit), Some(until)) = (verdict.reason, verdict.blocked_until) {
                unless_full(request.source.announce_block(decision.now, until))?;
            }
        }
        if !call.waits_for(&decision) {
            stats::count(self, &decision);
            events::log(self.rule_set, self, &decision)?;
        }
        Ok(decision)
    }

    fn judge(&mut self, call: Call, clock: Clock) -> Result<Decision> {
        let Self { requests, claims, .. } = self;
        let mut targets = PerCounter::new();
        for (request, claim) in requests.iter().zip(&mut *claims) {
            let blockable = claim.block_for.is_some()
                || request.source.may_block(&*Space::current()?, clock)?;
            targets.push(request.usage(claim.policy.shape));
            targets.push(
                blockable
                    .then(|| request.source.target(&request.key, Shape::Block, request.counts)),
            );
            // The calendar is Postgres's, so it cannot be asked under a lock.
            claim.policy.period = request.calendar.map(|calendar| calendar.period_at(clock.now()));
        }
        let peeks = call.act == Act::Peek;
        let reads_standby = peeks
            && session::in_recovery()
            && targets.iter().flatten().any(|target| target.storage != Storage::Memory);
        loop {
            let outcome = match reads_standby {
                true => decide_in_period(claims, &mut copies(&targets)?, call, clock.now())?,
                false => operate(
                    &targets,
                    if peeks { Intent::Read } else { Intent::Change },
                    |session| {
                        for (index, claim) in claims.iter().enumerate().filter(|_| !peeks) {
                            session.note_limit(Part::Usage.position(index), claim.policy.limit);
                        }
                        decide_in_period(claims, session, call, clock.now())
                    },
                )?,
            };
            match outcome {
                Ok(decision) => return Ok(decision),
                Err((index, at)) => {
                    claims[index].policy.period =
                        requests[index].calendar.map(|calendar| calendar.period_at(at));
                }
            }
            session::check_for_interrupts();
        }
    }
}

/// For what is not worth failing a call whose counters are in memory.
fn unless_full(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.kind == ErrorKind::Full { Ok(()) } else { Err(error) })
}

fn decide_in_period(
    claims: &[Claim],
    counters: &mut impl Counters,
    call: Call,
    now: Instant,
) -> Result<std::result::Result<Decision, Late>> {
    for (index, claim) in claims.iter().enumerate() {
        if let Some((start, end)) = claim.policy.period
            && let Some(at) = counters.with(index, Part::Usage, |tally| tally.time(now))
            && !(start..end).contains(&at)
        {
            return Ok(Err((index, at)));
        }
    }
    decide(claims, counters, call, now).map(Ok)
}
