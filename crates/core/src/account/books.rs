//! The replay of an account's facts, which derives who paid. Amounts are in millionths.
//!
//! What other transactions have yet to commit counts if it leaves the key less, as a charge or a
//! revocation does, and otherwise not. So the balance is never above what any outcome will leave.

use std::collections::BTreeMap;
use std::ops::RangeFrom;

use super::facts::Fact;
use super::wallet::{Credit, Wallet};
use crate::amount::Amount;
use crate::calendar::Period;
use crate::line::{Carried, Item, Kept, Position, Running};
use crate::terms::{
    BillingPeriod, CreditSource, CreditTerms, PeriodKey, Standing, Terms, Totals, UNLIMITED,
};
use crate::time::{Instant, NEVER};

#[derive(Debug, Clone, Copy)]
pub(crate) struct PeriodBook {
    /// All that was charged, less what has come back.
    pub used: i128,
    pub totals: Totals,
    pub running: Running,
}

impl PeriodBook {
    pub fn new(period: BillingPeriod) -> Self {
        let running = Running {
            period,
            allowance: 0,
            debt: 0,
            former_excess: 0,
            carried: 0,
            surplus: 0,
            open_until: 0,
            is_charged: false,
            was_reset: false,
            lifted: false,
        };
        Self { used: 0, totals: Totals::default(), running }
    }

    /// Adds a charge that takes `taken` of the allowance, and pays up to `paid` of it and of the
    /// debt. Returns how much that was.
    fn add(&mut self, amount: i128, taken: i128, paid: i128) -> i128 {
        self.used += amount;
        self.running.allowance += taken;
        self.running.debt += amount;
        self.totals.overage += amount;
        self.lower_debt(paid)
    }

