//! Following a rule set's includes.

use std::collections::HashSet;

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

/// The rules that `lines` come to, in order, each with the rule set that defines it.
///
/// `load` gives the lines of an included rule set, none if there is no such set.
pub fn expand<T>(
    rule_set: &str,
    lines: Vec<(Outline, T)>,
    load: &mut impl FnMut(&str) -> Result<Vec<(Outline, T)>>,
) -> Result<Vec<(String, T)>> {
    let mut rules = Vec::new();
    let mut names = HashSet::new();
    let mut stack = vec![(rule_set.to_owned(), lines.into_iter())];
    while let Some((owner, lines)) = stack.last_mut() {
        match lines.next() {
            None => drop(stack.pop()),
            Some((Outline::Rule(name), rule)) => {
                check_count(rules.len() + 1)?;
                if let Some(name) = names.replace(name) {
                    return Err(Error::invalid("name: another rule has this name").in_rule(&name));
                }
                rules.push((owner.clone(), rule));
            }
            Some((Outline::Include(name), _)) => {
                if stack.iter().any(|(owner, _)| *owner == name) {
                    return Err(Error::invalid(format!(
                        "include: \"{name}\" would include itself"
                    )));
                }
                if stack.len() > MAX_DEPTH {
                    return Err(Error::past_limit("includes may be at most 16 deep"));
                }
                let lines = load(&name)?;
                if lines.is_empty() {
                    let message = format!("include: rule set \"{name}\" does not exist");
                    return Err(ErrorKind::NotFound.error(message));
                }
                stack.push((name, lines.into_iter()));
            }
        }
    }
    Ok(rules)
}
