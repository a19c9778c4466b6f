//! Following a TRUNCATE.
//!
//! It fires the BEFORE triggers of all its tables, empties them, and fires the AFTER triggers. So
//! the rows are summed before and given back after, as by a DELETE, which takes no further lock.
//! Where that cannot be done, what is left is counted.

use std::collections::{HashMap, HashSet};

use rate_limit_core::{Amount, ErrorKind, Result};

use super::counting::{Occasion, count};
use super::holding::Holding;
use super::tracking;
use crate::engine::editing::edits;
use crate::engine::limiter::{Limiter, LimiterRef};
use crate::pg::lock::Lock;
use crate::pg::transaction::Writer;
use crate::pg::user_table::UserTable;
use crate::pg::{Backend, Oid, session, settings, trigger};

/// More than a key's entry and hold take in shared memory, besides the text of the key.
const BYTES_PER_KEY: usize = 1024;
/// The keys that are given back to may take one part in so many of `rate_limit.max_memory`.
const PARTS_OF_MEMORY: usize = 4;

/// What one TRUNCATE does to one rule set.
struct Truncation {
    writer: Writer,
    /// Tells the statement from one that its triggers run.
    trigger_depth: usize,
    limiter: LimiterRef,
    tables: HashSet<Oid>,
    /// `None` if there are too many keys, or another trigger has written to the tables since.
    sums: Option<Sums>,
}

struct Sums {
    /// By the rule's position among the members, and the key.
    amounts: HashMap<(usize, String), Amount>,
    room: usize,
}

static RUNNING: Backend<Vec<Truncation>> = Backend::new(Vec::new());

impl Truncation {
    fn new(rule_set: &str) -> Result<Self> {
        let room = settings::max_memory() / PARTS_OF_MEMORY;
        Ok(Self {
            writer: Writer::current(),
            trigger_depth: trigger::depth(),
            limiter: Limiter::find(rule_set)?,
            tables: HashSet::new(),
            sums: Some(Sums { amounts: HashMap::new(), room }),
        })
    }

    /// That of the statement whose trigger is running, if it has been begun.
    fn take(rule_set: &str) -> Option<Self> {
        let depth = trigger::depth();
        let is_own = |it: &Self| it.trigger_depth == depth && it.limiter.name == rule_set;
        RUNNING.with(|running| {
            running.retain(|truncation| truncation.writer.is_live());
            running.iter().position(is_own).map(|position| running.remove(position))
        })
    }

    /// `tracked` is the table, or one that it is a partition of.
    fn add(&mut self, table: UserTable, tracked: UserTable) -> Result<()> {
        // A partition that is newer than `rl_track` has no trigger of its own for TRUNCATE.
        for part in table.with_partitions() {
            if self.tables.insert(part.oid())
                && part.is_plain()
                && let Some(sums) = &mut self.sums
            {
                match sums.add_rows(&self.limiter, part, &tracked.name()) {
                    Err(error) if error.kind == ErrorKind::Full => self.sums = None,
                    added => added?,
                }
            }
        }
        Ok(())
    }
}

impl Sums {
    fn add_rows(&mut self, limiter: &Limiter, part: UserTable, name: &str) -> Result<()> {
        part.each_row(|row| {
            let row = limiter.row_alone(row, || name.to_owned())?;
            for (position, member) in limiter.members.iter().enumerate() {
                // A row that a rule cannot read holds nothing.
                if member.rule.is_allocation()
                    && let Ok(Some(Holding { key, amount, .. })) = Holding::of(member, &row)
                {
                    self.add(position, key, amount)?;
                }
            }
            Ok(())
        })
    }

    fn add(&mut self, rule: usize, key: String, amount: Amount) -> Result<()> {
        let size = BYTES_PER_KEY + key.len();
        let sum = self.amounts.entry((rule, key)).or_default();
        if *sum == Amount::ZERO {
            let room = self.room.checked_sub(size);
            self.room = room.ok_or_else(|| ErrorKind::Full.error("there are too many keys"))?;
        }
        sum.0 = sum.0.saturating_add(amount.0);
        Ok(())
    }
}

pub fn before(rule_set: &str, table: UserTable) -> Result<()> {
    let mut truncation = Truncation::take(rule_set);
    let is_added = truncation.as_ref().is_some_and(|it| it.tables.contains(&table.oid()));
    // A partition that has been detached still has its triggers for TRUNCATE.
    if !is_added && let Some(tracked) = tracking::tracked_ancestor(rule_set, table)? {
        let mut begun = truncation.map_or_else(|| Truncation::new(rule_set), Ok)?;
        begun.add(table, tracked)?;
        truncation = Some(begun);
    }
    RUNNING.with(|running| running.extend(truncation));
    Ok(())
}

/// Comes with the write of each tracked row.
pub fn note_write(table: Oid) {
    RUNNING.with(|running| {
        for truncation in running.iter_mut().filter(|it| it.tables.contains(&table)) {
            truncation.sums = None;
        }
    });
}

pub fn after(rule_set: &str) -> Result<()> {
    let Some(Truncation { limiter, tables, sums, .. }) = Truncation::take(rule_set) else {
        return Ok(());
    };
    let Some(sums) = sums else { return count_the_rest(rule_set, &tables) };
    for ((rule, key), amount) in sums.amounts {
        session::check_for_interrupts();
        Holding { member: &limiter.members[rule], key, amount }.give_back()?;
    }
    Ok(())
}

/// Waits for a count's locks, unless someone is waiting for a table that has been emptied. That may
/// be who has them, and Postgres would end the deadlock by failing either of the two.
fn count_the_rest(rule_set: &str, emptied: &HashSet<Oid>) -> Result<()> {
    let is_awaited =
        || emptied.iter().filter_map(|&oid| UserTable::find(oid)).any(|it| it.is_awaited());
    let refusal = |cause: &str| {
        ErrorKind::InUse.error(format!(
            "TRUNCATE must count the rows of \"{rule_set}\" again, but another transaction is \
             {cause}, and to wait could deadlock"
        ))
    };
    if is_awaited() && !Lock::Catalog.try_acquire() {
        return Err(refusal("editing rules").hint("Try again."));
    }
    edits::prepare(rule_set)?;
    let tables = tracking::tables(rule_set)?;
    for table in &tables {
        if is_awaited() && !table.with_partitions().iter().all(UserTable::try_lock) {
            let name = table.sql_name();
            return Err(refusal(&format!("writing to {name}"))
                .hint(format!("First run LOCK TABLE {name} IN SHARE ROW EXCLUSIVE MODE.")));
        }
        table.lock_with_partitions();
    }
    // The rule set may have been deleted during the wait.
    if !tables.is_empty() {
        count(rule_set, &tables, Occasion::Removal, emptied)?;
    }
    Ok(())
}
