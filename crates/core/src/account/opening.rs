//! The books as lines, which stand in for the facts up to the horizon.

use std::collections::BTreeMap;

use super::books::{Books, PeriodBook};
use super::wallet::Credit;
use crate::line::{Item, Label, Part, Position, Posting, Section, Seen};
use crate::terms::{CreditSource, CreditTerms, mix};
use crate::time::{Instant, NEVER};

impl Books {
    /// From the lines of the opening.
    pub fn open(lines: impl Iterator<Item = Seen>) -> Self {
        let mut books = Self::default();
        // What version 0.2.0 has granted and spent of the credit that expires at each instant.
        let mut former = BTreeMap::<Instant, (i128, i128)>::new();
        for Seen { label, item, sure: amount, .. } in lines {
            let expires_at = label.position.number.min(NEVER as u64) as Instant;
            match item {
                Item::Horizon { position, clearing, rolled_until, credit_span, kept } => {
                    (books.at, books.clearing) = (position.at, clearing);
                    if let Some(span) = credit_span {
                        books.wallet.widen_span(span);
                    }
                    (books.rolled_until, books.kept) = (rolled_until, kept);
                }
                Item::Latest(terms) => books.latest = Some(terms),
                Item::Credit { grant, granted, left } => {
                    books.wallet.add(Credit { grant, granted, amount, left: left.min(amount) });
                }
                Item::Totals { period, totals } => {
                    let book = books.periods.entry(period.key());
                    let book = book.or_insert_with(|| PeriodBook::new(period));
                    (book.used, book.totals) = (amount - 1, totals);
                }
                Item::Running(running) => {
                    let book = books.periods.entry(running.period.key());
                    book.or_insert_with(|| PeriodBook::new(running.period)).running = running;
                }
                Item::Granted2 => former.entry(expires_at).or_default().0 += amount,
                Item::Spent2 { .. } | Item::Returned2 { .. } => {
                    let spent = if matches!(item, Item::Spent2 { .. }) { amount } else { -amount };
                    former.entry(expires_at).or_default().1 += spent;
                    *books.spent_before.entry(label.position.at).or_default() += spent;
                }
                _ => {}
            }
        }
        for (expires_at, (amount, spent)) in former {
            let grant = CreditTerms { source: CreditSource::Format2, expires_at, keep: 0 };
            let granted = Position { at: 0, number: expires_at as u64 };
            books.wallet.add(Credit {
                grant,
                granted,
                amount,
                left: (amount - spent).clamp(0, amount),
            });
        }
        books
    }

    /// The lines that stand in for all up to `horizon`, the last fact that has been applied. What
    /// only reports will read of them is left out of later replays: periods that have ended
    /// before `running_from` and are closed by `now`, and credit that is gone.
    pub fn close(&self, horizon: Position, running_from: Instant, now: Instant) -> Vec<Posting> {
        let Self { clearing, rolled_until, kept, .. } = *self;
        let only = |part, item| Posting { label: Label::only(part), item, amount: 1 };
        let (position, credit_span) = (horizon, self.wallet.span);
        let item = Item::Horizon { position, clearing, rolled_until, credit_span, kept };
        let mut lines = vec![only(Part::Horizon, item)];
        lines.extend(self.latest.map(|terms| only(Part::Latest, Item::Latest(terms))));
        // The credit that can still come back.
        let mut returnable = 0;
        for book in self.periods.values() {
            let (period, number) = (book.running.period, book.running.period.key().number());
            // The amount is one too high, since a line with none is not there.
            let (item, amount) = (Item::Totals { period, totals: book.totals }, book.used + 1);
            if period.end > self.at || period.end >= running_from || book.running.open_until > now {
                let label = |part| Label::new(Section::Opening, period.end, number, part);
                let running = Item::Running(book.running);
                returnable += book.totals.credit_used;
                lines.push(Posting { label: label(Part::Totals), item, amount });
                lines.push(Posting { label: label(Part::Running), item: running, amount: 1 });
            } else if book.used > 0 {
                let label = Label::new(Section::Expiring, period.kept_until, number, Part::Totals);
                lines.push(Posting { label, item, amount });
            }
        }
        // This is the order in which credits get something back.
        for &Credit { grant, granted, amount, left } in
            self.wallet.live().rev().chain(self.wallet.ended())
        {
            let can_grow = returnable > 0 && grant.expires_at > self.at;
            returnable -= amount - left;
            let label = if left > 0 || can_grow {
                Label { section: Section::Opening, position: granted, part: Part::Credit }
            } else {
                let number = mix(granted.at, granted.number);
                Label::new(Section::Expiring, grant.listed_until(), number, Part::Credit)
            };
            lines.push(Posting { label, item: Item::Credit { grant, granted, left }, amount });
        }
        lines.retain(|line| line.amount > 0 && !line.label.has_expired(now));
        lines
    }
}
