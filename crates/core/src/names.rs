//! Names of fields, algorithms and options, whatever their letter case and word separator.

use serde_json::{Map, Value};

use crate::error::{Error, Result, quoted};

/// Whether two names differ in nothing but letter case and separators.
pub fn same(a: &str, b: &str) -> bool {
    letters(a).eq(letters(b))
}

/// What is left of a name without its letter case and separators.
pub(crate) fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars()
        .filter(|&c| !matches!(c, '_' | '-') && !c.is_whitespace())
        .flat_map(char::to_lowercase)
}

/// The choice that `name` stands for. `what` says what kind of name it is, for the error.
pub fn choose<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    match choices.iter().find(|(known, _)| same(known, name)) {
        Some(&(_, choice)) => Ok(choice),
        None => {
            let known: Vec<_> = choices.iter().map(|(known, _)| *known).collect();
            let (name, known) = (quoted(name), known.join(", "));
            Err(Error::invalid(format!("unknown {what} {name} (known: {known})")))
        }
    }
}

pub(crate) fn find<'a>(object: &'a Map<String, Value>, field: &str) -> Option<&'a Value> {
    object.iter().find(|(name, _)| same(name, field)).map(|(_, value)| value)
}

/// An object's fields under their proper names. A null is the same as no field.
pub(crate) struct Fields<'a>(Vec<(&'static str, &'a Value)>);

impl<'a> Fields<'a> {
    pub(crate) fn new(value: &'a Value, known: &[&'static str]) -> Result<Self> {
        let object = value.as_object().ok_or_else(|| Error::invalid("must be a JSON object"))?;
        let known: Vec<_> = known.iter().map(|&name| (name, name)).collect();
        let mut fields = Self(Vec::new());
        for (name, value) in object {
            let name = choose("field", name, &known)?;
            if fields.0.iter().any(|(seen, _)| *seen == name) {
                return Err(Error::invalid(format!("field \"{name}\" is given twice")));
            }
            fields.0.push((name, value));
        }
        fields.0.retain(|(_, value)| !value.is_null());
        Ok(fields)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&'static str, &'a Value)> {
        self.0.iter().copied()
    }

    pub(crate) fn optional<T>(
        &self,
        name: &str,
        read: impl FnOnce(&'a Value) -> Result<T>,
    ) -> Result<Option<T>> {
        let value = self.iter().find(|(field, _)| *field == name);
        value.map(|(_, value)| read(value).map_err(|error| error.within(name))).transpose()
    }

    pub(crate) fn required<T>(
        &self,
        name: &str,
        read: impl FnOnce(&'a Value) -> Result<T>,
    ) -> Result<T> {
        self.optional(name, read)?.ok_or_else(|| missing(name))
    }
}

pub(crate) fn missing(field: &str) -> Error {
    Error::invalid(format!("field \"{field}\" is required"))
}

pub(crate) fn text(value: &Value) -> Result<&str> {
    let text = value.as_str().filter(|text| !text.trim().is_empty());
    text.ok_or_else(|| Error::invalid("must be text that is not empty"))
}
