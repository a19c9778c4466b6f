//! What the transactions of a hosted database have given back, until they are known to have committed.
//!
//! The limiter commits first, so such a transaction can fail with its rows still there. It therefore
//! notes what it gives back under a receipt, by which a later call learns how it has ended. What a
//! failed one has given back is charged again. Until then, no other row may take it.

use std::collections::HashMap;

use rate_limit_core::counter::{Cells, CounterMut};
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Policy, Result, Shape};

use super::holding::Holding;
use crate::engine::clock::Clock;
use crate::engine::limiter::Limiter;
use crate::engine::reports::usage;
use crate::flush;
use crate::ledger::{Reader, Remarks};
use crate::pg::Backend;
use crate::pg::relation::Access;
use crate::pg::transaction::Writer;
use crate::store::give_backs::{Change, Claim, GiveBacks};

/// How much of another transaction one call clears up, besides the keys of its own row.
const BATCH: usize = 1000;
/// The most takes that are remembered. If the transaction fails, any others stay charged. Each gives
/// a subtransaction an id, and more than 64 of those slow down every snapshot.
const MOST_EARLY_TAKES: usize = 32;

/// What has been taken before anything was given back, with its rule set. Most transactions never
/// give back, and so write no row.
static EARLY_TAKES: Backend<Vec<(Writer, String, Change)>> = Backend::new(Vec::new());

/// How a transaction has ended. One that is still committing has no outcome.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Aborted,
    /// After the caller's snapshot was taken, so the caller could not delete the receipt.
    Committed,
    /// Committed before that.
    Visible,
}

/// By receipt.
pub type Outcomes = HashMap<String, Outcome>;

pub struct Unconfirmed<'a> {
    limiter: &'a Limiter,
    /// The receipts of other transactions.
    pub others: Vec<String>,
    own: Option<String>,
}

impl<'a> Unconfirmed<'a> {
    pub fn read(limiter: &'a Limiter) -> Result<Self> {
        let mut read = Self { limiter, others: Vec::new(), own: None };
        for (receipt, is_own) in read.rows(Access::Read)?.receipts()? {
            if is_own { read.own = Some(receipt) } else { read.others.push(receipt) }
        }
        Ok(read)
    }

    /// For a rule set that gives up its name.
    pub fn discard(rule_set: &str) -> Result<()> {
        GiveBacks::discard(rule_set)
    }

    fn rows(&self, access: Access) -> Result<GiveBacks> {
        GiveBacks::open(&self.limiter.name, access)
    }

    pub fn has_receipt(&self) -> bool {
        self.own.is_some()
    }

    /// A transaction keeps its first receipt, so that all its changes can be summed.
    pub fn add_receipt(&mut self, receipt: &str) -> Result<()> {
        if self.own.is_some() {
            return Ok(());
        }
        let rows = self.rows(Access::Write)?;
        rows.add_receipt(receipt);
        // They stay in the list, since a rollback to a savepoint may drop these rows.
        for (writer, rule_set, change) in EARLY_TAKES.with(|early| early.clone()) {
            if writer.is_live() && rule_set == self.limiter.name {
                rows.add(receipt, &change);
            }
        }
        self.own = Some(receipt.to_owned());
        Ok(())
    }

