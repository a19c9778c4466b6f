//! What reports show of an account: its history and its credits.

use std::collections::BTreeMap;

use super::books::Books;
use super::facts::Facts;
use super::wallet::Credit;
use crate::amount::Amount;
use crate::line::{Item, Part, Posting, Section, Seen};
use crate::terms::{BillingPeriod, CreditSource, Totals, UNLIMITED};
use crate::time::Instant;

/// One period of a key's history.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PeriodRow {
    pub start: Instant,
    pub end: Instant,
    /// As of the period's latest charge.
    pub limit: Option<Amount>,
    /// Includes `credit_used` and `overage`.
    pub used: Amount,
    pub credit_used: Amount,
    pub overage: Amount,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CreditRow {
    pub source: CreditSource,
    pub amount: Amount,
    pub remaining: Amount,
    /// Version 0.2.0 did not store it.
    pub granted_at: Option<Instant>,
    pub expires_at: Instant,
    /// The expiry that a credit from version 0.2.0 had before any revocation.
    pub granted_until: Instant,
}

/// What the history of version 0.2.0 has of a period, in millionths.
#[derive(Debug, Clone, Copy)]
pub struct FormerUsage {
    /// Without what credit paid for.
    pub(crate) used: i128,
    /// That of its latest charge.
    pub(crate) limit: i128,
}

/// A copy of an account's lines at one instant.
#[derive(Debug, Default)]
pub struct Statement {
    pub(crate) lines: Vec<Seen>,
    pub(crate) now: Instant,
}

/// A period on its way into the history.
#[derive(Clone, Copy)]
struct PeriodUsage {
    period: BillingPeriod,
    used: i128,
    totals: Totals,
}

impl Statement {
    fn section(&self, section: Section) -> impl Iterator<Item = Seen> {
        self.lines.iter().copied().filter(move |line| line.label.section == section)
    }

    /// Adds a line, in place of any with its label.
    pub(crate) fn put(&mut self, posting: Posting) {
        match self.lines.binary_search_by_key(&posting.label, |line| line.label) {
            Ok(at) => self.lines[at] = posting.into(),
            Err(at) => self.lines.insert(at, posting.into()),
        }
    }

    pub(crate) fn books(&self) -> Books {
        let mut books = Books::open(self.section(Section::Opening));
        if self.lines.iter().any(|line| matches!(line.item, Item::Surplus(_))) {
            books.reopen(self.section(Section::Expiring));
        }
        for fact in Facts::new(self.section(Section::Facts)) {
            books.apply(&fact);
        }
        books.advance(self.now);
        books
    }

    /// The credits that have not expired, and the top-ups that are still kept, oldest first.
    pub fn credits(&self) -> Vec<CreditRow> {
        let books = self.books();
        let mut credits: Vec<_> =
            books.wallet.live().chain(books.wallet.ended()).copied().collect();
        for line in self.section(Section::Expiring) {
            if let Item::Credit { grant, granted, left } = line.item {
                credits.push(Credit { grant, granted, amount: line.sure, left });
            }
        }
        credits.retain(|credit| credit.amount > 0 && credit.grant.listed_until() > self.now);
        credits.sort_by_key(|credit| credit.granted);
        let row = |Credit { grant, granted, amount, left }| CreditRow {
            source: grant.source,
            amount: Amount(amount),
            remaining: Amount(left),
            granted_at: (grant.source != CreditSource::Format2).then_some(granted.at),
            expires_at: grant.expires_at,
            granted_until: granted.number.cast_signed(),
        };
        credits.into_iter().map(row).collect()
    }

    /// The periods that are still kept, oldest first. `former` is the history that version 0.2.0
    /// kept, in a counter of its own.
    pub fn history(&self, former: &Self) -> Vec<PeriodRow> {
        let mut periods = BTreeMap::new();
        for usage in self.periods() {
            periods
                .entry((usage.period.end, usage.period.start))
                .and_modify(|known: &mut PeriodUsage| known.add(usage))
                .or_insert(usage);
        }
        let (returns, mut earlier) = (self.former_returns(), Vec::<PeriodUsage>::new());
        for mut before in former.former_periods() {
            let (end, start) = (before.period.end, before.period.start);
            let returned = returns.get(&before.period.former_number()).copied().unwrap_or(0);
            before.used -= returned.min(before.without_credit());
            // What was carried over may not have known when its period began.
            let mut same_end = periods.range((end, Instant::MIN)..=(end, Instant::MAX));
            let same = same_end.find(|(key, usage)| key.1 == start || usage.totals.carried > 0);
            let later = same.map(|(&key, _)| key).and_then(|key| periods.remove(&key));
            let later = later.map(|later| later.without_shared(before, &earlier));
            periods.insert((end, start), later.map_or(before, |later| later.after(before)));
            earlier.push(before);
        }
        self.move_shared_returns(&mut periods);
        let is_shown = |usage: &PeriodUsage| usage.used > 0 && usage.period.kept_until > self.now;
        let mut rows: Vec<_> =
            periods.into_values().filter(is_shown).map(PeriodUsage::row).collect();
        rows.sort_by_key(|row| (row.start, row.end));
        rows
    }

