//! Telling the statistics and the events of a decision.

use rate_limit_core::{Applying, Decision, Reason, Result};

use super::ban::Ban;
use crate::engine::member::ApplyingRule;
use crate::engine::statistics::Statistics;
use crate::ledger::events::{self, Event};
use crate::ledger::stats::Outcome;
use crate::pg::settings::{self, LogEvents};
use crate::{flush, shmem};

/// How often an event looks for room before it is lost.
const TRIES: usize = 4;

/// A rule that passes a call which another denies counts it neither way.
pub fn count(statistics: Option<&Statistics>, rules: &[ApplyingRule<'_>], decision: &Decision) {
    if let Some(statistics) = statistics {
        statistics.count(if decision.allowed() { Outcome::Allowed } else { Outcome::Denied });
    }
    for Applying { resolved, claim, verdict, .. } in rules {
        resolved.member.count(match verdict.reason {
            None if decision.allowed() => Outcome::Allowed,
            None => continue,
            Some(_) if claim.shadow => Outcome::ShadowDenied,
            Some(_) => Outcome::Denied,
        });
    }
}

/// Logs the decision, and each denial that a shadow rule would have made, as the setting says.
pub fn log(
    rule_set: &str,
    rules: &[ApplyingRule<'_>],
    ban: Option<&Ban<'_>>,
    decision: &Decision,
) -> Result<()> {
    let setting = settings::log_events();
    if setting == LogEvents::None {
        return Ok(());
    }
    let event = |rule: Option<&ApplyingRule<'_>>, reason: Option<Reason>, shadow: bool| Event {
        at: decision.now,
        reason,
        shadow,
        remaining: rule.and_then(|rule| rule.verdict.reading.remaining),
        cost: rule.map(|rule| rule.claim.cost),
    };
    if setting == LogEvents::All || !decision.allowed() {
        let rule = decision.leading(rules).or(rules.first());
        let banned =
            ban.and_then(|ban| ban.caller.as_ref()).map(|(rule, key)| (*rule, key.as_str()));
        put(
            rule_set,
            rule.map(rule_and_key).or(banned),
            event(rule, decision.reason(rules), false),
        )?;
    }
    for rule in rules {
        if rule.claim.shadow && rule.verdict.reason.is_some() {
            put(rule_set, Some(rule_and_key(rule)), event(Some(rule), rule.verdict.reason, true))?;
        }
    }
    Ok(())
}

fn rule_and_key<'a>(rule: &'a ApplyingRule<'_>) -> (&'a str, &'a str) {
    (&rule.resolved.member.rule.name, &rule.resolved.key)
}

/// An event is not worth failing or stalling a call for, so it is lost if memory stays full.
fn put(rule_set: &str, rule_and_key: Option<(&str, &str)>, event: Event) -> Result<()> {
    let database = flush::database()?;
    let (rule, key) = rule_and_key.unwrap_or_default();
    // Growing comes first: what expired counters leave free is of the wrong size for an event.
    let make_room = || shmem::grow() || flush::make_some_room(&database);
    for _ in 0..TRIES {
        if events::put(&database, [rule_set, rule, key], event).is_ok() || !make_room() {
            break;
        }
    }
    Ok(())
}
