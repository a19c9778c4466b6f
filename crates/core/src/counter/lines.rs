//! The ordered map in which a tally keeps its lines.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::line::{Label, Line};

/// Lines in the order of their labels, each found in logarithmic time.
pub trait Lines {
    /// Keeps a line from being removed, and reaches it without a search, as a commit must.
    type Pin;

    fn line_count(&self) -> usize;
    fn line(&self, label: Label) -> Option<Line>;
    /// From a label on, which need not be a line's.
    fn lines_from(&self, first: Label) -> impl Iterator<Item = Line>;
    /// The same, toward the front.
    fn lines_back_from(&self, last: Label) -> impl Iterator<Item = Line>;
    /// Adds or replaces a line. Adding fails, with nothing changed, when memory is full.
    fn put_line(&mut self, line: Line) -> Result<()>;
    /// Returns false if the line is pinned, or is not there.
    fn remove_line(&mut self, label: Label) -> bool;

    fn is_pinned(&self, label: Label) -> bool;
    fn pin_line(&mut self, label: Label) -> Option<Self::Pin>;
    /// Changes all of a line but its label. This and `unpin_line` neither allocate nor fail.
    fn change_line(&mut self, pin: &Self::Pin, change: impl FnOnce(&mut Line));
    fn unpin_line(&mut self, pin: Self::Pin);
}

/// Lines in a process's own memory, each with the number of its pins.
#[derive(Debug, Default)]
pub struct LineMap(BTreeMap<Label, (Line, u32)>);

impl LineMap {
    /// About how much memory the lines take. The map allocates whole nodes, and fills half or more.
    pub(crate) fn bytes(&self) -> usize {
        const LINES_PER_NODE: usize = 11;
        let nodes = self.0.len().div_ceil(LINES_PER_NODE.div_ceil(2));
        nodes * LINES_PER_NODE * size_of::<(Label, Line, u32)>()
    }
}

impl Lines for LineMap {
    type Pin = Label;

    fn line_count(&self) -> usize {
        self.0.len()
    }

    fn line(&self, label: Label) -> Option<Line> {
        self.0.get(&label).map(|&(line, _)| line)
    }

    fn lines_from(&self, first: Label) -> impl Iterator<Item = Line> {
        self.0.range(first..).map(|(_, &(line, _))| line)
    }

    fn lines_back_from(&self, last: Label) -> impl Iterator<Item = Line> {
        self.0.range(..=last).rev().map(|(_, &(line, _))| line)
    }

    fn put_line(&mut self, line: Line) -> Result<()> {
        self.0.entry(line.label).or_insert((line, 0)).0 = line;
        Ok(())
    }

    fn remove_line(&mut self, label: Label) -> bool {
        !self.is_pinned(label) && self.0.remove(&label).is_some()
    }

    fn is_pinned(&self, label: Label) -> bool {
        self.0.get(&label).is_some_and(|&(_, pins)| pins > 0)
    }

    fn pin_line(&mut self, label: Label) -> Option<Label> {
        self.0.get_mut(&label)?.1 += 1;
        Some(label)
    }

    fn change_line(&mut self, pin: &Label, change: impl FnOnce(&mut Line)) {
        if let Some((line, _)) = self.0.get_mut(pin) {
            change(line);
        }
    }

    fn unpin_line(&mut self, pin: Label) {
        if let Some((_, pins)) = self.0.get_mut(&pin) {
            *pins -= 1;
        }
    }
}
