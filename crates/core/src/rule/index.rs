//! Finding the rules that may apply to a call, without trying the condition of each.
//!
//! A set with a rule for each route or plan compares one member with many texts. One look at that
//! member then rules out all the rules that want another text.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::compiled::Rule;
use crate::host::{Context, Found, Host};
use crate::member_path::MemberPath;

/// Below this, trying each rule's condition is as quick.
const FEWEST_RULES: usize = 4;

/// The positions of a set's rules, by the text that they want of one member.
pub struct RuleIndex {
    member: MemberPath,
    by_text: BTreeMap<String, Vec<usize>>,
    /// Those that may apply whatever the text is.
    others: Vec<usize>,
}

impl RuleIndex {
    /// An index on the member that most rules test first, if enough do.
    pub fn new<H: Host>(rules: &[impl AsRef<Rule<H>>]) -> Option<Self> {
        // A later condition cannot rule a rule out, as an earlier one may have an error to raise.
        let wanted: Vec<_> =
            rules.iter().map(|rule| rule.as_ref().when.first()?.wanted_texts()).collect();
        let mut counts = BTreeMap::new();
        for &(member, _) in wanted.iter().flatten() {
            *counts.entry(member).or_insert(0) += 1;
        }
        let (member, count) = counts.into_iter().max_by_key(|&(_, count)| count)?;
        if count < FEWEST_RULES {
            return None;
        }
        let mut index =
            Self { member: member.clone(), by_text: BTreeMap::new(), others: Vec::new() };
        for (position, wanted) in wanted.iter().enumerate() {
            match wanted {
                Some((tested, texts)) if *tested == member => {
                    for &text in texts {
                        index.by_text.entry(text.into()).or_default().push(position);
                    }
                }
                _ => index.others.push(position),
            }
        }
        Some(index)
    }

    /// The positions of the rules that may apply, in order. `None` if any of them may.
    pub fn candidates<H: Host>(&self, context: &impl Context<H>) -> Option<SmallVec<[usize; 8]>> {
        let Found::Text(text) = context.member(&self.member.0) else { return None };
        let mut positions = SmallVec::from_slice(&self.others);
        positions.extend(self.by_text.get(&*text).into_iter().flatten().copied());
        positions.sort_unstable();
        positions.dedup();
        Some(positions)
    }
}
