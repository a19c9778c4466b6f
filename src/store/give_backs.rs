//! The rows that say what the transactions of a hosted database have given back.
//!
//! A transaction has one row with its receipt, and one for each change. No row is updated, and a
//! transaction's rows are deleted only under its [`Claim`], which nobody waits for. The ids are:
//!
//! ```text
//! rule set, 0, receipt
//! rule set, 1, receipt, rule and key, a number
//! ```

use std::ops::ControlFlow;

use rate_limit_core::{Amount, Error, Id, Result, encoding};

use crate::pg::lock::Lock;
use crate::pg::relation::{self, Access, Range, Relation, ScanIndex, Sees, TableLock, Tuple};
use crate::pg::{Backend, Row, Value, session};

const RECEIPT: usize = 1;
const RULE: usize = 2;
const KEY: usize = 3;
const AMOUNT: usize = 4;
const LONGEST_ID: usize = 16 + 1 + 16 + 16 + 8;

/// A receipt is that of one transaction, so only one backend numbers its changes.
static CHANGES: Backend<u64> = Backend::new(0);

/// What has been given back to a key. What has been taken is negative.
#[derive(Clone)]
pub struct Change {
    /// The rule's stored name.
    pub rule: String,
    pub key: String,
    pub amount: Amount,
}

/// Those of one rule set.
pub struct GiveBacks {
    table: Relation,
    rule_set: Id,
}

/// The right to delete a transaction's rows.
pub struct Claim<'a> {
    rows: &'a GiveBacks,
    receipt: &'a str,
}

impl GiveBacks {
    pub fn open(rule_set: &str, access: Access) -> Result<Self> {
        Self::find(rule_set, access).ok_or_else(Error::mismatch)
    }

    /// `None` until the extension has been updated from 0.2.0.
    fn find(rule_set: &str, access: Access) -> Option<Self> {
        let lock = TableLock::acquire(relation::find(c"give_backs")?, access);
        let table = Relation::open(lock, ScanIndex { name: c"give_backs_pkey", column: 0 })?;
        Some(Self { table, rule_set: Id::of(rule_set.as_bytes()) })
    }

    /// For a rule set that gives up its name.
    pub fn discard(rule_set: &str) -> Result<()> {
        let Some(rows) = Self::find(rule_set, Access::Write) else { return Ok(()) };
        for (receipt, _) in rows.receipts()? {
            if let Some(claim) = rows.claim(&receipt) {
                claim.forget(usize::MAX)?;
            }
        }
        Ok(())
    }

    /// Each receipt, and whether this transaction has brought it.
    pub fn receipts(&self) -> Result<Vec<(String, bool)>> {
        let mut receipts = Vec::new();
        self.scan(&[&self.rule_set.0[..], &[0]].concat(), |found| {
            receipts.push((text(found.row, RECEIPT), found.is_own()));
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(receipts)
    }

    pub fn add_receipt(&self, receipt: &str) {
        let id = self.id(0, receipt);
        let none = Value::Null;
        self.table.insert(&[Value::Bytes(&id), Value::Text(receipt), none, none, none]);
    }

    pub fn add(&self, receipt: &str, Change { rule, key, amount }: &Change) {
        let mut id = self.id_of_key(receipt, rule, key);
        id.extend(CHANGES.with(|changes| std::mem::replace(changes, *changes + 1)).to_be_bytes());
        self.table.insert(&[
            Value::Bytes(&id),
            Value::Null,
            Value::Text(rule),
            Value::Text(key),
            Value::Bytes(&encoding::encode(amount, Vec::new())),
        ]);
    }

    pub fn has_key(&self, receipt: &str, rule: &str, key: &str) -> Result<bool> {
        Ok(self.first(&self.id_of_key(receipt, rule, key))?.is_some())
    }

    /// How much more a transaction has given back to a key than it has taken.
    pub fn net(&self, receipt: &str, rule: &str, key: &str) -> Result<Amount> {
        self.sum(&self.id_of_key(receipt, rule, key), |_| ())
    }

    /// `None` if another transaction has it.
    pub fn claim<'a>(&'a self, receipt: &'a str) -> Option<Claim<'a>> {
        let Id([a, b, c, d, ..]) = Id::of(receipt.as_bytes());
        let lock = Lock::Receipt(u32::from_be_bytes([a, b, c, d]));
        lock.try_acquire().then_some(Claim { rows: self, receipt })
    }

    fn id(&self, kind: u8, receipt: &str) -> Vec<u8> {
        [&self.rule_set.0[..], &[kind], &Id::of(receipt.as_bytes()).0].concat()
    }

    fn id_of_key(&self, receipt: &str, rule: &str, key: &str) -> Vec<u8> {
        let mut id = self.id(1, receipt);
        id.extend(Id::of(&encoding::encode(&(rule, key), Vec::new())).0);
        id
    }

    fn scan(
        &self,
        prefix: &[u8],
        mut visit: impl FnMut(Tuple<'_, '_>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut last = prefix.to_vec();
        last.resize(LONGEST_ID, u8::MAX);
        self.table.scan(Range::Between(prefix, &last), Sees::Newest, |found| {
            session::check_for_interrupts();
            visit(found)
        })
    }

    fn first(&self, prefix: &[u8]) -> Result<Option<(String, String)>> {
        let mut first = None;
        self.scan(prefix, |found| {
            first = Some((text(found.row, RULE), text(found.row, KEY)));
            Ok(ControlFlow::Break(()))
        })?;
        Ok(first)
    }

    fn sum(&self, prefix: &[u8], then: impl Fn(Tuple<'_, '_>)) -> Result<Amount> {
        let mut sum = 0i128;
        self.scan(prefix, |found| {
            let Amount(amount) = encoding::decode(found.row.bytes(AMOUNT).unwrap_or_default())?;
            sum = sum.saturating_add(amount);
            then(found);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(Amount(sum.clamp(0, Amount::MAX.0)))
    }

    /// Returns how many it has deleted.
    fn delete(&self, prefix: &[u8], most: usize) -> Result<usize> {
        let mut deleted = 0;
        self.scan(prefix, |found| {
            if deleted == most {
                return Ok(ControlFlow::Break(()));
            }
            found.place.delete();
            deleted += 1;
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(deleted)
    }
}

impl Claim<'_> {
    /// The rule and key of up to `most` changes.
    pub fn keys(&self, most: usize) -> Result<Vec<(String, String)>> {
        let mut keys = Vec::new();
        self.rows.scan(&self.rows.id(1, self.receipt), |found| {
            let key = (text(found.row, RULE), text(found.row, KEY));
            if keys.last() != Some(&key) {
                keys.push(key);
            }
            Ok(if keys.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        Ok(keys)
    }

    /// Deletes a key's changes, and returns their [`GiveBacks::net`].
    pub fn take(&self, rule: &str, key: &str) -> Result<Amount> {
        self.rows.sum(&self.rows.id_of_key(self.receipt, rule, key), |found| found.place.delete())
    }

    /// Deletes up to `most` changes, and then the receipt if none is left. Returns whether it has.
    pub fn forget(&self, most: usize) -> Result<bool> {
        let changes = self.rows.id(1, self.receipt);
        self.rows.delete(&changes, most)?;
        Ok(self.rows.first(&changes)?.is_none()
            && self.rows.delete(&self.rows.id(0, self.receipt), 1)? == 1)
    }
}

fn text(row: Row<'_>, column: usize) -> String {
    row.text(column).unwrap_or_default().into_owned()
}
