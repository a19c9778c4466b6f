//! What one open transaction has done to the lines of a tally.

use std::collections::BTreeMap;

use super::lines::Lines;
use super::notes::Owner;
use super::tally::Tally;
use crate::account::Books;
use crate::line::{Item, Label, Line, Section};
use crate::time::Instant;

/// In millionths.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct LineChange {
    /// Others see this at once, as something that may come.
    pub added: i128,
    /// They see this once it has committed.
    pub taken: i128,
    /// See [`Line::doubled`].
    pub doubled: i128,
}

impl LineChange {
    pub fn net(&self) -> i128 {
        self.added - self.taken
    }

    /// How many fewer slots the line has for this transaction than for others.
    fn freed(&self) -> i128 {
        self.taken - self.doubled
    }

    fn add(&mut self, other: Self, sign: i128) {
        self.added += sign * other.added;
        self.taken += sign * other.taken;
        self.doubled += sign * other.doubled;
    }
}

/// All of the transaction's changes to one line.
#[derive(Debug)]
pub(super) struct HeldLine<P> {
    pub pin: P,
    pub change: LineChange,
    /// What was final of the line when the transaction [restated](super::CounterMut::restate_line) it.
    pub at_least: i128,
    /// Where in the undo log its latest change is.
    latest: usize,
}

/// One subtransaction's changes to one line.
#[derive(Debug, Clone, Copy)]
struct Undo {
    owner: Owner,
    label: Label,
    change: LineChange,
    /// Where in the log the line's change before this one is.
    previous: Option<usize>,
}

/// A replay that a transaction can go on with, so that each call need only apply what is new.
#[derive(Debug)]
pub(super) struct PartialReplay {
    pub books: Books,
    /// The first label that it has not applied.
    pub next: Label,
    /// The tally's version, as of which it is right.
    pub version: u32,
}

#[derive(Debug)]
pub(super) struct HeldLines<P> {
    pub lines: BTreeMap<Label, HeldLine<P>>,
    /// Oldest first, with at most one change for each owner and line.
    undo: Vec<Undo>,
    /// The sum of [`LineChange::freed`] over the lines that expire after `freed_after`.
    freed: i128,
    freed_after: Instant,
    pub replay: Option<PartialReplay>,
}

impl<P> Default for HeldLines<P> {
    fn default() -> Self {
        Self { lines: BTreeMap::new(), undo: Vec::new(), freed: 0, freed_after: 0, replay: None }
    }
}

impl<P> HeldLines<P> {
    pub fn change(&self, label: Label) -> LineChange {
        self.lines.get(&label).map(|held| held.change).unwrap_or_default()
    }

    /// Changes a line that is there.
    pub fn record(
        &mut self,
        tally: &mut Tally,
        lines: &mut impl Lines<Pin = P>,
        undo_by: Owner,
        target: Line,
        change: LineChange,
    ) {
        let (Line { label, item, .. }, next) = (target, self.undo.len());
        let previous = self.lines.get(&label).map(|held| held.latest);
        if previous.is_none() {
            let Some(pin) = lines.pin_line(label) else { return };
            let none = LineChange::default();
            self.lines.insert(label, HeldLine { pin, change: none, at_least: 0, latest: next });
        }
        let Some(held) = self.lines.get_mut(&label) else { return };
        match previous.filter(|&at| self.undo[at].owner >= undo_by) {
            Some(at) => self.undo[at].change.add(change, 1),
            None => {
                self.undo.push(Undo { owner: undo_by, label, change, previous });
                held.latest = next;
            }
        }
        held.change.add(change, 1);
        if label.position.at > self.freed_after {
            self.freed += change.freed();
        }
        lines.change_line(&held.pin, |line| {
            tally.update(line, |line| {
                line.item = if line.is_empty() { item } else { line.item.updated(item) };
                line.held += change.added;
                line.doubled += change.doubled;
            });
        });
    }

    /// How many fewer slots are taken at `now` for this transaction than for others.
    pub fn freed_at(&mut self, now: Instant) -> i128 {
        let (from, to) = (now.min(self.freed_after), now.max(self.freed_after));
        let [first, end] = [from, to].map(|at| Label::first_at(Section::Expiring, at + 1));
        let between: i128 = self.lines.range(first..end).map(|(_, held)| held.change.freed()).sum();
        self.freed += if now > self.freed_after { -between } else { between };
        self.freed_after = now;
        self.freed
    }

    /// Hands a committed subtransaction's changes to its parent. Does not allocate.
    pub fn adopt(&mut self, child: Owner, parent: Owner) {
        let first = self.undo.partition_point(|undo| undo.owner < child);
        let mut kept = first;
        for index in first..self.undo.len() {
            let undo = Undo { owner: parent, ..self.undo[index] };
            let Some(held) = self.lines.get_mut(&undo.label) else { continue };
            match undo.previous.filter(|&at| self.undo[at].owner == parent) {
                Some(at) => {
                    self.undo[at].change.add(undo.change, 1);
                    held.latest = at;
                }
                None => {
                    (self.undo[kept], held.latest) = (undo, kept);
                    kept += 1;
                }
            }
        }
        self.undo.truncate(kept);
    }

    /// Drops the changes of `owner` and of all that started after it. Neither allocates nor fails.
    pub fn roll_back(&mut self, tally: &mut Tally, lines: &mut impl Lines<Pin = P>, owner: Owner) {
        while let Some(Undo { label, change, previous, .. }) =
            self.undo.pop_if(|undo| undo.owner >= owner)
        {
            let Some(held) = self.lines.get_mut(&label) else { continue };
            held.change.add(change, -1);
            if label.position.at > self.freed_after {
                self.freed -= change.freed();
            }
            lines.change_line(&held.pin, |line| tally.update(line, |line| release(line, change)));
            if let Some(previous) = previous {
                held.latest = previous;
            } else if let Some(held) = self.lines.remove(&label) {
                lines.unpin_line(held.pin);
            }
        }
    }

    /// Makes all changes final. Neither allocates nor fails.
    pub fn commit(self, tally: &mut Tally, lines: &mut impl Lines<Pin = P>) {
        for HeldLine { pin, change, .. } in self.lines.into_values() {
            lines.change_line(&pin, |line| {
                tally.update(line, |line| {
                    release(line, change);
                    if !matches!(line.item, Item::TransactionSlots) {
                        line.kept = (line.kept + change.net()).max(0);
                    }
                });
            });
            lines.unpin_line(pin);
        }
    }
}

fn release(line: &mut Line, change: LineChange) {
    line.held -= change.added;
    line.doubled -= change.doubled;
}
