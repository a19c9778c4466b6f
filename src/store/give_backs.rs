//! The rows that say what the transactions of a hosted database have given back.
//!
//! A transaction has one row with its receipt, and one for each change. Its rows are deleted or
//! replaced only under its [`Claim`], which no row's write waits for. The ids are:
//!
//! ```text
//! rule set, 0, receipt
//! rule set, 1, receipt, rule and key, a number
//! ```
//!
//! An id has only digests. So a change whose key has been erased is still found by whoever has the key.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use rate_limit_core::{Amount, Error, Id, Result, encoding};

use crate::pg::lock::{Lock, SessionLock};
use crate::pg::relation::{self, Access, Range, Relation, ScanIndex, Sees, TableLock, Tuple};
use crate::pg::transaction::Writer;
use crate::pg::{Backend, Row, Value, session};

/// Before a receipt, this makes another, whose changes are loans: what counters have too much.
pub const LOANS_OF: &str = "loans of ";

const ID: usize = 0;
const RECEIPT: usize = 1;
const RULE: usize = 2;
const KEY: usize = 3;
const AMOUNT: usize = 4;
/// The length of an id up to and with its receipt.
const SHORTEST_ID: usize = 16 + 1 + 16;
/// The same with its rule and key.
const ID_OF_KEY: usize = SHORTEST_ID + 16;
const LONGEST_ID: usize = ID_OF_KEY + 8;

/// A receipt is that of one transaction, so only one backend numbers its changes.
static CHANGES: Backend<u64> = Backend::new(0);

/// For a receipt whose changes this transaction has begun to delete, the id of the first that is left.
/// The deleted ones stay in the index until the commit, and each later scan would visit them all.
static FIRST_LEFT: Backend<BTreeMap<RowId, (Writer, RowId)>> = Backend::new(BTreeMap::new());

