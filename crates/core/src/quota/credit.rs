//! Top-ups and revocations.

use super::pair::Quota;
use crate::amount::Amount;
use crate::counters::{Counters, Handle};
use crate::error::Result;
use crate::line::Posting;
use crate::terms::{CreditSource, CreditTerms};
use crate::time::Instant;

/// Changes a key's credit. `quotas` has the key under each length of period that it can have.
pub struct KeyQuotas<'a> {
    pub account: Handle,
    pub quotas: &'a [Quota<'a>],
}

impl KeyQuotas<'_> {
    pub fn top_up(
        &self,
        counters: &mut impl Counters,
        grant: CreditTerms,
        amount: Amount,
        now: Instant,
    ) -> Result<()> {
        let (at, _) = self.learn_usage(counters, now)?;
        counters.with(self.account, |counter| counter.top_up(grant, amount, at))
    }

    /// Makes the credit expire now, and returns what was left of it. `None` if it is not live.
    pub fn revoke(
        &self,
        counters: &mut impl Counters,
        source: CreditSource,
        expires_at: Instant,
        now: Instant,
    ) -> Result<Option<Amount>> {
        let (at, assumed) = self.learn_usage(counters, now)?;
        counters.with(self.account, |counter| counter.revoke(source, expires_at, &assumed, at))
    }

    /// Credit pays off the running period's overage, so the account has to know of that first. It is
    /// not replayed for this alone, so that any number of top-ups take time in line with that number.
    /// Returns the time of the change, and the lines that the account has to assume.
    fn learn_usage(
        &self,
        counters: &mut impl Counters,
        now: Instant,
    ) -> Result<(Instant, Vec<Posting>)> {
        let (mut latest, mut assumed) = (now, Vec::new());
        for quota in self.quotas {
            let Some(opened) = quota.open_to_adjust(counters, now) else { continue };
            if !counters.with(opened.handle, |it| it.knows(&opened.situation, opened.at)) {
                assumed.extend(quota.bring_up_to_date(counters, &opened)?.assumed);
            }
            latest = latest.max(opened.at);
        }
        Ok((latest, assumed))
    }
}