    /// Of the period that ends at `end`.
    pub fn former_usage(&self, end: Instant) -> Option<FormerUsage> {
        let PeriodUsage { used, totals, .. } =
            self.former_periods().find(|usage| usage.period.end == end)?;
        let used = (used - totals.credit_used).clamp(0, Amount::MAX_USAGE);
        Some(FormerUsage { used, limit: totals.limit })
    }

    /// What has come back of the usage that only version 0.2.0's history has, by period.
    fn former_returns(&self) -> BTreeMap<u64, i128> {
        let mut returns = BTreeMap::new();
        for line in self.section(Section::Expiring) {
            if line.label.part == Part::Returned {
                *returns.entry(line.label.position.number).or_default() += line.sure;
            }
        }
        returns
    }

    /// What came back of a sum that periods share has so far come off the one that ends last.
    fn move_shared_returns(&self, periods: &mut BTreeMap<(Instant, Instant), PeriodUsage>) {
        for Seen { label, item, sure, .. } in self.section(Section::Expiring) {
            let (Item::Return(shared), Part::Refunded) = (item, label.part) else { continue };
            let is_own = |it: &&mut PeriodUsage| it.period.former_number() == label.position.number;
            let Some(own) = periods.values_mut().find(is_own) else { continue };
            let moved = sure.min(own.without_credit());
            own.used -= moved;
            if let Some(last) = periods.values_mut().find(|it| it.period.end == shared.end) {
                last.used += moved;
            }
        }
    }

    fn periods(&self) -> Vec<PeriodUsage> {
        let mut periods = Vec::new();
        for line in self.section(Section::Expiring) {
            if let Item::Totals { period, totals } = line.item {
                periods.push(PeriodUsage { period, used: line.sure - 1, totals });
            }
        }
        let books = self.books().periods.into_values();
        for book in books.filter(|book| book.running.is_charged || book.used > 0) {
            periods.push(PeriodUsage {
                period: book.running.period,
                used: book.used,
                totals: book.totals,
            });
        }
        periods
    }

    /// They have no overage: usage above the latest limit may be from before a reset or downgrade.
    fn former_periods(&self) -> impl Iterator<Item = PeriodUsage> {
        let mut periods = BTreeMap::new();
        for line in self.section(Section::Expiring) {
            let (Item::Used2 { period, limit } | Item::CreditUsed2 { period, limit }) = line.item
            else {
                continue;
            };
            let totals = Totals { limit, ..Totals::default() };
            let new = PeriodUsage { period, used: 0, totals };
            let usage = periods.entry((period.end, period.start)).or_insert(new);
            if matches!(line.item, Item::Used2 { .. }) {
                (usage.used, usage.totals.limit) = (usage.used + line.sure, limit);
            } else {
                usage.totals.credit_used += line.sure;
            }
        }
        periods.into_values()
    }
}

impl PeriodUsage {
    fn add(&mut self, later: Self) {
        self.used += later.used;
        self.totals.limit = later.totals.limit;
        self.totals.credit_used += later.totals.credit_used;
        self.totals.overage += later.totals.overage;
    }

    fn without_credit(&self) -> i128 {
        self.used - self.totals.credit_used
    }

    /// After a change of anchor or time zone, a sum that was carried over can include charges that
    /// version 0.2.0 has listed under periods which end sooner. They stay there.
    fn without_shared(mut self, before: Self, earlier: &[Self]) -> Self {
        let unlisted = (self.totals.carried - before.used).min(self.without_credit());
        if unlisted > 0 {
            let overlapping =
                earlier.iter().rev().take_while(|it| it.period.end > before.period.start);
            self.used -= unlisted.min(overlapping.map(Self::without_credit).sum());
            self.totals.overage = self.without_credit().min(self.totals.overage);
        }
        self
    }

    /// This with what version 0.2.0 had counted of the same period, of which some was carried over.
    fn after(self, mut before: Self) -> Self {
        before.period.kept_until = before.period.kept_until.max(self.period.kept_until);
        if self.totals.carried > 0 {
            before.used = (before.used - self.totals.carried).max(0);
            before.totals = Totals::default();
        }
        before.add(self);
        before
    }

    fn row(self) -> PeriodRow {
        let Totals { limit, credit_used, overage, .. } = self.totals;
        PeriodRow {
            start: self.period.start,
            end: self.period.end,
            limit: (limit < UNLIMITED).then_some(Amount(limit)),
            used: Amount(self.used),
            credit_used: Amount(credit_used),
            overage: Amount(overage),
        }
    }
}