    /// Takes up to `amount` off its debt, and returns how much.
    fn lower_debt(&mut self, amount: i128) -> i128 {
        let lowered = amount.min(self.running.debt);
        self.running.debt -= lowered;
        self.totals.overage = (self.totals.overage - lowered).max(0);
        lowered
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Books {
    /// The time that the replay has reached.
    pub at: Instant,
    pub periods: BTreeMap<PeriodKey, PeriodBook>,
    pub wallet: Wallet,
    /// The terms of the latest charge that is sure.
    pub latest: Option<Terms>,
    /// The least that could roll over under the charges of other transactions since then.
    pub unsure_limit: Option<i128>,
    /// The end of the latest period that has rolled over.
    pub rolled_until: Instant,
    /// The latest clearing of the rule that the account has followed.
    pub clearing: i64,
    /// The credit that version 0.2.0 spent in the period that ends at each instant.
    pub spent_before: BTreeMap<Instant, i128>,
    /// What has been carried over, and clearings: whoever relies on one must also commit it.
    pub shared: Vec<Fact>,
    pub kept: Option<Kept>,
}

impl Books {
    pub fn apply(&mut self, fact: &Fact) {
        self.advance(fact.position.at);
        let Some(main) = fact.main else {
            if let Some(period) = fact.period {
                self.give_back(period, fact.sure_back);
            }
            return;
        };
        match main.item {
            Item::Charges { terms, open_until } => {
                self.follow_clearing(fact);
                self.note_terms(terms, fact);
                let running = &mut self.period(terms.period).running;
                running.open_until = open_until.max(running.open_until);
                self.charge(terms.period, fact.net(), terms.limit, fact.is_sure());
            }
            Item::Carried(carried) => self.carry(carried, fact),
            Item::Surplus(terms) => self.add_surplus(terms, fact),
            Item::TopUp(grant) => {
                let (granted, amount) = (fact.position, main.sure);
                self.wallet.add(Credit { grant, granted, amount, left: amount });
                self.pay_debts();
                self.note_keep(grant.keep, granted.at);
            }
            Item::Revocation(credit) if fact.is_sure() => self.wallet.end(credit, fact.position.at),
            // It may be rolled back, so segments must still end at the credit's expiry.
            Item::Revocation(credit) => self.wallet.freeze(credit),
            Item::Reset { clearing } => self.reset(clearing, fact),
            Item::Idle { period, lifted } => self.add_idle(period, lifted),
            _ => {}
        }
    }

    /// Lets time pass, so that periods end and credit expires.
    pub fn advance(&mut self, to: Instant) {
        while let Some(end) = self.next_period_end().filter(|&end| end <= to) {
            let ending = self.running().take_while(|book| book.running.period.end == end);
            let rolled: Vec<_> = ending.filter_map(|book| self.rollover(book)).collect();
            self.at = end;
            self.wallet.expire(end);
            for credit in rolled {
                self.rolled_until = end;
                self.wallet.add(credit);
            }
            self.pay_debts();
        }
        self.at = self.at.max(to);
        self.wallet.expire(self.at);
    }

    /// Until when time alone changes nothing. A segment has no charges on both sides of this.
    pub fn next_change(&self) -> Instant {
        self.next_period_end()
            .into_iter()
            .chain(self.wallet.next_expiry())
            .fold(NEVER, Instant::min)
    }

    /// The standing in the running periods of one length. There are several only after a change of
    /// anchor or time zone.
    pub fn standing(&self, cycle: Option<Period>) -> Standing {
        let rolling = self.latest.filter(Terms::rolls_over).map(|latest| latest.period.end);
        let rolls_over = rolling.is_some();
        let mut standing =
            Standing { credit: self.wallet.total(), rolls_over, ..Standing::default() };
        for book in self.running_in(cycle).filter(|book| book.running.is_charged || book.used > 0) {
            if standing.used() == 0 {
                standing.grows_at = book.running.period.end;
            }
            standing.allowance += book.running.allowance;
            standing.debt += book.running.debt;
            standing.former_excess += book.running.former_excess;
            if standing.until == 0 || book.running.allowance + book.running.debt > 0 {
                standing.until = book.running.period.end;
            }
        }
        if let Some(end) = rolling.filter(|&end| end > self.at) {
            standing.grows_at = end.min(standing.grows_at);
        }
        standing
    }

    /// Whether a running period of one length has had a charge, or its sum has been carried over.
    pub fn is_charged(&self, cycle: Option<Period>) -> bool {
        self.running_in(cycle).any(|book| book.running.is_charged)
    }

    /// The credit that version 0.2.0 spent in a period that has yet to be carried over.
    pub fn spent_before(&self, period: BillingPeriod) -> i128 {
        self.spent_before.get(&period.end).map_or(0, |&spent| spent.max(0))
    }

    /// The terms of a period's latest charge.
    pub fn latest_terms(&self, period: BillingPeriod) -> Option<Terms> {
        if let Some(latest) = self.latest
            && latest.period.key() == period.key()
        {
            return Some(latest);
        }
        let book = self.periods.get(&period.key()).filter(|book| book.running.is_charged)?;
        Some(Terms::new(book.running.period, Some(Amount(book.totals.limit))))
    }

    /// Whether an opening can tell who pays for a charge at a period's end. Once it is past that
    /// end, it no longer knows what the credit of that time went on to pay.
    pub fn can_charge(&self, period: BillingPeriod) -> bool {
        period.end > self.at || !self.wallet.spans(period.end)
    }

    /// Whether an opening can tell who paid for the newest of its charges in a period.
    pub fn can_refund(&self, period: BillingPeriod) -> bool {
        // Periods that overlap share an allowance, so what one gives back may pay for another.
        let may_gain = |book: &PeriodBook| {
            let other = book.running.period;
            let overlaps = other.start < period.end && period.start < other.end;
            overlaps
                && other.cycle == period.cycle
                && other.end != period.end
                && book.totals.overage + book.totals.credit_used > 0
        };
        if self.periods.values().any(may_gain) {
            return false;
        }
        self.periods.get(&period.key()).is_none_or(|book| {
            let has_rolled_over = book.running.period.rolls_until > 0 && period.end <= self.at;
            book.totals.credit_used == 0 && !book.running.was_reset && !has_rolled_over
        })
    }

    /// The same for any one of them.
    pub fn can_return(&self, period: BillingPeriod) -> bool {
        self.can_refund(period)
            && self.periods.get(&period.key()).is_none_or(|book| book.totals.overage == 0)
    }

    /// Lets a period pass with no charge, as a call after it would. See [`Item::Idle`].
    pub fn add_idle(&mut self, period: BillingPeriod, lifted: bool) {
        self.period(period).running.lifted = lifted;
    }

    pub fn running_in(&self, cycle: Option<Period>) -> impl Iterator<Item = &PeriodBook> {
        self.running().filter(move |book| book.running.period.cycle == cycle)
    }

    pub fn running(&self) -> impl Iterator<Item = &PeriodBook> {
        self.periods.range(ending_after(self.at)).map(|(_, book)| book)
    }

    fn next_period_end(&self) -> Option<Instant> {
        self.running().next().map(|book| book.running.period.end)
    }

    pub(super) fn period(&mut self, period: BillingPeriod) -> &mut PeriodBook {
        self.periods.entry(period.key()).or_insert_with(|| PeriodBook::new(period))
    }

    fn note_terms(&mut self, terms: Terms, fact: &Fact) {
        self.note_keep((terms.period.kept_until - terms.period.end).max(0), fact.position.at);
        let book = self.period(terms.period);
        let kept_until = terms.period.kept_until.max(book.running.period.kept_until);
        book.running.period = BillingPeriod { kept_until, ..terms.period };
        book.running.is_charged = true;
        book.totals.limit = terms.limit;
        if !fact.is_sure() {
            // If it commits, the periods that overlap its own roll nothing over.
            let rolls_over = terms.rolls_over() && self.running().nth(1).is_none();
            let least = if rolls_over { terms.limit.min(terms.plan_limit) } else { 0 };
            let least = if least == UNLIMITED { 0 } else { least };
            self.unsure_limit = Some(least.min(self.unsure_limit.unwrap_or(least)));
        } else if terms.period.end > self.at {
            (self.latest, self.unsure_limit) = (Some(terms), None);
        }
    }

    /// Pays from the allowance, then from credit. The rest is overage.
    pub(super) fn charge(
        &mut self,
        period: BillingPeriod,
        amount: i128,
        limit: i128,
        is_sure: bool,
    ) {
        if period.end <= self.at {
            return self.charge_ended(period, amount, limit, is_sure);
        }
        let (taken, covered) = self.standing(period.cycle).cover(amount, limit, is_sure);
        let for_others = covered - self.period(period).add(amount, taken, covered);
        // Where periods overlap, a debt that is covered still ends with its own.
        let mut moved = 0;
        for (key, book) in self.periods.range_mut(ending_after(self.at)) {
            if key.cycle == period.cycle {
                let lowered = book.lower_debt(for_others - moved);
                book.running.allowance += lowered;
                moved += lowered;
            }
        }
        self.period(period).running.allowance -= moved;
        self.pay_debts();
    }

    /// The same for a period whose end is already in the opening. See [`Self::can_charge`].
    fn charge_ended(&mut self, period: BillingPeriod, amount: i128, limit: i128, is_sure: bool) {
        let book = self.period(period);
        let Running { allowance, debt, .. } = book.running;
        let standing = Standing { allowance, debt, ..Standing::default() };
        let (taken, covered) = standing.cover(amount, limit, is_sure);
        book.add(amount, taken, covered);
    }

    fn pay_debts(&mut self) {
        for (_, book) in self.periods.range_mut(ending_after(self.at)) {
            let paid = book.lower_debt(self.wallet.spend(book.running.debt));
            book.totals.credit_used += paid;
        }
    }

    fn carry(&mut self, carried: Carried, fact: &Fact) {
        let carried = self.beside_surplus(carried);
        let Carried { period, limit, amount, within, surplus, .. } = carried;
        self.shared.push(*fact);
        self.note_terms(carried.terms(), fact);
        let spent = self.spent_before.remove(&period.end).unwrap_or(0).max(0);
        // The same sum may be carried over twice, around an undone erasure.
        let amount = (amount - surplus - self.period(period).running.carried).max(0);
        let before = self.standing(period.cycle);
        let total = before.allowance + amount;
        let book = self.period(period);
        book.running.open_until = book.running.open_until.max(carried.open_until);
        book.used += spent;
        book.totals.credit_used += spent;
        book.totals.carried += amount + spent;
        book.running.carried += amount;
        if within.is_none() {
            book.running.former_excess += (total - limit - before.former_excess).min(amount).max(0);
        }
        self.charge(period, amount, within.unwrap_or(total.max(limit)), true);
        self.give_back(period.key(), fact.sure_back);
    }

    /// Lowers a period's usage where the charges are no longer known apart. The last to pay is
    /// the first to get something back.
    fn give_back(&mut self, period: PeriodKey, amount: i128) {
        let Some(book) = self.periods.get_mut(&period) else { return };
        let mut rest = amount.min(book.used);
        book.used -= rest;
        rest -= book.lower_debt(rest);
        let credit = rest.min(book.totals.credit_used);
        book.totals.credit_used -= credit;
        rest -= credit;
        let allowance = rest.min(book.running.allowance);
        book.running.allowance -= allowance;
        book.totals.overage = (book.totals.overage - (rest - allowance)).max(0);
        if credit > 0 {
            self.wallet.restore(credit);
            self.pay_debts();
        }
    }

    fn reset(&mut self, clearing: i64, fact: &Fact) {
        let is_repeat = clearing > 0 && clearing <= self.clearing;
        if clearing > self.clearing && !fact.is_sure() {
            self.shared.push(*fact);
        }
        if !is_repeat && fact.is_sure() {
            self.free_allowance(clearing);
        }
    }

    /// Comes before a segment. An erasure or a crash may have taken the clearing that this came after,
    /// and a later call would put that back after the segment.
    pub fn follow_clearing(&mut self, segment: &Fact) {
        let Some(Item::Charges { terms, .. }) = segment.main.map(|main| main.item) else { return };
        let is_clearing =
            |it: &Fact| it.main.is_some_and(|it| matches!(it.item, Item::Reset { .. }));
        if terms.clearing > self.clearing
            && (segment.is_sure() || !self.shared.iter().any(is_clearing))
        {
            self.free_allowance(terms.clearing);
        }
    }

    pub(super) fn free_allowance(&mut self, clearing: i64) {
        self.clearing = self.clearing.max(clearing);
        for (_, book) in self.periods.range_mut(ending_after(self.at)) {
            book.running = Running {
                allowance: 0,
                debt: 0,
                former_excess: 0,
                was_reset: true,
                ..book.running
            };
            if clearing > 0 {
                (book.running.carried, book.running.surplus) = (0, 0);
            }
        }
    }

    /// The credit that a period leaves as it ends.
    fn rollover(&self, book: &PeriodBook) -> Option<Credit> {
        let (latest, period) = (self.latest.filter(Terms::rolls_over)?, book.running.period);
        let is_idle = latest.period.key() != period.key();
        // After a change of calendar periods overlap, and time must not roll over twice.
        let overlaps = period.start < latest.period.end.max(self.rolled_until);
        if is_idle && (overlaps || period.cycle != latest.period.cycle) {
            return None;
        }
        let override_has_ended = latest.override_until < period.end || book.running.lifted;
        let limit = if is_idle && override_has_ended { latest.plan_limit } else { latest.limit };
        let amount = limit.min(self.unsure_limit.unwrap_or(limit)) - book.running.allowance;
        if limit == UNLIMITED || period.rolls_until <= period.end {
            return None;
        }
        // One of no amount still has an expiry, at which segments must end.
        let grant =
            CreditTerms { source: CreditSource::Rollover, expires_at: period.rolls_until, keep: 0 };
        let (granted, amount) = (Position { at: period.end, number: 0 }, amount.max(0));
        Some(Credit { grant, granted, amount, left: amount })
    }
}

fn ending_after(at: Instant) -> RangeFrom<PeriodKey> {
    PeriodKey { end: at + 1, cycle: None }..
}
