//! What a row holds of an allocation, and adding that to a counter or taking it off.

use rate_limit_core::host::Context;
use rate_limit_core::rule::Counts;
use rate_limit_core::time::Instant;
use rate_limit_core::{
    Act, Amount, Applying, Call, Claim, Counters, Handle, Id, Policy, Result, Shape, decide,
};

use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, PinnedCounters};
use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::engine::row_context::{RL, RowContext};
use crate::ledger::Target;
use crate::pg::json_encoder::Field;
use crate::pg::{JsonbBuf, Postgres, Row};
use crate::shmem::{commits, partition_of};

const NO_LIMIT: Policy = Policy::new(Shape::Allocation, None, None);

impl Limiter {
    pub fn allocations(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.rule.is_allocation())
    }

    /// All that an allocation's key, cost and `when` may read: the row, and its table's name.
    pub fn row_alone<'a>(
        &self,
        row: Row<'a>,
        table: impl FnOnce() -> String,
    ) -> Result<RowContext<'a>> {
        let mut context = RowContext::new(Some(row), |column| self.reads.touches(&[column]))?;
        if self.reads.touches(&[RL, "table"]) {
            context.rl = Some(JsonbBuf::object(&[("table", Field::Text(Some(&table())))]));
        }
        Ok(context)
    }
}

/// An amount of one key's allocation.
pub struct Holding<'a> {
    pub member: &'a Member,
    pub key: String,
    pub amount: Amount,
}

impl<'a> Holding<'a> {
    /// `None` if the row holds nothing.
    pub fn of(member: &'a Member, row: &impl Context<Postgres>) -> Result<Option<Self>> {
        Ok(member.rule.holding(row)?.map(|(key, amount)| Self { member, key, amount }))
    }

    pub(super) fn target(&self) -> Target<'_> {
        self.member.target(&self.key, Shape::Allocation)
    }

    pub(super) fn id(&self) -> Id {
        self.target().identity.id()
    }

    /// Adds this to the key's usage, whatever its limit.
    pub(super) fn take(&self) -> Result<()> {
        let (mut pinned, clock) = (PinnedCounters::new(Intent::Change)?, Clock::current()?);
        let usage = pinned.add(self.target(), Counts::Commits)?;
        pinned.with_locked(|locked| charge(locked, usage, self.amount, clock.now()))
    }

    /// Takes this off the key's usage. Returns how much of it the counter did not have.
    pub(super) fn give_back(&self) -> Result<Amount> {
        let (mut pinned, clock) = (PinnedCounters::new(Intent::Change)?, Clock::current()?);
        let Some(usage) = pinned.add_to_lower(self.target(), Counts::Commits)? else {
            return Ok(self.amount);
        };
        // A row can be deleted a moment before the commit that inserted it has made its charge
        // final, and only what is final can be refunded.
        commits::await_visible(partition_of(self.id()));
        pinned.with_locked(|locked| {
            let now = clock.now();
            Ok(locked.with(usage, |counter| {
                counter.advance(&NO_LIMIT, now);
                let before = counter.read(&NO_LIMIT, now).used;
                counter.refund(self.amount);
                Amount(self.amount.0 - (before.0 - counter.read(&NO_LIMIT, now).used.0))
            }))
        })
    }
}

pub(super) fn charge(
    counters: &mut impl Counters,
    usage: Handle,
    cost: Amount,
    now: Instant,
) -> Result<()> {
    let mut rule = Applying::new((), Claim::new(NO_LIMIT, cost));
    rule.usage = Some(usage);
    decide(&mut [rule], counters, Call::booking(Act::Charge), now)?;
    Ok(())
}
