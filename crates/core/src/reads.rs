//! Which parts of a context a rule reads.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Included, Unbounded};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::member_path::{MemberPath, string};
use crate::names::letters;

/// Members of the context, each as a chain of names. The empty chain is the whole context.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Reads(BTreeSet<Vec<String>>);

impl Reads {
    pub(crate) fn add(&mut self, names: &[String]) {
        self.0.insert(names.to_vec());
    }

    pub fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.iter().cloned());
    }

    /// What an SQL/JSON path reads, from its canonical text. `None` if it uses a variable.
    pub(crate) fn of_path(canonical: &str) -> Option<Self> {
        let mut reads = Self::default();
        let mut rest = canonical;
        while let Some(start) = rest.find(['$', '"']) {
            rest = &rest[start..];
            let Some(after_root) = rest.strip_prefix('$') else {
                rest = string(rest)?.1;
                continue;
            };
            if after_root.starts_with('"') {
                return None;
            }
            rest = after_root;
            let mut names = Vec::new();
            while let Some((name, after)) = rest.strip_prefix('.').and_then(string) {
                names.push(name);
                rest = after;
            }
            reads.add(&names);
        }
        Some(reads)
    }

    pub(crate) fn members(&self) -> impl Iterator<Item = MemberPath> {
        self.0.iter().filter(|names| !names.is_empty()).cloned().map(MemberPath::of_names)
    }

    /// Whether any of the member at `names` is read.
    pub fn touches(&self, names: &[&str]) -> bool {
        let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
        self.has_part_of(&names) || (0..names.len()).any(|end| self.0.contains(&names[..end]))
    }

    /// Whether the member at `names`, or one within it, is among those that are read.
    fn has_part_of(&self, names: &[String]) -> bool {
        let next = self.0.range::<[String], _>((Included(names), Unbounded)).next();
        next.is_some_and(|read| read.starts_with(names))
    }

    pub fn touches_path(&self, path: &MemberPath) -> bool {
        self.touches(&path.names().iter().map(String::as_str).collect::<Vec<_>>())
    }

    /// A member that is read but not among `given`, and the one there that is a near miss of it.
    pub fn near_miss<'a>(&'a self, given: &[&'a str]) -> Option<(&'a str, &'a str)> {
        let mut missing: BTreeSet<_> =
            self.0.iter().filter_map(|names| Some(names.first()?.as_str())).collect();
        for name in given {
            missing.remove(name);
        }
        let missing: BTreeMap<String, _> =
            missing.into_iter().map(|read| (letters(read).collect(), read)).collect();
        if missing.is_empty() {
            return None;
        }
        given
            .iter()
            .find_map(|&name| Some((*missing.get(&letters(name).collect::<String>())?, name)))
    }

    /// A copy of `context` without the members that are not read.
    pub fn select(&self, context: &Map<String, Value>) -> Map<String, Value> {
        self.select_below(context, &mut Vec::new())
    }

    /// `names` lead to `object`.
    fn select_below(
        &self,
        object: &Map<String, Value>,
        names: &mut Vec<String>,
    ) -> Map<String, Value> {
        if self.0.contains(names) {
            return object.clone();
        }
        let mut selected = Map::new();
        for (name, value) in object {
            names.push(name.clone());
            if self.has_part_of(names) {
                let part = match value {
                    Value::Object(object) => self.select_below(object, names).into(),
                    _ => value.clone(),
                };
                selected.insert(name.clone(), part);
            }
            names.pop();
        }
        selected
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn finds_members_but_not_in_strings() {
        let reads =
            Reads::of_path(r#"($."user"."plan" == "$.\"body\"" && $."n".size() > 1)"#).unwrap();
        assert!(reads.touches(&["user"]) && reads.touches(&["n", "anything"]));
        assert!(!reads.touches(&["body"]) && !reads.touches(&["user", "token"]));
        assert!(Reads::of_path("$.*").unwrap().touches(&["body"]));
        assert!(Reads::of_path(r#"($"plan" == 1)"#).is_none());
    }

    #[test]
    fn selects_only_what_is_read() {
        let reads = Reads::of_path(r#"($."user"."weight" * $."usage"."n")"#).unwrap();
        let context = json!({"user": {"weight": 2, "token": "x"}, "usage": [{"n": 1}], "ip": "x"});
        let selected = reads.select(context.as_object().unwrap());
        assert_eq!(Value::from(selected), json!({"user": {"weight": 2}, "usage": [{"n": 1}]}));
    }
}
