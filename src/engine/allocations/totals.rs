//! Giving allocations new counters that have the sums of what rows hold.
//!
//! The counters are a new series, as after `rl_clear`, which no other transaction can see before
//! the commit. So they need no holds, and go straight into the table: a count takes no shared
//! memory, and a rollback has nothing to undo.

use std::collections::HashMap;

use rate_limit_core::local::{LocalCounter, LocalCounters};
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::StoredCounter;
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Id, Result, Shape, encoding};
use serde::{Deserialize, Serialize};

use super::holding::{self, Holding};
use crate::engine::clock::Clock;
use crate::engine::editing::clearing;
use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::pg::relation::{Access, Relation};
use crate::pg::{session, sort};
use crate::store::counters::CounterRow;
use crate::store::{Schema, TableName};

/// What a sum takes in memory, besides the text of its key.
const BYTES_PER_SUM: usize = 80;

/// Part of a counter's sum. The encoding starts with the id, so parts sort by that, and the rows
/// are written in the order of their index.
#[derive(Serialize, Deserialize)]
struct Part {
    id: [u8; 16],
    rule: usize,
    key: String,
    amount: Amount,
}

/// Sums in memory for as long as there is room. The keys that come later are left to the sort.
pub struct Totals<'a> {
    pub allocations: &'a [&'a Member],
    /// By key, for each allocation.
    sums: Vec<HashMap<Box<str>, Amount>>,
    room: usize,
    sort: &'a mut dyn FnMut(&[u8]),
}

impl Totals<'_> {
    /// `rule` is a position in [`Self::allocations`].
    pub fn add(&mut self, rule: usize, key: String, amount: Amount) {
        if let Some(sum) = self.sums[rule].get_mut(key.as_str()) {
            sum.0 = sum.0.saturating_add(amount.0);
        } else if let Some(room) = self.room.checked_sub(BYTES_PER_SUM + key.len()) {
            self.room = room;
            self.sums[rule].insert(key.into(), amount);
        } else {
            self.spill(rule, key, amount);
        }
    }

    fn spill(&mut self, rule: usize, key: String, amount: Amount) {
        let Id(id) = self.allocations[rule].identity.counter(&key, Shape::Allocation).id();
        (self.sort)(&encoding::encode(&Part { id, rule, key, amount }, Vec::new()));
    }

    fn spill_all(mut self) {
        for (rule, sums) in std::mem::take(&mut self.sums).into_iter().enumerate() {
            for (key, amount) in sums {
                session::check_for_interrupts();
                self.spill(rule, key.into(), amount);
            }
        }
    }
}

/// Makes the usage of a rule set's allocations what `count` adds up. The caller keeps out all who
/// could change it until the transaction ends.
pub(super) fn replace(
    rule_set: &str,
    count: impl FnOnce(&Limiter, &mut Totals<'_>) -> Result<()>,
) -> Result<()> {
    clearing::start_series(&Vec::from_iter(Limiter::find(rule_set)?.allocations()))?;
    let limiter = Limiter::find(rule_set)?;
    let allocations = &Vec::from_iter(limiter.allocations());
    let table = Schema::current()?.open(TableName::LoggedCounters, Access::Write)?;
    let now = Clock::current()?.now();
    let write = |sum: Part| write(&table, allocations[sum.rule], sum, now);
    let mut open: Option<Part> = None;
    sort::sorted(
        |sort| {
            let sums = vec![HashMap::new(); allocations.len()];
            let mut totals =
                Totals { allocations, sums, room: session::maintenance_memory(), sort };
            count(&limiter, &mut totals)?;
            totals.spill_all();
            Ok(())
        },
        |bytes| {
            session::check_for_interrupts();
            let part: Part = encoding::decode(bytes)?;
            match &mut open {
                Some(sum) if sum.id == part.id => {
                    sum.amount.0 = sum.amount.0.saturating_add(part.amount.0);
                    Ok(())
                }
                _ => open.replace(part).map_or(Ok(()), write),
            }
        },
    )?;
    open.map_or(Ok(()), write)
}

fn write(table: &Relation, member: &Member, sum: Part, now: Instant) -> Result<()> {
    let Part { id, key, amount, .. } = sum;
    let holding = Holding { member, key, amount };
    let identity = holding.target().identity;
    let mut counters = LocalCounters::default();
    let usage = counters.add(LocalCounter::new(identity.shape));
    holding::charge(&mut counters, usage, amount, now)?;
    let state = counters.0[usage.0].with(|counter| counter.state());
    let kind = (identity.shape, identity.first_storage);
    let counter = StoredCounter::new(kind, Storage::Logged, None, state);
    CounterRow::absent(table, Id(id)).write(&identity, &counter);
    Ok(())
}
