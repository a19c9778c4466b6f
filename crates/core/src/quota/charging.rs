//! Charging a key's account.

use super::pair::Quota;
use crate::amount::Amount;
use crate::counter::Booking;
use crate::counters::{Counters, Handle};
use crate::error::Result;
use crate::line::Posting;
use crate::terms::Standing;
use crate::time::Instant;

/// A charge of an account that can no longer fail.
pub(crate) struct AccountCharge {
    pub account: Handle,
    pub posting: Posting,
    pub booking: Booking,
    /// The standing afterwards, unless it has to be read anew.
    pub standing: Option<Standing>,
}

impl Quota<'_> {
    /// `open_until` is until when the charge may be taken back. `None` if the key has no account.
    pub(crate) fn prepare_charge(
        &self,
        counters: &mut impl Counters,
        cost: Amount,
        open_until: Instant,
        now: Instant,
    ) -> Result<Option<AccountCharge>> {
        let Some(opened) = self.open(counters, now) else { return Ok(None) };
        let survey = self.bring_up_to_date(counters, &opened)?;
        let late = self.account.late.as_deref();
        let period = late.map_or(opened.situation.period, |late| late.period);
        let mut terms = self.account.terms(self.policy, period);
        if late.is_none() {
            terms.clearing = opened.situation.clearing();
        }
        let charge = counters.with(opened.handle, |counter| {
            if let Some(late) = late {
                counter.carry_ended(terms, late.former)?;
                // The call has today's plan and overrides, which must not change a closed bill.
                terms = counter.latest_terms(late.period, &opened.situation.usage).unwrap_or(terms);
            }
            if cost == Amount::ZERO {
                return counter.prepare_empty_charge(terms, open_until);
            }
            counter.prepare_charge(survey.open_segment, terms, cost, open_until)
        })?;
        self.keep_listed(counters, &opened, &survey, &charge);
        let standing = (late.is_none() && cost > Amount::ZERO)
            .then(|| survey.standing.after_charge(cost.0, &terms, true));
        let (posting, booking) = charge;
        Ok(Some(AccountCharge { account: opened.handle, posting, booking, standing }))
    }
}
