//! Correcting the periods that version 0.2.0 has charged, whose history is in a counter of its own.

use super::access::CounterMut;
use super::carrying::ESTIMATES_KEPT;
use super::cells::Cells;
use crate::account::FormerUsage;
use crate::error::Result;
use crate::line::{Carried, Label, Part, Posting, Section, Seen};
use crate::terms::{BillingPeriod, Terms};
use crate::time::{Instant, NEVER};

impl<C: Cells> CounterMut<'_, C> {
    /// Carries over a period that ended before the account knew of it.
    pub(crate) fn carry_ended(&mut self, terms: Terms, former: Option<FormerUsage>) -> Result<()> {
        let period = terms.period;
        if self.segments_of(period).next().is_some() {
            return Ok(());
        }
        let opening = self.opening();
        if opening.periods.contains_key(&period.key()) {
            return Ok(());
        }
        let (amount, limit) = match former {
            Some(FormerUsage { used, limit }) => {
                ((used - self.former_return(period)).max(0), limit)
            }
            // Credit was spent only once the allowance was gone.
            None if opening.spent_before(period) > 0 => (terms.limit, terms.limit),
            None => return Ok(()),
        };
        self.carry_former(Terms { limit, ..terms }, amount, (period.end - 1).max(0))
    }

    /// Carries over a running period of version 0.2.0 that credit alone has paid for. Under an earlier
    /// anchor or time zone, only its reservation still knows that period.
    pub(crate) fn carry_spent(&mut self, terms: Terms) -> Result<()> {
        let period = terms.period;
        if self.segments_of(period).next().is_some() || self.opening().spent_before(period) == 0 {
            return Ok(());
        }
        self.carry_former(terms, 0, self.counter.at)
    }

    fn carry_former(&mut self, terms: Terms, amount: i128, at: Instant) -> Result<()> {
        let Terms { period, limit, .. } = terms;
        let (within, surplus, is_provisional) = (None, 0, false);
        let open_until = NEVER.min(self.counter.at + ESTIMATES_KEPT);
        let carried =
            Carried { period, limit, amount, within, surplus, is_provisional, open_until };
        self.post_now(&carried.posting(self.new_position(at), Part::Main))
    }

    /// Does all that can fail of giving back what a reset or a clearing has left only in that history.
    pub(crate) fn prepare_former_return(
        &mut self,
        period: BillingPeriod,
        amount: i128,
    ) -> Result<Option<Posting>> {
        self.prepare_posting_back(former_label(period, Part::Returned), period, amount)
    }

    /// The sum of those. An edit of `keep` gives a period more than one label.
    fn former_return(&self, period: BillingPeriod) -> i128 {
        let is_return = |Seen { label, .. }: &Seen| {
            label.part == Part::Returned && label.position.number == period.former_number()
        };
        self.seen_expiring().filter(is_return).map(|line| line.sure).sum()
    }

    /// Does all that can fail of moving a return from `shared` to `own`, where that history has the charge.
    pub(crate) fn prepare_shared_return(
        &mut self,
        own: BillingPeriod,
        shared: BillingPeriod,
        amount: i128,
    ) -> Result<Option<Posting>> {
        self.prepare_posting_back(former_label(own, Part::Refunded), shared, amount)
    }
}

fn former_label(period: BillingPeriod, part: Part) -> Label {
    Label::new(Section::Expiring, period.kept_until, period.former_number(), part)
}
