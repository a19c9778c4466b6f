//! What the transactions of a hosted database have given back, until they are known to have committed.
//!
//! The limiter commits first, so such a transaction can fail with its rows still there. It therefore
//! notes what it gives back under a receipt, by which a later call learns how it has ended. What a
//! failed one has given back is charged again. Until then, no other row may take it.
//!
//! A counter stops at 0, so until then it may not have what one of those rows gives back anew. Such
//! a row first takes a loan of that amount, which a later call repays once the counter has it all.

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
use crate::store::give_backs::{self, Change, GiveBacks, LOANS_OF};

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

/// What transactions that may not have committed have given back to one key, by receipt.
pub type Owed = HashMap<String, Amount>;

pub struct Unconfirmed<'a> {
    limiter: &'a Limiter,
    /// The receipts of other transactions.
    pub others: Vec<String>,
    own: Option<String>,
    /// The receipts of loans, and whether each is this transaction's.
    loans: Vec<(String, bool)>,
}

impl<'a> Unconfirmed<'a> {
    pub fn read(limiter: &'a Limiter) -> Result<Self> {
        let mut read = Self { limiter, others: Vec::new(), own: None, loans: Vec::new() };
        for (receipt, is_own) in read.rows(Access::Read)?.receipts()? {
            if receipt.starts_with(LOANS_OF) {
                read.loans.push((receipt, is_own));
            } else if is_own {
                read.own = Some(receipt);
            } else {
                read.others.push(receipt);
            }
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
        for receipt in self.others.iter().chain(self.loans_of_others()) {
            if self.has_changed(receipt, holdings)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn has_changed(&self, receipt: &str, holdings: &[&Holding<'_>]) -> Result<bool> {
        let rows = self.rows(Access::Read)?;
        for Holding { member, key, .. } in holdings {
            if rows.has_key(receipt, &member.identity.rule, key)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn owed(&self, holding: &Holding<'_>, outcomes: &Outcomes) -> Result<Owed> {
        let mut owed = Owed::new();
        for receipt in &self.others {
            if outcomes.get(receipt).is_none_or(|&outcome| outcome == Outcome::Aborted) {
                let rows = self.rows(Access::Read)?;
                let amount = rows.net(receipt, &holding.member.identity.rule, &holding.key)?;
                owed.extend((amount > Amount::ZERO).then(|| (receipt.clone(), amount)));
            }
        }
        Ok(owed)
    }

    /// Charges again what failed transactions have given back, and first to the keys of `holdings`.
    /// Passes over one that another is clearing up. Returns the receipts that are no longer needed.
    /// Repays loans likewise.
    pub fn resolve(&self, outcomes: &Outcomes, holdings: &[&Holding<'_>]) -> Result<Vec<String>> {
        let mut forgotten = Vec::new();
        for (receipt, outcome) in self.ended(outcomes) {
            if outcome == Outcome::Aborted {
                self.settle(receipt, holdings, |_| Ok(true), Holding::take)?;
            } else if let Some(claim) = self.rows(Access::Write)?.try_claim(receipt)
                && claim.forget(BATCH)?
            {
                forgotten.push(receipt.to_owned());
            }
        }
        for loan in self.loans_of_others() {
            let is_whole = |key: &Holding<'_>| Ok(self.owed(key, outcomes)?.is_empty());
            self.settle(loan, holdings, is_whole, |it| it.give_back().map(drop))?;
        }
        Ok(forgotten)
    }

    /// Deletes the notes of the keys that are due, and has `apply` change their counters.
    fn settle(
        &self,
        receipt: &str,
        holdings: &[&Holding<'_>],
        is_due: impl Fn(&Holding<'a>) -> Result<bool>,
        apply: impl Fn(&Holding<'a>) -> Result<()>,
    ) -> Result<()> {
        let rows = self.rows(Access::Write)?;
        // Only a row of an erased key can settle that key, so any other leaves the claim to it.
        if rows.has_only_erased(receipt)? && !self.has_changed(receipt, holdings)? {
            return Ok(());
        }
        let Some(claim) = rows.try_claim(receipt) else { return Ok(()) };
        if !receipt.starts_with(LOANS_OF) {
            // A report that began before these notes came must not find them gone as well.
            give_backs::wait_for_reports(&self.limiter.name);
        }
        let first = holdings.iter().map(|it| (it.member.identity.rule.clone(), it.key.clone()));
        for (rule, key) in first.chain(rows.keys(receipt, BATCH)?) {
            let Some(member) = self.limiter.allocations().find(|it| it.identity.rule == rule)
            else {
                claim.take(&rule, &key)?;
                continue;
            };
            let mut holding = Holding { member, key, amount: Amount::ZERO };
            if is_due(&holding)? {
                holding.amount = claim.take(&rule, &holding.key)?;
            }
            if holding.amount > Amount::ZERO {
                apply(&holding)?;
            }
        }
        claim.forget(0).map(drop)
    }

    fn loans_of_others(&self) -> impl Iterator<Item = &String> {
        self.loans.iter().filter(|(_, is_own)| !is_own).map(|(loan, _)| loan)
    }

    /// Comes after [`Self::resolve`], and before a row gives back. Takes a loan for each key that
    /// another transaction is charging again.
    pub fn borrow(&self, returned: &[Holding<'_>], outcomes: &Outcomes) -> Result<()> {
        let Some(own) = &self.own else { return Ok(()) };
        let has_failed = |receipt| outcomes.get(&receipt) == Some(&Outcome::Aborted);
        let mut has_loans = self.loans.iter().any(|&(_, is_own)| is_own);
        for holding in returned {
            if self.owed(holding, outcomes)?.into_keys().any(has_failed) {
                let (rows, loans) = (self.rows(Access::Write)?, format!("{LOANS_OF}{own}"));
                if !std::mem::replace(&mut has_loans, true) {
                    rows.add_receipt(&loans);
                }
                rows.add(&loans, &change(holding, 1));
                holding.take()?;
            }
        }
        Ok(())
    }

    /// The other transactions that the caller can clear up.
    fn ended(&self, outcomes: &Outcomes) -> impl Iterator<Item = (&str, Outcome)> {
        let known = self.others.iter().filter_map(|it| Some((it.as_str(), *outcomes.get(it)?)));
        known.filter(|&(_, outcome)| outcome != Outcome::Committed)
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
        for (other, outcome) in self.ended(outcomes) {
            // Whoever has the claim may roll back, and its notes would be charged on top of the count.
            let claim = rows.claim(other);
            if outcome == Outcome::Aborted {
                claim.hand_over(own, 1)?;
            }
            claim.forget(usize::MAX)?;
        }
        for (loan, _) in &self.loans {
            let claim = rows.claim(loan);
            claim.hand_over(own, -1)?;
            claim.forget(0)?;
        }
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
