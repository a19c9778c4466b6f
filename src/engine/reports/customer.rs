//! One key's usage under a rule, read without taking shared memory.

use rate_limit_core::counter::{Cells, CounterMut, Reading};
use rate_limit_core::host::Context;
use rate_limit_core::overrides::{Override, Overrides};
use rate_limit_core::rule::Storage;
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Identity, Policy, Result, Shape, encoding};

use crate::engine::clock::Clock;
use crate::engine::counters::not_on_standby;
use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::engine::scan;
use crate::flush;
use crate::ledger::{Denials, Reader, Remarks, Target};
use crate::pg::{Postgres, session};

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
    limit: Option<Amount>,
    reading: Reading,
    denials: Denials,
}

/// The shapes of a key's counters. Where the context cannot tell, they have to be searched for.
pub fn shapes(member: &Member, key: &str, context: &impl Context<Postgres>) -> Result<Vec<Shape>> {
    if let Some(shapes) = member.rule.known_shapes(context) {
        return Ok(shapes);
    }
    let (found, _) = scan::find(&*flush::database()?, |counter| {
        let is_usage = counter.shape != Shape::Block && !counter.shape.is_account();
        counter.key == key && is_usage && member.owns(counter)
    })?;
    let shape = |label: &Vec<u8>| encoding::decode(label).map(|of: Identity<'_>| of.shape);
    found.keys().map(shape).collect()
}

/// Of a rule with several cases, this is the counter that was called last.
pub fn usage(
    (limiter, member): (&Limiter, &Member),
    key: &str,
    (context, overrides): (&impl Context<Postgres>, &Overrides),
    now: Instant,
) -> Result<KeyUsage> {
    let (rule, credit) = (&member.rule, member.credit(key, now)?);
    let exemption = overrides.exemption(rule);
    let scale = |policy| overrides.scaling(rule, policy).filter(|_| exemption.is_none());
    let credit_for = |shape: Shape| if shape.is_quota() { credit } else { Amount::ZERO };
    let read = |shape| {
        let scaled =
            rule.fixed_limit(shape).and_then(|it| scale(Policy::new(shape, Some(it), None)));
        let limit = scaled.map_or(limiter.fixed_limit(member, shape)?, |(_, policy)| policy.limit);
        read(member.target(key, shape), limit, credit_for(shape), now)
    };
    let counters: Vec<_> =
        shapes(member, key, context)?.into_iter().map(read).collect::<Result<_>>()?;
    let is_blockable = rule.blocks() || member.may_block(&flush::database()?, Clock::current()?)?;
    let block = is_blockable.then(|| read(Shape::Block)).transpose()?;
    let given = rule.known_policy(context);
    let called = counters.iter().filter(|counter| counter.called_at > 0);
    let latest = called.max_by_key(|counter| {
        let is_given = given.is_some_and(|policy| policy.shape == counter.shape);
        (counter.called_at, counter.reading.used > Amount::ZERO, is_given)
    });
    let (policy, mut reading) = match latest {
        Some(counter) => (Policy::new(counter.shape, counter.limit, None), counter.reading),
        None => {
            let mut fixed =
                counters.iter().map(|it| Policy::new(it.shape, rule.fixed_limit(it.shape), None));
            let own = given.or(fixed.next()).unwrap_or(Policy::UNLIMITED);
            let policy = scale(own).map_or(own, |(_, scaled)| scaled);
            let remaining = policy.with_credit(credit_for(policy.shape)).limit;
            (policy, Reading { remaining, ..Reading::unlimited(now) })
        }
    };
    let ban = overrides.ban(&limiter.members, context).map(|(ban, _)| ban);
    // Which scaling wins depends on the limit that it starts from.
    let scaling = || scale(given.filter(|it| it.shape == policy.shape).unwrap_or(policy));
    let applied = ban.or(exemption).or_else(|| Some(scaling()?.0)).cloned();
    let blocked_until =
        block.as_ref().filter(|it| it.reading.used > Amount::ZERO).map(|it| it.reading.reset_at);
    if let Some(until) = blocked_until {
        reading = Reading { remaining: Some(Amount::ZERO), ..reading };
        reading.block(until);
    }
    let denials =
        counters.iter().chain(&block).fold(Denials::NONE, |sum, counter| sum.plus(counter.denials));
    let credit = rule.can_have(Shape::Credit).then_some(credit);
    Ok(KeyUsage { credit, applied, limit: policy.limit, reading, blocked_until, denials })
}

/// A counter as this transaction sees it, under `limit` or else that of its latest call.
fn read(
    target: Target<'_>,
    limit: Option<Amount>,
    credit: Amount,
    now: Instant,
) -> Result<Counted> {
    if target.placement.storage == Storage::Unlogged && session::in_recovery() {
        return Err(not_on_standby(&target));
    }
    target.look(&flush::database()?, Question { shape: target.identity.shape, limit, credit, now })
}

struct Question {
    shape: Shape,
    limit: Option<Amount>,
    credit: Amount,
    now: Instant,
}

impl Reader for Question {
    type Output = Counted;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, remarks: Remarks) -> Counted {
        let (shape, limit) = (self.shape, self.limit.or(remarks.limit));
        let reading =
            counter.read(&Policy::new(shape, limit, None).with_credit(self.credit), self.now);
        Counted { shape, called_at: counter.time(0), limit, reading, denials: remarks.denials }
    }
}
