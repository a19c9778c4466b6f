//! Taking apart the canonical text of an SQL/JSON path, as `jsonpath_out` writes it: every name is
//! quoted, and every binary operator has one space on each side.

use std::collections::BTreeSet;

use crate::error::{Error, Result};
use crate::host::Host;
use crate::member_path::{MemberPath, string};

/// The rest of this module, and a compiled predicate, recurse once for each level.
const MAX_DEPTH: usize = 200;
/// How many times as long [`absent_as_null`] may make a condition. A comparison grows up to ten
/// times, and repeats whatever filters are nested in it.
const MAX_GROWTH: usize = 20;

/// Strict mode asks for an error where a value is absent.
pub(super) fn is_strict(text: &str) -> bool {
    text.starts_with("strict ")
}

/// The bytes that are in no string.
fn unquoted(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let (mut in_string, mut escaped) = (false, false);
    text.bytes().enumerate().filter(move |&(_, byte)| {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = true,
            b'"' => in_string = !in_string,
            _ => return !in_string,
        }
        false
    })
}

/// The bytes that are in no string and no brackets, and the outermost brackets themselves.
fn top_level(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let mut depth = 0usize;
    unquoted(text).filter(move |&(_, byte)| match byte {
        b'(' | b'[' => {
            depth += 1;
            depth == 1
        }
        b')' | b']' => {
            depth = depth.saturating_sub(1);
            depth == 0
        }
        _ => depth == 0,
    })
}

/// Turns `((a || b) || c)`, as Postgres writes a list, into `(a || b || c)`, and likewise for `&&`.
/// Fails if what is left is nested too deeply.
pub(super) fn flatten(text: &str) -> Result<String> {
    let operator_at = |at: usize| {
        [" || ", " && "].into_iter().find(|it| text.as_bytes()[at..].starts_with(it.as_bytes()))
    };
    // Where each open parenthesis is, and the operator within it.
    let (mut open, mut needless) = (Vec::new(), BTreeSet::new());
    for (at, byte) in unquoted(text) {
        if byte == b'(' {
            open.push((at, None));
        } else if byte == b')'
            && let Some((start, operator @ Some(_))) = open.pop()
            && text[..start].ends_with('(')
            && operator_at(at + 1) == operator
        {
            needless.extend([start, at]);
        } else if let Some((_, operator @ None)) = open.last_mut() {
            *operator = operator_at(at);
        }
    }
    let kept = text.char_indices().filter(|(at, _)| !needless.contains(at));
    let flat: String = kept.map(|(_, character)| character).collect();
    let mut depth = 0usize;
    for (_, byte) in unquoted(&flat) {
        match byte {
            b'(' | b'[' => depth += 1,
            b')' | b']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if depth > MAX_DEPTH {
            return Err(Error::past_limit(format!("it may be nested at most {MAX_DEPTH} deep")));
        }
    }
    Ok(flat)
}

/// The operands of `operator`, which has its spaces; just `text` if it is not at the top level.
pub(super) fn split<'a>(text: &'a str, operator: &str) -> Vec<&'a str> {
    let (mut operands, mut start) = (Vec::new(), 0);
    for (at, _) in top_level(text) {
        if at >= start && text.as_bytes()[at..].starts_with(operator.as_bytes()) {
            operands.push(&text[start..at]);
            start = at + operator.len();
        }
    }
    operands.push(&text[start..]);
    operands
}

/// What is between the parentheses, if `text` is `prefix` and one such group.
pub(super) fn group<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let text = text.strip_prefix(prefix)?;
    let inner = text.strip_prefix('(')?.strip_suffix(')')?;
    (top_level(text).count() == 2).then_some(inner)
}

/// The member, if `text` is nothing but `$` and names.
pub(super) fn member(text: &str) -> Option<MemberPath> {
    let (mut names, mut rest) = (Vec::new(), text.strip_prefix('$')?);
    while let Some((name, after)) = rest.strip_prefix('.').and_then(string) {
        names.push(name);
        rest = after;
    }
    (rest.is_empty() && !names.is_empty()).then(|| MemberPath::of_names(names))
}

/// Whether `text` leads to one value by names and indexes, from the context or a filter's item.
fn can_be_absent(text: &str) -> bool {
    text.len() > 1
        && text.starts_with(['$', '@'])
        && !text.contains("[*]")
        && top_level(text).skip(1).all(|(_, byte)| b".[]".contains(&byte))
}

/// The same predicate, but with `==` and `!=` taking an absent value for null.
pub(super) fn absent_as_null<H: Host>(text: &str) -> Result<String> {
    H::check_for_interrupts();
    for operator in [" || ", " && "] {
        if let operands @ [_, _, ..] = &split(text, operator)[..] {
            let operands = operands.iter().map(|text| absent_as_null::<H>(text));
            return Ok(operands.collect::<Result<Vec<_>>>()?.join(operator));
        }
    }
    let (mut rewritten, mut start) = (String::new(), 0);
    for (at, byte) in top_level(text) {
        match byte {
            b'(' => rewritten.push_str(&text[start..=at]),
            b')' => rewritten.push_str(&(absent_as_null::<H>(&text[start..at])? + ")")),
            _ => continue,
        }
        start = at + 1;
    }
    rewritten.push_str(&text[start..]);
    if let more @ [_, ..] = &alternatives(text)[..] {
        rewritten = format!("({rewritten} || {})", more.join(" || "));
    }
    if rewritten.len() > MAX_GROWTH * text.len() {
        return Err(Error::past_limit(
            "its comparisons are nested too deeply in each other's filters",
        ));
    }
    Ok(rewritten)
}

/// The further ways for a comparison to hold, when an operand is absent.
fn alternatives(text: &str) -> Vec<String> {
    let mut ways = Vec::new();
    for operator in [" == ", " != "] {
        let [left, right] = split(text, operator)[..] else { continue };
        let is_equality = operator == " == ";
        for (own, other) in [(left, right), (right, left)] {
            let literal = serde_json::from_str::<serde_json::Value>(other).ok();
            if can_be_absent(own) && literal.is_none_or(|value| value.is_null() == is_equality) {
                ways.push(format!("!(exists ({own})) && {other}{operator}null"));
            }
        }
        if is_equality && can_be_absent(left) && can_be_absent(right) {
            ways.push(format!("!(exists ({left})) && !(exists ({right}))"));
        }
    }
    ways
}
