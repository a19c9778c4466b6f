//! What a rule says of a key's account, where there is no whole call to resolve.

use std::rc::Rc;

use super::compiled::Rule;
use super::periods::Calendar;
use crate::host::{Context, Host};
use crate::policy::Shape;
use crate::quota::Periods;
use crate::terms::BillingPeriod;
use crate::time::Instant;

impl<H: Host> Rule<H> {
    /// Whether its keys need an account even if they have no credit.
    pub fn needs_accounts(&self) -> bool {
        self.policy.values().any(|spec| spec.needs_account())
    }

    /// The same where no history is wanted.
    pub(crate) fn needs_accounts_to_decide(&self) -> bool {
        self.policy.values().any(|spec| spec.needs_account_to_decide())
    }

    /// The calendar of a key's quota of this shape, from a context that may be partial. Where that
    /// lacks the anchor, `latest` stands in: a period in which the key has been charged.
    pub fn calendar_of(
        &self,
        shape: Shape,
        context: &impl Context<H>,
        latest: Option<BillingPeriod>,
    ) -> Option<Calendar<H>> {
        if self.stated_policy(context).is_some_and(|policy| policy.shape == shape) {
            return self.policy(context).ok().and_then(|(_, (_, calendar))| calendar);
        }
        let Shape::Quota { period: Some(period) } = shape else { return None };
        let latest = latest.filter(|latest| latest.cycle == Some(period));
        let cases = self.policy.values().filter(|spec| spec.can_have(shape));
        let calendars = cases.filter_map(|spec| spec.likely_calendar(period, context, latest));
        let rolls_over = latest.is_some_and(|latest| latest.rolls_until > 0);
        calendars.min_by_key(|calendar| (calendar.rollover > 0) != rolls_over)
    }

    /// Whether every context has the same key under both rules.
    pub fn has_key_of(&self, other: &Self) -> bool {
        self.key == other.key
    }

    pub fn periods_at(&self, calendar: Calendar<H>, now: Instant) -> Rc<Periods> {
        self.last_period.at(calendar, now)
    }
}
