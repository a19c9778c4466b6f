//! What one open transaction has done to the lines of a tally.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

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
    latest: Option<usize>,
    /// The part of `change` that is in no undo log, by [clearer](super::CounterMut::clearer).
    attempts: Vec<(Owner, LineChange)>,
}

impl<P> HeldLine<P> {
    fn is_undone(&self) -> bool {
        self.latest.is_none() && self.attempts.is_empty()
    }
}

/// Whose rollback drops a change.
#[derive(Debug, Clone, Copy)]
pub(super) enum UndoneBy {
    Owner(Owner),
    /// See [`super::CounterMut::clearer`].
    Clearer(Owner),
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
#[derive(Debug, Clone)]
pub(super) struct PartialReplay {
    pub books: Books,
    /// The first label that it has not applied.
    pub next: Label,
    /// The tally's version, as of which it is right.
    pub version: u32,
    /// It is of the account as [attempts](super::CounterMut::clearer) see it.
    pub is_for_attempts: bool,
}

#[derive(Debug)]
pub(super) struct HeldLines<P> {
    pub lines: BTreeMap<Label, HeldLine<P>>,
    /// Oldest first, with at most one change for each owner and line.
    undo: Vec<Undo>,
    /// The sum of [`LineChange::freed`] over the lines that expire after `freed_after`.
    freed: i128,
    freed_after: Instant,
    /// No line has attempts with a later clearer.
    pub last_clearer: Option<Owner>,
    pub replay: Option<PartialReplay>,
}

impl<P> Default for HeldLines<P> {
    fn default() -> Self {
        Self {
            lines: BTreeMap::new(),
            undo: Vec::new(),
            freed: 0,
            freed_after: 0,
            last_clearer: None,
            replay: None,
        }
    }
}

impl<P> HeldLines<P> {
    pub fn change(&self, label: Label) -> LineChange {
        self.lines.get(&label).map(|held| held.change).unwrap_or_default()
    }

    /// The part of that which attempts have made.
    pub fn attempted(&self, label: Label) -> LineChange {
        let mut sum = LineChange::default();
        for &(_, change) in self.lines.get(&label).into_iter().flat_map(|held| &held.attempts) {
            sum.add(change, 1);
        }
        sum
    }

    /// Changes a line that is there.
    pub fn record(
        &mut self,
        tally: &mut Tally,
        lines: &mut impl Lines<Pin = P>,
        undone_by: UndoneBy,
        target: Line,
        change: LineChange,
    ) {
        let Line { label, item, .. } = target;
        let held = match self.lines.entry(label) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let Some(pin) = lines.pin_line(label) else { return };
                let (change, attempts) = Default::default();
                new.insert(HeldLine { pin, change, at_least: 0, latest: None, attempts })
            }
        };
        match undone_by {
            UndoneBy::Owner(owner) => match held.latest {
                Some(at) if self.undo[at].owner >= owner => self.undo[at].change.add(change, 1),
                previous => {
                    held.latest = Some(self.undo.len());
                    self.undo.push(Undo { owner, label, change, previous });
                }
            },
            UndoneBy::Clearer(clearer) => {
                self.last_clearer = self.last_clearer.max(Some(clearer));
                match held.attempts.last_mut() {
                    Some((last, sum)) if *last == clearer => sum.add(change, 1),
                    _ => held.attempts.push((clearer, change)),
                }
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
                    held.latest = Some(at);
                }
                None => {
                    (self.undo[kept], held.latest) = (undo, Some(kept));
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
            held.latest = previous;
            if held.is_undone()
                && let Some(held) = self.lines.remove(&label)
            {
                lines.unpin_line(held.pin);
            }
        }
        if self.last_clearer >= Some(owner) {
            self.roll_back_attempts(tally, lines, owner);
        }
    }

    /// Only accounts have such attempts, so no slots are freed.
    fn roll_back_attempts(
        &mut self,
        tally: &mut Tally,
        lines: &mut impl Lines<Pin = P>,
        owner: Owner,
    ) {
        self.last_clearer = owner.checked_sub(1);
        for held in self.lines.values_mut() {
            while let Some((_, change)) = held.attempts.pop_if(|(clearer, _)| *clearer >= owner) {
                held.change.add(change, -1);
                lines.change_line(&held.pin, |it| tally.update(it, |it| release(it, change)));
            }
        }
        for (_, held) in self.lines.extract_if(.., |_, held| held.is_undone()) {
            lines.unpin_line(held.pin);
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
