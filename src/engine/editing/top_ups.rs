//! Keeping a new definition from putting credit that customers have paid for out of reach.

use rate_limit_core::{ErrorKind, Result};

use crate::engine::limiter::Limiter;

/// Fails if a rule of `before` that has had a top-up is no longer in its set, or has another key.
pub fn check_still_in_reach(before: &Limiter) -> Result<()> {
    let after = Limiter::find(&before.name).ok();
    for old in before.members.iter().filter(|old| old.rule_set == before.name) {
        let mut members = after.iter().flat_map(|after| &after.members);
        let change = match members.find(|new| new.stored_name() == old.stored_name()) {
            Some(new) if new.rule.has_key_of(&old.rule) => continue,
            Some(_) => "changing its key",
            None => "removing it",
        };
        if old.has_had_top_up()? {
            return Err(ErrorKind::StillIncluded
                .error(format!("has had top-ups, which {change} would put out of reach"))
                .in_rule(&old.rule.name)
                .hint(
                    "To rename it, give it \"renamed_from\". To go ahead, pass discard => true.",
                ));
        }
    }
    Ok(())
}
