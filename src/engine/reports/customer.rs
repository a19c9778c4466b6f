//! One key's usage under a rule, read without taking shared memory.

use rate_limit_core::counter::{Cells, CounterMut, Reading};
use rate_limit_core::host::Context;
use rate_limit_core::overrides::{Override, Overrides};
use rate_limit_core::rule::Storage;
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, LatestLimit, Policy, Result, Shape};

use crate::engine::account_lookup::AccountReport;
use crate::engine::clock::Clock;
use crate::engine::counters::not_on_standby;
use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::engine::scan;
use crate::engine::shortfall::Shortfall;
use crate::flush;
use crate::ledger::{Denials, Reader, Remarks};
use crate::pg::{JsonbBuf, Postgres, session};

pub struct KeyUsage {
    /// `None` unless the rule is a quota.
    pub credit: Option<Amount>,
    /// The ban, exemption or scaling that applies.
    pub applied: Option<Override>,
    pub limit: Option<Amount>,
    pub reading: Reading,
    pub blocked_until: Option<Instant>,
    pub denials: Denials,
}

impl KeyUsage {
    /// Whether the key is any different from one that was never seen.
    pub fn is_known(&self) -> bool {
        self.reading.used > Amount::ZERO
            || self.blocked_until.is_some()
            || self.denials.count > 0
            || self.credit > Some(Amount::ZERO)
    }
}

/// One of a key's counters.
struct Counted {
    shape: Shape,
    called_at: Instant,
    /// Under no limit.
    reading: Reading,
    remarks: Remarks,
}

/// Whom a report is on: a key, with a context that may be partial or empty.
pub struct Customer<'a, C> {
    pub limiter: &'a Limiter,
    pub member: &'a Member,
    pub key: &'a str,
    pub context: &'a C,
    /// Those that match the context, or the values in the key.
    pub overrides: &'a Overrides,
    /// The context has the key's values.
    pub is_named: bool,
    pub now: Instant,
}

/// The shapes of a key's counters. Where the context cannot tell, they have to be searched for.
pub fn shapes(member: &Member, key: &str, context: &impl Context<Postgres>) -> Result<Vec<Shape>> {
    if let Some(shapes) = member.rule.known_shapes(context) {
        return Ok(shapes);
    }
    scan::shapes(&*flush::database()?, member, key)
}

/// The overrides on the values in a key.
pub fn overrides_of_key(
    limiter: &Limiter,
    member: &Member,
    key: &str,
    now: Instant,
) -> Result<Overrides> {
    if limiter.finder.is_empty()? {
        return Ok(Overrides::default());
    }
    limiter.finder.find(&JsonbBuf::from_value(&member.rule.context_of_key(key))?.get(), now)
}

