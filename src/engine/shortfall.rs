//! What an allocation's counter lacks of the rows that a hosted database has committed.
//!
//! The limiter commits first. So rows that have given back are still there while the hosted commit
//! is in progress, and for good if it fails. A report to the hosted database therefore adds what
//! was given back under each receipt that is not known to have committed, and takes off any loans.
//!
//! hosted/limiter.sql says in a setting that a call is such a report. Any other caller gets the
//! counter as it is, since only the hosted database can tell how its transactions have ended.

use std::collections::{BTreeSet, HashMap};
use std::ffi::CStr;

use rate_limit_core::counter::Reading;
use rate_limit_core::time::{Instant, NEVER};
use rate_limit_core::{Amount, Applying, Policy, Reason, Result};
use serde_json::json;

use super::member::{ApplyingRule, Member};
use crate::pg::lock::SessionLock;
use crate::pg::relation::Access;
use crate::pg::session;
use crate::store::give_backs::{self, GiveBacks, LOANS_OF};

/// A JSON array of the receipts that are known to have committed. It is set only for a report.
const COMMITTED: &CStr = c"rate_limit_endpoint.committed";
/// A JSON array of the receipts that the report has counted, for the hosted database to look up.
const COUNTED: &CStr = c"rate_limit_endpoint.counted";

/// That of one key. The notes are read both before and after the counter, and the larger counts:
/// in between, one commit can lower the counter and add notes, and another raise it and delete them.
/// Both cannot happen to the same notes, since nobody starts to charge any again meanwhile.
pub struct Shortfall<'a> {
    member: &'a Member,
    key: String,
    committed: BTreeSet<String>,
    before: HashMap<String, Amount>,
    _report: SessionLock,
}

impl<'a> Shortfall<'a> {
    /// Comes before the counter is read. `None` unless this is a hosted report on an allocation.
    pub fn begin(member: &'a Member, key: &str) -> Result<Option<Self>> {
        let committed = member.rule.is_allocation().then(|| receipts_in(COMMITTED));
        let Some(committed) = committed.flatten() else { return Ok(None) };
        let (key, _report) = (key.to_owned(), give_backs::begin_report(&member.rule_set));
        let begun = Self { member, key, committed, before: HashMap::new(), _report };
        Ok(Some(Self { before: begun.by_receipt()?, ..begun }))
    }

    fn by_receipt(&self) -> Result<HashMap<String, Amount>> {
        let rows = GiveBacks::open(&self.member.rule_set, Access::Read)?;
        let (rule, mut amounts) = (&self.member.identity.rule, HashMap::new());
        for (receipt, is_own) in rows.receipts()? {
            let is_loan = receipt.starts_with(LOANS_OF);
            if is_loan || !(is_own || self.committed.contains(&receipt)) {
                let amount = rows.net(&receipt, rule, &self.key)?;
                amounts.insert(receipt, amount.times(if is_loan { -1 } else { 1 }));
            }
        }
        Ok(amounts)
    }

    pub fn add_to_reading(
        self,
        reading: &mut Reading,
        policy: &Policy,
        now: Instant,
    ) -> Result<()> {
        let (after, mut used) = (self.by_receipt()?, reading.used.0);
        let mut counted = receipts_in(COUNTED).unwrap_or_default();
        for receipt in BTreeSet::from_iter(self.before.keys().chain(after.keys())) {
            let [before, after] = [&self.before, &after].map(|it| it.get(receipt).copied());
            let amount = before.unwrap_or_default().max(after.unwrap_or_default());
            used += amount.0;
            counted.extend((amount > Amount::ZERO).then(|| receipt.clone()));
        }
        session::set_local(COUNTED, &json!(counted).to_string());
        let used = Amount(used.max(0));
        let reset_at = if used > Amount::ZERO { NEVER } else { now };
        *reading = Reading { used, remaining: policy.remaining(used), reset_at };
        Ok(())
    }

    /// For a peek. No time frees an allocation, and it has no blocks.
    pub fn add_to_verdict(self, rule: &mut ApplyingRule<'_>, now: Instant) -> Result<()> {
        let Applying { claim, verdict, .. } = rule;
        self.add_to_reading(&mut verdict.reading, &claim.policy, now)?;
        verdict.refill_at = verdict.reading.reset_at;
        if verdict.reason != Some(Reason::Cost) {
            let wanted = verdict.reading.used.0 + claim.cost.0;
            let fits = claim.policy.limit.is_none_or(|limit| wanted <= limit.0);
            (verdict.reason, verdict.available_at) =
                if fits { (None, now) } else { (Some(Reason::Limit), NEVER) };
        }
        Ok(())
    }
}

fn receipts_in(setting: &CStr) -> Option<BTreeSet<String>> {
    serde_json::from_str(&session::setting(setting)?).ok()
}
