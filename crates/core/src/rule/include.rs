//! Following a rule set's includes.

use std::collections::HashSet;

use super::limits;
use crate::error::{Error, ErrorKind, Result};

const MAX_RULES: usize = 256;
const MAX_DEPTH: usize = 16;

/// As much of a line as includes need: its name, or the rule set that it stands for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outline {
    Rule(String),
    Include(String),
}

/// Checks a number of rules against the limit.
pub fn check_count(rules: usize) -> Result<()> {
    match rules {
        ..=MAX_RULES => Ok(()),
        _ => Err(Error::past_limit("a rule set may have at most 256 rules, included ones counted")),
    }
}

/// One of the rules that a rule set comes to.
#[derive(PartialEq)]
pub struct Expanded<T> {
    /// The rule set that defines it.
    pub rule_set: String,
    pub line: T,
    /// The includes that bring it, innermost first.
    pub includes: Vec<T>,
}

/// The rules that `lines` come to, in order.
///
/// `load` gives the lines of an included rule set, none if there is no such set. `size` gives the
/// bytes that a line counts for. An include counts once for each rule, as each gets a copy of it.
pub fn expand<T: Clone>(
    rule_set: &str,
    lines: Vec<(Outline, T)>,
    load: &mut impl FnMut(&str) -> Result<Vec<(Outline, T)>>,
    size: impl Fn(&T) -> usize,
) -> Result<Vec<Expanded<T>>> {
    let (mut rules, mut bytes) = (Vec::new(), 0);
    let mut includes = Vec::new();
    let mut names = HashSet::new();
    let mut stack = vec![(rule_set.to_owned(), lines.into_iter())];
    while let Some((owner, lines)) = stack.last_mut() {
        match lines.next() {
            None => {
                stack.pop();
                includes.pop();
            }
            Some((Outline::Rule(name), rule)) => {
                check_count(rules.len() + 1)?;
                if let Some(name) = names.replace(name) {
                    return Err(Error::invalid("name: another rule has this name").in_rule(&name));
                }
                bytes += size(&rule) + includes.iter().map(&size).sum::<usize>();
                limits::check_rule_set(bytes)?;
                let includes = includes.iter().rev().cloned().collect();
                rules.push(Expanded { rule_set: owner.clone(), line: rule, includes });
            }
            Some((Outline::Include(name), include)) => {
                if stack.iter().any(|(owner, _)| *owner == name) {
                    return Err(Error::invalid(format!(
                        "include: \"{name}\" would include itself"
                    )));
                }
                if stack.len() > MAX_DEPTH {
                    return Err(Error::past_limit(format!(
                        "includes may be at most {MAX_DEPTH} deep"
                    )));
                }
                let lines = load(&name)?;
                if lines.is_empty() {
                    let message = format!("include: rule set \"{name}\" does not exist");
                    return Err(ErrorKind::NotFound.error(message));
                }
                stack.push((name, lines.into_iter()));
                includes.push(include);
            }
        }
    }
    Ok(rules)
}