impl<C: Context<Postgres>> Customer<'_, C> {
    /// Of a rule with several cases, this is the one that the context states, or else the one that
    /// was called last.
    pub fn usage(&self) -> Result<KeyUsage> {
        let Self { member, key, context, overrides, now, .. } = *self;
        let (rule, shapes) = (&member.rule, shapes(member, key, context)?);
        let counters =
            shapes.into_iter().map(|shape| self.read(shape)).collect::<Result<Vec<_>>>()?;
        let is_blockable =
            rule.blocks() || member.may_block(&flush::database()?, Clock::current()?)?;
        let block = is_blockable.then(|| self.read(Shape::Block)).transpose()?;
        let plan = self.plan(&counters);
        let counter = counters.iter().find(|counter| counter.shape == plan.shape);
        let policy = self.policy(plan, counter.and_then(|counter| counter.remarks.limit))?;
        let reading = counter.map_or(Reading::unlimited(now), |counter| counter.reading);
        let (mut reading, credit) = self.reading(reading, policy)?;
        let ban = overrides.ban(&self.limiter.members, context).map(|(ban, _)| ban);
        let scaling = overrides.scaling(rule, plan).map(|(scaling, _)| scaling);
        let applied = ban.or(overrides.exemption(rule)).or(scaling).cloned();
        let blocking = block.as_ref().filter(|block| block.reading.used > Amount::ZERO);
        let blocked_until = blocking.map(|block| block.reading.reset_at);
        if let Some(until) = blocked_until {
            reading = Reading { remaining: Some(Amount::ZERO), ..reading };
            reading.block(until);
        }
        let denials = counters.iter().chain(&block).map(|counter| counter.remarks.denials);
        let denials = denials.fold(Denials::NONE, Denials::plus);
        Ok(KeyUsage { credit, applied, limit: policy.limit, reading, blocked_until, denials })
    }

    fn stated_plan(&self) -> Option<Policy> {
        self.is_named.then(|| self.member.rule.stated_policy(self.context))?
    }

    /// The policy before overrides, as far as it is known.
    fn plan(&self, counters: &[Counted]) -> Policy {
        let (rule, likely) = (&self.member.rule, self.member.rule.known_policy(self.context));
        let called = counters.iter().filter(|counter| counter.called_at > 0);
        let latest = called.max_by_key(|counter| {
            let is_likely = likely.is_some_and(|policy| policy.shape == counter.shape);
            (counter.called_at, counter.reading.used > Amount::ZERO, is_likely)
        });
        let of_counter = |it: &Counted| self.plan_of(it.shape, it.remarks.limit);
        let plan = self.stated_plan().or(latest.map(of_counter)).or(likely);
        let first =
            counters.first().map(|it| Policy::new(it.shape, rule.fixed_limit(it.shape), None));
        plan.or(first).unwrap_or(Policy::UNLIMITED)
    }

    pub fn plan_of(&self, shape: Shape, latest: Option<LatestLimit>) -> Policy {
        let limit = self.member.rule.fixed_limit(shape).or(latest.map(|latest| latest.amount));
        Policy::new(shape, limit, None)
    }

    /// A plan under the overrides as they are now. One that neither the context nor the key leads
    /// to is known only from the latest call.
    pub fn policy(&self, plan: Policy, latest: Option<LatestLimit>) -> Result<Policy> {
        let rule = &self.member.rule;
        let is_exempt = self.overrides.exemption(rule).is_some();
        let scaled = self.overrides.scaling(rule, plan).map(|(_, scaled)| scaled);
        let scaled = if is_exempt { None } else { scaled };
        let Some(latest) = latest.filter(|it| it.is_scaled && self.stated_plan().is_none()) else {
            return Ok(scaled.unwrap_or(plan));
        };
        let is_fixed = rule.fixed_limit(plan.shape).is_some();
        if is_fixed && (scaled.is_some() || self.limiter.finder.paths()?.is_empty()) {
            return Ok(scaled.unwrap_or(plan));
        }
        Ok(Policy { limit: Some(latest.amount), ..plan })
    }

    /// A counter's reading under a policy. For a quota, also the credit that is left.
    pub fn reading(&self, reading: Reading, policy: Policy) -> Result<(Reading, Option<Amount>)> {
        let Self { member, key, context, now, .. } = *self;
        let reading = Reading { remaining: policy.remaining(reading.used), ..reading };
        if !member.rule.can_have(Shape::Account) {
            return Ok((reading, None));
        }
        if let Some(mut report) = AccountReport::new(member, key, policy, context, now)? {
            report.note_overrides(self.overrides);
            if let Some((of_account, credit)) = report.read()? {
                return Ok((
                    if policy.shape.is_quota() { of_account } else { reading },
                    Some(credit),
                ));
            }
        }
        Ok((reading, Some(Amount::ZERO)))
    }

    /// A counter as this transaction sees it.
    fn read(&self, shape: Shape) -> Result<Counted> {
        let target = self.member.target(self.key, shape);
        if target.placement.storage == Storage::Unlogged && session::in_recovery() {
            return Err(not_on_standby(&target));
        }
        let shortfall = match shape {
            Shape::Allocation => Shortfall::begin(self.member, self.key)?,
            _ => None,
        };
        let mut counted = target.look(&flush::database()?, Question { shape, now: self.now })?;
        if let Some(shortfall) = shortfall {
            let policy = Policy::new(shape, None, None);
            shortfall.add_to_reading(&mut counted.reading, &policy, self.now)?;
        }
        Ok(counted)
    }
}

struct Question {
    shape: Shape,
    now: Instant,
}

impl Reader for Question {
    type Output = Counted;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, remarks: Remarks) -> Counted {
        let reading = counter.read(&Policy::new(self.shape, None, None), self.now);
        Counted { shape: self.shape, called_at: counter.time(0), reading, remarks }
    }
}
