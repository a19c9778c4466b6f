//! How rules that version 0.1.0 stored act otherwise today. Only the update from it asks.

use std::collections::BTreeSet;

use super::canonical;
use super::compiled::Rule;
use super::condition::Condition;
use crate::host::Host;
use crate::key::dotted;
use crate::member_path::MemberPath;

/// The members that `rl_request` gives, which any context may have.
const OF_REQUESTS: [&str; 4] = ["ip", "method", "path", "role"];

/// The members that contexts are known to have, because some rule reads them.
#[derive(Default)]
pub struct KnownMembers(BTreeSet<MemberPath>);

impl KnownMembers {
    /// Adds what a rule reads, without the member that its key may merely look like.
    pub fn add<H: Host>(&mut self, rule: &Rule<H>) {
        let read = rule.reads.members();
        self.0.extend(read.filter(|path| Some(path) != rule.key.lookalike.as_ref()));
    }

    fn are_likely_to_have(&self, path: &MemberPath) -> bool {
        path.0.len() > 1 || OF_REQUESTS.contains(&&*path.to_string()) || self.0.contains(path)
    }
}

/// `key` is the text of the rule's key.
pub fn changes_of_meaning<H: Host>(rule: &Rule<H>, key: &str, known: &KnownMembers) -> Vec<String> {
    let mut changes = Vec::new();
    for when in rule.conditions() {
        if departs_from_jsonpath(when) {
            changes.push(format!("when: {}: an absent value now compares as null", when.text()));
        }
    }
    if let Some(path) = &rule.key.lookalike
        && known.are_likely_to_have(path)
    {
        changes.push(format!(
            "key: a call whose context has {path} now fails; \"{{{path}}}\" may be meant"
        ));
    }
    let read_before = key.split('{').skip(1).map(|placeholder| dotted(placeholder).0);
    if !read_before.eq(rule.key_paths().cloned()) {
        changes.push("key: quotes and indexes are no longer part of a name".to_owned());
    }
    changes
}

/// Whether it says anything else of an absent value than `jsonb_path_match` does.
fn departs_from_jsonpath<H: Host>(when: &Condition<H>) -> bool {
    let Ok((_, text)) = H::path(when.text()) else { return false };
    let Ok(text) = canonical::flatten(&text) else { return false };
    !canonical::is_strict(&text)
        && (canonical::absent_as_null::<H>(&text).as_ref() != Ok(&text)
            || canonical::member(&text).is_some())
}
