//! The level of a counter that keeps [lines](crate::line): concurrency slots, or a quota's account.
//!
//! Changes are plain sums, so they commute. A commit or rollback may leave a line empty, and a
//! later call removes it.

use super::lines::Lines;
use crate::error::Result;
use crate::line::{Item, Label, Line, Part, Position, Section};
use crate::time::Instant;

/// How many empty lines a tally may have beyond one for each line that is not.
const SPARE_LINES: usize = 8;

#[derive(Debug, Clone, Copy, Default)]
#[repr(C, packed(4))]
pub(super) struct Tally {
    /// The slots on all lines that expire after `counted_after`.
    pub slots: i128,
    pub counted_after: Instant,
    /// No line makes a difference after this.
    lasts_until: Instant,
    /// How many lines are not empty.
    filled: u32,
    /// Counts the changes that call for a new replay. Wraps around.
    pub version: u32,
    /// The segment that takes new charges. Replays leave it out, so its sums change no version.
    pub open_segment: Option<Position>,
    /// No segment comes after this, so a search for the latest need not pass later top-ups.
    pub last_segment: Position,
}

impl Tally {
    /// An empty one, for which no replay of an earlier one holds.
    pub fn after_version(version: u32) -> Self {
        Self { version: version.wrapping_add(1), ..Self::default() }
    }

    pub fn expires_at(&self) -> Option<Instant> {
        (self.filled > 0).then_some(self.lasts_until)
    }

    pub fn note_change(&mut self) {
        self.version = self.version.wrapping_add(1);
    }

    pub fn is_in_open_segment(&self, label: Label) -> bool {
        let open_segment = self.open_segment;
        label.section == Section::Facts
            && Some(label.position) == open_segment
            && label.part <= Part::Returned
    }

    /// Changes a line, and keeps the sums over all lines right.
    pub fn update(&mut self, line: &mut Line, change: impl FnOnce(&mut Line)) {
        self.count(line, -1);
        change(line);
        self.count(line, 1);
        if !line.is_empty() {
            self.lasts_until = line.item.lasts_until(line.label).max(self.lasts_until);
        }
        if matches!(line.item, Item::Charges { .. }) {
            self.last_segment = line.label.position.max(self.last_segment);
        }
        if !self.is_in_open_segment(line.label) {
            self.note_change();
        }
    }

    fn count(&mut self, line: &Line, sign: i32) {
        if !line.is_empty() {
            self.filled = self.filled.wrapping_add_signed(sign);
        }
        if line.label.position.at > self.counted_after {
            self.slots += i128::from(sign) * slots_on(line);
        }
    }

    /// Adds a line, or replaces one that no transaction holds.
    pub fn put(&mut self, lines: &mut impl Lines, new: Line) -> Result<()> {
        let mut line = lines.line(new.label).unwrap_or(Line { kept: 0, ..new });
        lines.put_line(new)?;
        self.update(&mut line, |line| *line = new);
        Ok(())
    }

    /// Returns false if a transaction holds the line.
    pub fn remove(&mut self, lines: &mut impl Lines, mut line: Line) -> bool {
        let is_removed = lines.remove_line(line.label);
        if is_removed && !line.is_empty() {
            self.update(&mut line, |line| line.kept = 0);
        }
        is_removed
    }

    /// The slots on all lines that expire after `now`.
    pub fn slots_at(&self, lines: &impl Lines, now: Instant) -> i128 {
        let (from, to) = (now.min(self.counted_after), now.max(self.counted_after));
        if from == to {
            return self.slots;
        }
        let between: i128 = expiring(lines, from, to).map(|line| slots_on(&line)).sum();
        if now > self.counted_after { self.slots - between } else { self.slots + between }
    }

    /// Lets time pass, and removes what is of no more use. What expires after `keep_after` stays.
    pub fn prune(&mut self, lines: &mut impl Lines, now: Instant, keep_after: Instant) {
        let (before, past) = (self.counted_after, now.min(keep_after));
        (self.slots, self.counted_after) = (self.slots_at(lines, now), now);
        let is_gone = |line: &Line| {
            line.label.has_expired(past)
                || (line.label.section == Section::Expiring && line.is_empty())
        };
        while let Some(first) = first_line(lines).filter(is_gone)
            && self.remove(lines, first)
        {}
        while let Some(last) = last_line(lines).filter(is_gone)
            && self.remove(lines, last)
        {}
        // A line that is held does not keep those behind it.
        let mut gone: Vec<_> = expiring(lines, before, past).collect();
        if lines.line_count() > 2 * self.filled as usize + SPARE_LINES {
            gone =
                lines.lines_from(Label::FIRST).filter(|it| it.is_empty() || is_gone(it)).collect();
        }
        for line in gone {
            self.remove(lines, line);
        }
    }

    /// Removes every line. Nobody may hold the counter.
    pub fn clear(&mut self, lines: &mut impl Lines) {
        while let Some(first) = first_line(lines)
            && lines.remove_line(first.label)
        {}
        *self = Self::after_version(self.version);
    }
}

pub(super) fn slots_on(line: &Line) -> i128 {
    match line.item {
        Item::Slots | Item::TransactionSlots => line.kept + line.held - line.doubled,
        _ => 0,
    }
}

fn first_line(lines: &impl Lines) -> Option<Line> {
    lines.lines_from(Label::FIRST).next()
}

fn last_line(lines: &impl Lines) -> Option<Line> {
    lines.lines_back_from(Label::LAST).next()
}

/// The lines that expire after one instant, and by another.
fn expiring(lines: &impl Lines, after: Instant, by: Instant) -> impl Iterator<Item = Line> {
    let first = Label::first_at(Section::Expiring, after + 1);
    lines.lines_from(first).take_while(move |line| line.label.has_expired(by))
}
