//! Replacing an account's oldest facts by what they have come to, so that replays stay short.
//!
//! This is no change of any transaction, and has no journal record. The account means the same
//! either way, and so do later records.

use super::access::CounterMut;
use super::cells::Cells;
use super::lines::Lines;
use super::survey::terms_of;
use crate::account::{Fact, Facts};
use crate::error::{Error, Result};
use crate::line::{Item, Label, Line, Part, Position, Posting, Section};
use crate::terms::BillingPeriod;
use crate::time::{Instant, NEVER};

/// So many of the newest segments of a running period are kept apart, for refunds.
const RECENT_SEGMENTS: usize = 100;
/// No more than this many are, even if reservations, ids or late events could still change them.
const MOST_SEGMENTS: usize = 1000;
/// An opening has a line for each live credit. It is rewritten once there is a fact for so many.
const OPENING_LINES_PER_FACT: usize = 8;

/// For a change among facts that are in the opening, if that cannot tell what it comes to.
pub(super) fn beyond_horizon() -> Error {
    Error::past_limit("the key has had too many changes since then to tell who pays")
        .hint("To give something back, use rl_credit. To charge it, use rl_charge with no \"at\".")
}

impl<C: Cells> CounterMut<'_, C> {
    pub(super) fn move_horizon(&mut self) -> Result<()> {
        let now = self.counter.at.min(self.keep_after);
        let Some((horizon, running_from)) = self.next_horizon(now) else { return Ok(()) };
        let (first, last) =
            (Label::first_at(Section::Opening, Instant::MIN), Label::fact(horizon, Part::Memo));
        let lines = self.cells.lines();
        let old: Vec<_> = lines.lines_from(first).take_while(|line| line.label <= last).collect();
        let opening_lines = old.partition_point(|line| line.label.section == Section::Opening);
        let is_due = opening_lines <= (old.len() - opening_lines) * OPENING_LINES_PER_FACT;
        if !is_due || old.iter().any(|line| lines.is_pinned(line.label)) {
            return Ok(());
        }
        let mut books = self.opening();
        if old.iter().any(|line| matches!(line.item, Item::Surplus(_))) {
            books.reopen(self.seen_expiring());
        }
        for fact in self.facts().take_while(|fact| fact.position <= horizon) {
            books.apply(&fact);
        }
        let mut new =
            books.close(horizon.max(self.horizon().unwrap_or(horizon)), running_from, now);
        // All that can fail comes first. Until then the new lines are empty.
        for Posting { label, item, .. } in &mut new {
            while label.section == Section::Expiring && self.seen(*label).is_some() {
                label.position.number = label.position.number.wrapping_add(1);
            }
            self.make_room(&Posting { label: *label, item: *item, amount: 0 })?;
        }
        self.with_tally(|tally, lines| {
            for line in &old {
                _ = tally.put(lines, Line { kept: 0, ..*line });
            }
            for Posting { label, item, amount } in new {
                _ = tally.put(lines, Line::new(label, item, amount));
            }
            for line in old {
                if let Some(line) = lines.line(line.label).filter(Line::is_empty) {
                    tally.remove(lines, line);
                }
            }
        });
        Ok(())
    }

    /// Fails if all that is left of a period is its row of the history.
    pub(crate) fn check_not_closed(&self, period: BillingPeriod) -> Result<()> {
        let is_own =
            |item| matches!(item, Item::Totals { period: it, .. } if it.key() == period.key());
        if self.seen_expiring().any(|line| is_own(line.item)) {
            Err(beyond_horizon())
        } else {
            Ok(())
        }
    }

    pub(super) fn facts(&self) -> impl Iterator<Item = Fact> {
        Facts::new(self.seen_from(Label::FIRST_FACT))
    }

    /// The last fact that can go into the opening, and the start of the latest period that has
    /// been charged. A late event can still reach the period before that.
    fn next_horizon(&self, now: Instant) -> Option<(Position, Instant)> {
        let is_held = |fact: &Fact| {
            let parts = [Part::Main, Part::Returned, Part::Refunded, Part::Outcome];
            parts.iter().any(|&part| self.cells.lines().is_pinned(Label::fact(fact.position, part)))
        };
        let is_final = |fact: &Fact| fact.position.at <= now && !is_held(fact);
        let facts: Vec<_> = self.facts().take_while(is_final).collect();
        let running_from = facts.iter().rev().find_map(terms_of)?.period.start;
        let mut newer = facts.iter().filter_map(terms_of).count();
        // What a late event takes of the credit changes who pays for all that has come since.
        let has_credit =
            self.opening().wallet.spans(running_from) || facts.iter().any(brings_credit);
        let mut horizon = None;
        for fact in facts {
            let is_old = fact.position.at < running_from;
            let item = fact.main.map(|main| main.item);
            let is_awaited = matches!(item, Some(Item::Awaited { open_until }) if open_until > now)
                || fact.carried().is_some_and(|it| it.is_provisional || it.open_until > now);
            if is_awaited && newer <= MOST_SEGMENTS {
                break;
            }
            if let Some(Item::Charges { terms, open_until }) = item {
                newer -= 1;
                let awaits_late_events = has_credit && terms.period.end < NEVER;
                let is_over = terms.period.end <= running_from
                    || (newer >= RECENT_SEGMENTS && !awaits_late_events);
                let is_closed = (is_over && open_until <= now) || newer >= MOST_SEGMENTS;
                if !is_closed {
                    break;
                }
            } else if !is_old {
                // It goes along with the next segment that does.
                continue;
            }
            horizon = Some(fact.position);
        }
        Some((horizon?, running_from))
    }
}

fn brings_credit(fact: &Fact) -> bool {
    fact.main.is_some_and(|main| matches!(main.item, Item::TopUp(_)))
        || terms_of(fact).is_some_and(|terms| terms.rolls_over())
}
