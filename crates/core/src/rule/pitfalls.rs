//! What compiles, but does not mean what its author meant. A rule with a pitfall cannot be saved.
//! Version 0.1.0 did save such rules, so each pitfall has a repair that keeps what the rule did.

use serde_json::{Map, Value};

use crate::error::{Error, quoted};
use crate::names::same;

/// Repairs a line that compiles, whose fields have their proper names, and returns each pitfall.
pub fn repair(line: &mut Map<String, Value>) -> Vec<Error> {
    let mut pitfalls = Vec::new();
    for (field, value) in line {
        let found = match field.as_str() {
            "policy" | "cost" => cases(value, field == "policy"),
            "when" | "block_for" => escapes(value).into_iter().collect(),
            _ => continue,
        };
        pitfalls.extend(found.into_iter().map(|error| error.within(field)));
    }
    pitfalls
}

fn cases(value: &mut Value, is_policy: bool) -> Vec<Error> {
    let Value::Array(cases) = value else { return case(value, is_policy) };
    let has_when = |case: &Value| {
        let mut fields = case.as_object().into_iter().flatten();
        fields.any(|(name, value)| same(name, "when") && !value.is_null())
    };
    let reached = cases.iter().take_while(|case| has_when(case)).count() + 1;
    let mut pitfalls = Vec::new();
    if reached < cases.len() {
        let message =
            format!("case {} is never reached, as case {reached} has no \"when\"", reached + 1);
        let hint = if is_policy {
            "Only the first case that holds is used. To enforce both, write two rules."
        } else {
            "Only the first case that holds is used. Put the one with no \"when\" last."
        };
        pitfalls.push(Error::invalid(message).hint(hint));
        cases.truncate(reached);
    }
    for (value, number) in cases.iter_mut().zip(1..) {
        let found = case(value, is_policy).into_iter();
        pitfalls.extend(found.map(|error| error.within(format_args!("case {number}"))));
    }
    pitfalls
}

fn case(value: &mut Value, is_policy: bool) -> Vec<Error> {
    let Value::Object(fields) = value else { return escapes(value).into_iter().collect() };
    let mut pitfalls = Vec::new();
    fields.retain(|name, value| {
        let is_null = is_policy && value.is_null() && !same(name, "when");
        let pitfall = if is_null {
            Some(
                Error::invalid("must not be null").hint("Give it a value, or leave the field out."),
            )
        } else {
            escapes(value)
        };
        pitfalls.extend(pitfall.map(|error| error.within(name)));
        !is_null
    });
    pitfalls
}

/// Takes out of a path's strings each backslash that jsonpath would drop.
fn escapes(value: &mut Value) -> Option<Error> {
    let Value::String(path) = value else { return None };
    let (mut repaired, mut dropped, mut in_string) = (String::new(), None, false);
    let mut characters = path.chars();
    while let Some(character) = characters.next() {
        in_string ^= character == '"';
        let escaped = if character == '\\' { characters.next() } else { None };
        match escaped {
            Some(escaped) if in_string && !"bfnrtvxu\"\\/".contains(escaped) => {
                dropped.get_or_insert(escaped);
            }
            _ => repaired.push(character),
        }
        repaired.extend(escaped);
    }
    let message = format!("{} would lose the backslash of \\{}", quoted(path), dropped?);
    *path = repaired;
    Some(
        Error::invalid(message).hint(
            "Double the backslash: \\\\d in a path, which is \\\\\\\\d inside a JSON document.",
        ),
    )
}
