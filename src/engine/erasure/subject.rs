//! Recognising a person's values in keys.

use rate_limit_core::rule::{Traces, limits};
use rate_limit_core::{Identity, Result};
use serde_json::Value as Json;

use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::pg::Jsonb;
use crate::store::SetName;

/// The values that are to be erased from a rule set.
pub struct Subject<'a> {
    pub limiter: &'a Limiter,
    pub context: Json,
    /// Each rule, with the values as its key would have them.
    rules: Vec<(&'a Member, Vec<Option<String>>)>,
    traces: Traces,
}

impl<'a> Subject<'a> {
    pub fn new(limiter: &'a Limiter, context: Jsonb<'_>) -> Result<Self> {
        let rules = limiter.members.iter().map(|it| (it, it.rule.key_values(&context))).collect();
        let context = context.to_value()?;
        limits::check_match(&context).map_err(|error| error.within("context"))?;
        Ok(Self { limiter, traces: Traces::of(&context), context, rules })
    }

    /// Whether the key of any rule reads one of the values.
    pub fn is_read(&self) -> bool {
        self.rules.iter().any(|(_, values)| values.iter().any(Option::is_some))
    }

    /// Whether a counter is the rule set's, and has one of the values in its key. One whose rule
    /// has been removed or cleared is still stored, and so counts.
    pub fn is_in_counter(&self, counter: &Identity<'_>) -> bool {
        let set = SetName::of(counter);
        let is_of_set = set == self.limiter.identity.set()
            || self.rules.iter().any(|(member, _)| member.identity.set() == set);
        let rule = self.rules.iter().position(|(member, _)| member.identity.is_rule_of(counter));
        is_of_set && self.is_in_key(rule, counter.key)
    }

    /// The same for the key of a rule that is known by its name.
    pub fn is_in_named(&self, rule: &str, key: &str) -> bool {
        self.is_in_key(self.rules.iter().position(|(it, _)| it.rule.name == rule), key)
    }

    /// The same for one that is known by its rule set and its stored name.
    pub fn is_in_stored(&self, rule_set: &str, rule: &str, key: &str) -> bool {
        let is_it = |member: &Member| member.rule_set == rule_set && member.identity.rule == rule;
        self.is_in_key(self.rules.iter().position(|(member, _)| is_it(member)), key)
    }

    /// A key that today's rule could have made is taken apart. Any other is searched.
    fn is_in_key(&self, rule: Option<usize>, key: &str) -> bool {
        let rule = rule.map(|position| &self.rules[position]);
        match rule.and_then(|(member, values)| Some((member.rule.split_key(key)?, values))) {
            Some((parts, values)) => parts
                .iter()
                .zip(values)
                .any(|(part, value)| value.as_ref() == Some(part) || self.traces.has_digest(part)),
            None => self.traces.are_in(key),
        }
    }

    /// Whether a kept part of a context has one of the values, at the same path.
    pub fn is_in_context(&self, context: &Json) -> bool {
        shares_a_value(&self.context, context)
    }
}

fn shares_a_value(a: &Json, b: &Json) -> bool {
    match (a, b) {
        (Json::Object(a), Json::Object(b)) => {
            a.iter().any(|(name, a)| b.get(name).is_some_and(|b| shares_a_value(a, b)))
        }
        _ => !a.is_null() && a == b,
    }
}
