//! Reading and changing the lines of a tally, as one transaction sees them.

use super::access::{CounterMut, too_much_debt};
use super::cells::Cells;
use super::change::Change;
use super::held_lines::{LineChange, UndoneBy};
use super::level::Level;
use super::lines::Lines;
use super::tally::Tally;
use crate::amount::Amount;
use crate::error::Result;
use crate::line::{Item, Label, Line, Part, Posting, Section, Seen};
use crate::time::Instant;

impl<C: Cells> CounterMut<'_, C> {
    pub(super) fn tally(&self) -> Tally {
        match self.counter.level {
            Level::Tally(tally) => tally,
            _ => Tally::default(),
        }
    }

    /// Changes a tally's lines in a way that is no part of any transaction.
    pub(super) fn with_tally<T: Default>(
        &mut self,
        change: impl FnOnce(&mut Tally, &mut C::Lines) -> T,
    ) -> T {
        match &mut self.counter.level {
            Level::Tally(tally) => change(tally, self.cells.lines_mut()),
            _ => T::default(),
        }
    }

    pub(super) fn own_change(&self, label: Label) -> LineChange {
        match &self.hold.lines {
            None => LineChange::default(),
            Some(held) if self.clearer.is_some() => held.attempted(label),
            Some(held) => held.change(label),
        }
    }

    /// `None` if there is nothing on the line for this transaction.
    fn see(&self, Line { label, item, kept, held, .. }: Line) -> Option<Seen> {
        let own = self.own_change(label);
        let sure = (kept + own.net()).max(0);
        Some(Seen { label, item, sure, most: sure + held - own.added }).filter(|seen| seen.most > 0)
    }

    pub(super) fn seen(&self, label: Label) -> Option<Seen> {
        self.see(self.cells.lines().line(label)?)
    }

    pub(crate) fn is_committed(&self, label: Label) -> bool {
        self.cells.lines().line(label).is_some_and(|line| line.kept > 0)
    }

    /// Whether it is, or some open transaction has added to it.
    pub(crate) fn may_commit(&self, label: Label) -> bool {
        self.seen(label).is_some()
    }

    pub(super) fn seen_from(&self, first: Label) -> impl Iterator<Item = Seen> {
        self.cells.lines().lines_from(first).filter_map(|line| self.see(line))
    }

    pub(super) fn seen_expiring(&self) -> impl Iterator<Item = Seen> {
        self.seen_from(Label::FIRST).take_while(|line| line.label.section == Section::Expiring)
    }

    pub(super) fn seen_back_from(&self, last: Label) -> impl Iterator<Item = Seen> {
        self.cells.lines().lines_back_from(last).filter_map(|line| self.see(line))
    }

    /// Does all that can fail of [`Self::post`]. The counter must not be advanced in between.
    pub(crate) fn make_room(&mut self, posting: &Posting) -> Result<()> {
        let line = self.cells.lines().line(posting.label);
        if line.map_or(0, |line| line.kept + line.held) + posting.amount > Amount::MAX_USAGE {
            return Err(too_much_debt());
        }
        match line {
            Some(_) => Ok(()),
            None => self.cells.lines_mut().put_line(Line::new(posting.label, posting.item, 0)),
        }
    }

    /// Adds to a line.
    pub(crate) fn post(&mut self, posting: &Posting) {
        let change = LineChange { added: posting.amount, ..LineChange::default() };
        self.change_line(posting.label, posting.item, change);
    }

    /// Both at once, for a line that does no harm if the rest of its call fails.
    pub(super) fn post_now(&mut self, posting: &Posting) -> Result<()> {
        self.make_room(posting)?;
        self.post(posting);
        Ok(())
    }

    pub(super) fn change_line(&mut self, label: Label, item: Item, change: LineChange) {
        // Only a hold with a step is committed or rolled back.
        self.record(None, Change { refunds: change.taken > 0, ..Change::NONE });
        let mut undone_by = UndoneBy::Owner(self.owner);
        if let Some(clearer) = self.clearer {
            self.hold.start_with(clearer);
            undone_by = UndoneBy::Clearer(clearer);
        }
        let Level::Tally(tally) = &mut self.counter.level else { return };
        let (held, version) = (self.hold.lines.get_or_insert_default(), tally.version);
        held.record(tally, self.cells.lines_mut(), undone_by, Line::new(label, item, 0), change);
        if let Some(replay) = &mut held.replay
            && replay.version == version
            && label >= replay.next
            && label.position.at >= replay.books.at
        {
            replay.version = tally.version;
        }
    }

    /// Takes all that this transaction can from every line.
    pub(super) fn empty_lines(&mut self) {
        for line in self.seen_from(Label::FIRST).collect::<Vec<_>>() {
            let change = LineChange { taken: line.sure, ..LineChange::default() };
            self.change_line(line.label, line.item, change);
        }
    }

    /// Has this transaction's [`Self::delta`] include all that is final of a line.
    pub(super) fn restate_line(&mut self, label: Label) {
        let Some(line) = self.cells.lines().line(label) else { return };
        self.change_line(label, line.item, LineChange::default());
        if let Some(held) = self.hold.lines.as_mut().and_then(|held| held.lines.get_mut(&label)) {
            held.at_least = line.kept;
        }
    }

    /// What committing the hold adds to each line, and the least that the line has before that.
    pub(super) fn postings(&self) -> Vec<(Posting, i128)> {
        let held = self.hold.lines.iter().flat_map(|held| &held.lines);
        let postings = held.filter_map(|(&label, held)| {
            let item = self.cells.lines().line(label)?.item;
            Some((Posting { label, item, amount: held.change.net() }, held.at_least))
        });
        self.rowless_facts().into_iter().chain(postings).collect()
    }

    /// An account gets no row while all that is final of it only corrects what is still held, as a
    /// reset or a return does. So the record of such a hold repeats those lines.
    fn rowless_facts(&self) -> Vec<(Posting, i128)> {
        let held = self.hold.lines.iter().flat_map(|held| held.lines.range(Label::FIRST_FACT..));
        let Some(first) = held.map(|(label, _)| label.position).next() else { return Vec::new() };
        let final_from = |label| self.cells.lines().lines_from(label).filter(|line| line.kept > 0);
        if final_from(Label::FIRST).any(|line| line.item.lasts_until(line.label) > 0) {
            return Vec::new();
        }
        final_from(Label::fact(first, Part::Main))
            .map(|Line { label, item, kept, .. }| (Posting { label, item, amount: 0 }, kept))
            .collect()
    }

    /// Starts a tally afresh once nothing of it makes a difference, and otherwise prunes it.
    pub(super) fn advance_tally(&mut self, now: Instant) {
        let (keep_after, is_held) = (self.keep_after, self.counter.holders > 0);
        self.with_tally(|tally, lines| {
            if !is_held && tally.expires_at().is_some_and(|at| at <= now.min(keep_after)) {
                tally.clear(lines);
            }
            tally.prune(lines, now, keep_after);
        });
    }
}