/// An id, or the start of one.
type RowId = Vec<u8>;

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
            rows.claim(&receipt).forget(usize::MAX)?;
        }
        Ok(())
    }

    /// Erases the key of the changes that `is_chosen` picks by rule and key, and returns how many.
    pub fn erase(rule_set: &str, is_chosen: impl Fn(&str, &str) -> bool) -> Result<usize> {
        let Some(rows) = Self::find(rule_set, Access::Write) else { return Ok(0) };
        let mut erased = 0;
        for (receipt, _) in rows.receipts()? {
            let mut chosen = BTreeSet::new();
            rows.scan(&rows.id(1, &receipt), |found| {
                chosen.extend(rule_and_key(found.row).filter(|(rule, key)| is_chosen(rule, key)));
                Ok(ControlFlow::Continue(()))
            })?;
            for (rule, key) in chosen {
                erased += rows.claim(&receipt).erase(&rule, &key)?;
            }
        }
        Ok(erased)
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
        self.insert(&numbered(self.id_of_key(receipt, rule, key)), rule, Some(key), *amount);
    }

    /// A scan can miss the rows that an erasure replaces as it commits, but two scans cannot both.
    pub fn has_key(&self, receipt: &str, rule: &str, key: &str) -> Result<bool> {
        let prefix = self.id_of_key(receipt, rule, key);
        Ok(self.has_any(&prefix)? || self.has_any(&prefix)?)
    }

    /// How much more a transaction has given back to a key than it has taken. This too scans twice.
    pub fn net(&self, receipt: &str, rule: &str, key: &str) -> Result<Amount> {
        let prefix = self.id_of_key(receipt, rule, key);
        Ok(self.sum(&prefix, |_| ())?.max(self.sum(&prefix, |_| ())?))
    }

    /// The rule and key of up to `most` changes whose key has not been erased.
    pub fn keys(&self, receipt: &str, most: usize) -> Result<Vec<(String, String)>> {
        let mut keys = Vec::new();
        self.scan(&self.id(1, receipt), |found| {
            keys.extend(rule_and_key(found.row).filter(|key| keys.last() != Some(key)));
            Ok(if keys.len() < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        Ok(keys)
    }

    /// Whether changes are left, and the keys of all have been erased.
    pub fn has_only_erased(&self, receipt: &str) -> Result<bool> {
        Ok(self.keys(receipt, 1)?.is_empty() && self.has_any(&self.id(1, receipt))?)
    }

    /// Waits if another transaction has it.
    pub fn claim<'a>(&'a self, receipt: &'a str) -> Claim<'a> {
        lock(receipt).acquire();
        Claim { rows: self, receipt }
    }

    /// `None` if another transaction has it.
    pub fn try_claim<'a>(&'a self, receipt: &'a str) -> Option<Claim<'a>> {
        lock(receipt).try_acquire().then_some(Claim { rows: self, receipt })
    }

    fn insert(&self, id: &[u8], rule: &str, key: Option<&str>, amount: Amount) {
        self.table.insert(&[
            Value::Bytes(id),
            Value::Null,
            Value::Text(rule),
            key.map_or(Value::Null, Value::Text),
            Value::Bytes(&encoding::encode(&amount, Vec::new())),
        ]);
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
        let first_left = FIRST_LEFT.with(|all| all.get(prefix.get(..SHORTEST_ID)?).cloned());
        let first = match &first_left {
            Some((writer, id)) if writer.is_live() => prefix.max(id),
            _ => prefix,
        };
        self.table.scan(Range::Between(first, &last), Sees::Newest, |found| {
            session::check_for_interrupts();
            visit(found)
        })
    }

    fn has_any(&self, prefix: &[u8]) -> Result<bool> {
        let mut has_any = false;
        self.scan(prefix, |_| {
            has_any = true;
            Ok(ControlFlow::Break(()))
        })?;
        Ok(has_any)
    }

    fn sum(&self, prefix: &[u8], then: impl Fn(Tuple<'_, '_>)) -> Result<Amount> {
        let mut sum = 0i128;
        self.scan(prefix, |found| {
            sum = sum.saturating_add(amount(found.row)?.0);
            then(found);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(Amount(sum.clamp(0, Amount::MAX.0)))
    }
}

impl Claim<'_> {
    /// Replaces a key's changes by ones without the key, and returns how many.
    fn erase(&self, rule: &str, key: &str) -> Result<usize> {
        let mut erased = 0;
        self.rows.scan(&self.rows.id_of_key(self.receipt, rule, key), |found| {
            if found.row.text(KEY).is_some() {
                let (id, amount) = (id_of(found.row), amount(found.row)?);
                found.place.delete();
                self.rows.insert(&id, rule, None, amount);
                erased += 1;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(erased)
    }

    /// Deletes a key's changes, and returns their [`GiveBacks::net`].
    pub fn take(&self, rule: &str, key: &str) -> Result<Amount> {
        self.rows.sum(&self.rows.id_of_key(self.receipt, rule, key), |found| found.place.delete())
    }

    /// Makes all the changes, times `sign`, those of another receipt.
    pub fn hand_over(&self, receipt: &str, sign: i64) -> Result<()> {
        self.rows.scan(&self.rows.id(1, self.receipt), |found| {
            let mut id = self.rows.id(1, receipt);
            id.extend(id_of(found.row).iter().take(ID_OF_KEY).skip(SHORTEST_ID));
            let (rule, key) = (text(found.row, RULE), found.row.text(KEY));
            self.rows.insert(&numbered(id), &rule, key.as_deref(), amount(found.row)?.times(sign));
            found.place.delete();
            Ok(ControlFlow::Continue(()))
        })
    }

    /// Deletes up to `most` changes, and then the receipt if none is left. Returns whether it has.
    pub fn forget(&self, most: usize) -> Result<bool> {
        let changes = self.rows.id(1, self.receipt);
        self.delete(&changes, most)?;
        Ok(!self.rows.has_any(&changes)? && self.delete(&self.rows.id(0, self.receipt), 1)? == 1)
    }

    /// Returns how many it has deleted.
    fn delete(&self, prefix: &[u8], most: usize) -> Result<usize> {
        let mut deleted = 0;
        self.rows.scan(prefix, |found| {
            if deleted == most {
                let left = (Writer::current(), id_of(found.row));
                FIRST_LEFT.with(|all| {
                    all.retain(|_, (writer, _)| writer.is_live());
                    all.insert(prefix.to_vec(), left);
                });
                return Ok(ControlFlow::Break(()));
            }
            found.place.delete();
            deleted += 1;
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(deleted)
    }
}

/// Until the result is dropped, [`wait_for_reports`] waits in other processes.
pub fn begin_report(rule_set: &str) -> SessionLock {
    Lock::Reports(lock_number(rule_set)).share_briefly()
}

pub fn wait_for_reports(rule_set: &str) {
    Lock::Reports(lock_number(rule_set)).wait_for_holders();
}

fn lock(receipt: &str) -> Lock {
    Lock::Receipt(lock_number(receipt))
}

fn lock_number(name: &str) -> u32 {
    let Id([a, b, c, d, ..]) = Id::of(name.as_bytes());
    u32::from_be_bytes([a, b, c, d])
}

fn numbered(mut id: RowId) -> RowId {
    id.extend(CHANGES.with(|changes| std::mem::replace(changes, *changes + 1)).to_be_bytes());
    id
}

fn id_of(row: Row<'_>) -> RowId {
    row.bytes(ID).unwrap_or_default().to_vec()
}

/// `None` if the key has been erased.
fn rule_and_key(row: Row<'_>) -> Option<(String, String)> {
    Some((text(row, RULE), row.text(KEY)?.into_owned()))
}

fn amount(row: Row<'_>) -> Result<Amount> {
    encoding::decode(row.bytes(AMOUNT).unwrap_or_default())
}

fn text(row: Row<'_>, column: usize) -> String {
    row.text(column).unwrap_or_default().into_owned()
}