    /// Whether another transaction has changed one of these keys.
    pub fn concerns(&self, holdings: &[&Holding<'_>]) -> Result<bool> {
        for receipt in &self.others {
            let rows = self.rows(Access::Read)?;
            for Holding { member, key, .. } in holdings {
                if rows.has_key(receipt, &member.identity.rule, key)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// What transactions that may not have committed have given back to this key.
    pub fn owed(&self, holding: &Holding<'_>, outcomes: &Outcomes) -> Result<Amount> {
        let mut owed = Amount::ZERO;
        for receipt in &self.others {
            if outcomes.get(receipt).is_none_or(|&outcome| outcome == Outcome::Aborted) {
                let rows = self.rows(Access::Read)?;
                owed.0 += rows.net(receipt, &holding.member.identity.rule, &holding.key)?.0;
            }
        }
        Ok(owed)
    }

    /// Charges again what failed transactions have given back, and first to the keys of `holdings`.
    /// Returns the receipts that are no longer needed.
    pub fn resolve(&self, outcomes: &Outcomes, holdings: &[&Holding<'_>]) -> Result<Vec<String>> {
        self.clear_up(outcomes, BATCH, |claim| {
            let first = holdings.iter().map(|it| (it.member.identity.rule.clone(), it.key.clone()));
            for (rule, key) in first.chain(claim.keys(BATCH)?) {
                let amount = claim.take(&rule, &key)?;
                let member = self.limiter.allocations().find(|it| it.identity.rule == rule);
                if let Some(member) = member.filter(|_| amount > Amount::ZERO) {
                    Holding { member, key, amount }.take()?;
                }
            }
            Ok(())
        })
    }

    /// Passes over a transaction that another is clearing up.
    fn clear_up(
        &self,
        outcomes: &Outcomes,
        most: usize,
        mut undo: impl FnMut(&Claim<'_>) -> Result<()>,
    ) -> Result<Vec<String>> {
        let mut forgotten = Vec::new();
        for receipt in &self.others {
            let Some(&outcome) = outcomes.get(receipt).filter(|&&it| it != Outcome::Committed)
            else {
                continue;
            };
            let rows = self.rows(Access::Write)?;
            let Some(claim) = rows.claim(receipt) else { continue };
            if outcome == Outcome::Aborted {
                undo(&claim)?;
                claim.forget(0)?;
            } else if claim.forget(most)? {
                forgotten.push(receipt.clone());
            }
        }
        Ok(forgotten)
    }

    /// Notes a row's write. Anything that is `returned` needs a receipt.
    pub fn note(&self, returned: &[Holding<'_>], taken: &[Holding<'_>]) -> Result<()> {
        let taken = taken.iter().map(|holding| change(holding, -1));
        let Some(own) = &self.own else {
            let room = EARLY_TAKES.with(|early| {
                early.retain(|(writer, ..)| writer.is_live());
                MOST_EARLY_TAKES - early.len()
            });
            for change in taken.take(room) {
                let take = (Writer::current(), self.limiter.name.clone(), change);
                EARLY_TAKES.with(|early| early.push(take));
            }
            return Ok(());
        };
        let rows = self.rows(Access::Write)?;
        let returned = returned.iter().map(|holding| change(holding, 1));
        returned.chain(taken).for_each(|change| rows.add(own, &change));
        Ok(())
    }

    /// Notes a count as giving back all usage and taking what it finds. Its totals make up for the
    /// failed transactions, unless it fails too, so it takes over what those have given back.
    pub fn note_count(
        mut self,
        receipt: &str,
        outcomes: &Outcomes,
        count: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.add_receipt(receipt)?;
        let (own, rows) = (self.own.as_deref().unwrap_or(receipt), self.rows(Access::Write)?);
        self.clear_up(outcomes, usize::MAX, |claim| {
            while let keys @ [_, ..] = &claim.keys(BATCH)?[..] {
                for (rule, key) in keys.iter().cloned() {
                    let amount = claim.take(&rule, &key)?;
                    rows.add(own, &Change { rule, key, amount });
                }
            }
            Ok(())
        })?;
        each_usage(self.limiter, |holding| rows.add(own, &change(holding, 1)))?;
        count()?;
        each_usage(&*Limiter::find(&self.limiter.name)?, |it| rows.add(own, &change(it, -1)))
    }
}

fn change(holding: &Holding<'_>, sign: i64) -> Change {
    let (rule, key) = (holding.member.identity.rule.clone(), holding.key.clone());
    Change { rule, key, amount: holding.amount.times(sign) }
}

/// Visits the usage of each key of the allocations, with this transaction's own changes.
fn each_usage(limiter: &Limiter, mut visit: impl FnMut(&Holding<'_>)) -> Result<()> {
    let (database, now) = (flush::database()?, Clock::current()?.now());
    let mut result = Ok(());
    for member in limiter.allocations() {
        usage::for_each(Some(member.identity.set()), now, |usage| {
            let counter = usage.identity;
            if counter.shape == Shape::Allocation && counter.rule == member.rule.name {
                let key = counter.key.to_owned();
                match member.target(&key, Shape::Allocation).look(&database, Used(now)) {
                    Ok(amount) => visit(&Holding { member, key, amount }),
                    Err(error) => result = Err(error),
                }
            }
        })?;
    }
    result
}

struct Used(Instant);

impl Reader for Used {
    type Output = Amount;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, _: Remarks) -> Amount {
        counter.read(&Policy::new(Shape::Allocation, None, None), self.0).used
    }
}
