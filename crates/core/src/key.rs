//! Key templates, such as `acc:{user.id}` and `{email|lower|hash}`.

mod values;

use std::borrow::Cow;
use std::net::Ipv4Addr;

use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::error::{Error, Result, quoted};
use crate::host::{Context, Found, Host};
use crate::member_path::MemberPath;
use crate::names::choose;
use crate::network::Network;
use crate::rule::limits;

/// Room for most keys, so that they are allocated once.
const USUAL_LENGTH: usize = 48;
const MAX_KEY_BYTES: usize = 64 * 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
enum Filter {
    /// With the prefix lengths that addresses are counted by.
    Ip {
        v4: u8,
        v6: u8,
    },
    Lower,
    Hash,
}

impl Filter {
    /// One customer has one IPv4 address, but a whole /64.
    const IP: Self = Self::Ip { v4: 32, v6: 64 };

    fn parse(text: &str) -> Result<Self> {
        let (name, lengths) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let known = [("ip", Self::IP), ("lower", Self::Lower), ("hash", Self::Hash)];
        let filter = choose("filter", name.trim(), &known)?;
        let Some(lengths) = lengths else { return Ok(filter) };
        let (v4, v6) = lengths.split_once(',').unwrap_or((lengths, "64"));
        match (filter, v4.trim().parse(), v6.trim().parse()) {
            (Self::IP, Ok(v4 @ ..=32), Ok(v6 @ ..=128)) => Ok(Self::Ip { v4, v6 }),
            (Self::IP, ..) => Err(Error::invalid(format!(
                "filter {} needs prefix lengths of at most 32 and 128, as in \"ip:24,48\"",
                quoted(text)
            ))),
            _ => Err(Error::invalid(format!("filter {} takes no numbers", quoted(name)))),
        }
    }
}

/// Which filters keys put the value at some path through.
#[derive(Debug, Clone, Copy, Default)]
pub struct Filters {
    pub ip: bool,
    pub lower: bool,
    pub hash: bool,
}

#[derive(Debug, PartialEq)]
struct Placeholder {
    path: MemberPath,
    filters: Vec<Filter>,
    /// The template's text from here to the next placeholder.
    suffix: String,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Template {
    prefix: String,
    placeholders: Vec<Placeholder>,
    /// What a template with no placeholder would read if its braces had been forgotten.
    pub(crate) lookalike: Option<MemberPath>,
}

impl Template {
    /// The same for all spellings of one template.
    pub(crate) fn definition(&self) -> Value {
        let placeholder = |it: &Placeholder| json!([it.path.to_string(), it.filters, it.suffix]);
        json!([self.prefix, Vec::from_iter(self.placeholders.iter().map(placeholder))])
    }

    pub(crate) fn parse(text: &str) -> Result<Self> {
        let bad = |why: &str| Error::invalid(format!("{} {why}", quoted(text)));
        let text = text.trim();
        limits::check_template(text)?;
        if text.starts_with("$.") {
            return Err(bad("is a path, but a key is a template such as \"{user.id}\""));
        }
        let until_brace = |text: &str| text.find('{').unwrap_or(text.len());
        let (prefix, mut rest) = text.split_at(until_brace(text));
        let mut placeholders = Vec::new();
        while let Some(inside) = rest.strip_prefix('{') {
            let (path, after) = MemberPath::parse(inside).unwrap_or_else(|| dotted(inside));
            let closed = after.split_once('}').filter(|(filters, _)| !filters.contains('{'));
            let (filters, after) = closed.ok_or_else(|| bad("has an unmatched {"))?;
            let (suffix, next) = after.split_at(until_brace(after));
            let inside = &inside[..inside.len() - after.len() - 1];
            placeholders.push(Placeholder::new(inside, path, filters, suffix)?);
            rest = next;
        }
        if prefix.contains('}') || placeholders.iter().any(|p| p.suffix.contains('}')) {
            return Err(bad("has an unmatched }"));
        }
        let lookalike = if placeholders.is_empty() { MemberPath::parse(text) } else { None };
        let lookalike = lookalike.map(|(path, _)| path);
        Ok(Self { prefix: prefix.to_owned(), placeholders, lookalike })
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &MemberPath> {
        self.placeholders.iter().map(|placeholder| &placeholder.path)
    }

    /// The paths whose values it puts in lower case.
    pub(crate) fn lowered_paths(&self) -> impl Iterator<Item = &MemberPath> {
        let lowered = self.placeholders.iter().filter(|it| it.filters.contains(&Filter::Lower));
        lowered.map(|placeholder| &placeholder.path)
    }

    /// Adds the filters that this template has on a path.
    pub(crate) fn note_filters(&self, path: &MemberPath, filters: &mut Filters) {
        let on_path = self.placeholders.iter().filter(|placeholder| placeholder.path == *path);
        for filter in on_path.flat_map(|placeholder| &placeholder.filters) {
            match filter {
                Filter::Ip { .. } => filters.ip = true,
                Filter::Lower => filters.lower = true,
                Filter::Hash => filters.hash = true,
            }
        }
    }

    /// Different values never make one key: in every value but the last, the character that
    /// follows it in the template is escaped, so each value's end can be told.
    pub(crate) fn render<H: Host>(&self, context: &impl Context<H>) -> Result<String> {
        if let Some(path) = &self.lookalike
            && context.member(&path.0) != Found::Nothing
        {
            return Err(self.braces_forgotten());
        }
        let mut key = String::with_capacity(USUAL_LENGTH);
        key.push_str(&self.prefix);
        let digits = &mut itoa::Buffer::new();
        for (index, placeholder) in self.placeholders.iter().enumerate() {
            let found = context.member(&placeholder.path.0);
            let value = placeholder.value::<H>(found, digits).map_err(|error| {
                let near_miss = placeholder.path.absence(context).err();
                near_miss.unwrap_or(error).in_placeholder(placeholder.path.to_string())
            })?;
            check_length(key.len() + value.len())?;
            if index + 1 == self.placeholders.len() {
                key.push_str(&value);
            } else {
                placeholder.push_delimited(&value, &mut key);
            }
            key.push_str(&placeholder.suffix);
        }
        check_length(key.len())?;
        Ok(key)
    }

    fn braces_forgotten(&self) -> Error {
        let (key, text) = (quoted(&self.prefix), &self.prefix);
        Error::invalid(format!(
            "{key} is one key for all calls, but names a value of the context; write \"{{{text}}}\""
        ))
        .hint("For a key that all calls share, choose text that the context has no member for.")
    }
}

/// Reads a path in which quotes and brackets are part of the names, as in `{filter[name]}`.
pub(crate) fn dotted(text: &str) -> (MemberPath, &str) {
    let (path, rest) = text.split_at(text.find(['|', '{', '}']).unwrap_or(text.len()));
    let names = path.trim().strip_prefix("$.").unwrap_or(path).split('.');
    let mut names: Vec<_> = names.map(|name| name.trim().to_owned()).collect();
    if names.iter().any(String::is_empty) {
        names.clear();
    }
    (MemberPath::of_names(names), rest)
}

/// Lower case, as far as the database can store it. LATIN5 has `İ`, but not the combining dot that
/// its lower case ends in.
fn storable_lowercase<H: Host>(text: &str) -> String {
    let lower = text.to_lowercase();
    if H::can_store(&lower) {
        return lower;
    }
    let storable = |c: &char| {
        H::check_for_interrupts();
        H::can_store(c.encode_utf8(&mut [0; 4]))
    };
    text.chars().map(|c| c.to_lowercase().next().filter(storable).unwrap_or(c)).collect()
}

pub fn check_length(bytes: usize) -> Result<()> {
    match bytes {
        ..=MAX_KEY_BYTES => Ok(()),
        _ => Err(Error::past_limit("a key may be at most 64 kB")),
    }
}

impl Placeholder {
    fn new(inside: &str, path: MemberPath, filters: &str, suffix: &str) -> Result<Self> {
        let parts = filters.split('|').skip(1).map(str::trim);
        if path.0.is_empty() {
            return Err(Error::invalid(format!("{{{inside}}} is not a dotted path")));
        }
        let filters: Vec<_> = parts.map(Filter::parse).collect::<Result<_>>()?;
        if filters.windows(2).any(|pair| pair[0] == Filter::Hash && pair[1] != Filter::Hash) {
            return Err(Error::invalid(format!(
                "in {{{inside}}}, \"hash\" must be the last filter"
            )));
        }
        Ok(Self { path, filters, suffix: suffix.to_owned() })
    }

    fn value<'a, H: Host>(
        &self,
        found: Found<'a>,
        digits: &'a mut itoa::Buffer,
    ) -> Result<Cow<'a, str>> {
        let mut value = match found {
            Found::Text(text) => text,
            Found::Integer(number) => digits.format(number).into(),
            Found::Number(number) => without_trailing_zeros(number),
            Found::Bool(flag) => if flag { "true" } else { "false" }.into(),
            Found::Unreadable(error) => return Err(error),
            other => return Err(unusable(other.describe())),
        };
        for &filter in &self.filters {
            H::check_for_interrupts();
            if !value.is_empty() {
                value = self.apply::<H>(filter, value)?;
            }
        }
        if value.is_empty() { Err(unusable("empty text")) } else { Ok(value) }
    }

    fn apply<'a, H: Host>(&self, filter: Filter, value: Cow<'a, str>) -> Result<Cow<'a, str>> {
        Ok(Cow::Owned(match filter {
            Filter::Lower if self.filters.contains(&Filter::Hash) => value.trim().to_lowercase(),
            Filter::Lower => storable_lowercase::<H>(value.trim()),
            Filter::Hash => hash(&value),
            // This parser takes only the spelling that would be written.
            Filter::Ip { v4: 32, .. } if value.parse::<Ipv4Addr>().is_ok() => return Ok(value),
            Filter::Ip { v4, v6 } => {
                network(&value, v4, v6).ok_or_else(|| self.not_an_address(&value))?
            }
        }))
    }

    fn push_delimited(&self, value: &str, key: &mut String) {
        let end = self.suffix.chars().next().unwrap_or('|');
        let escape = if end == '\\' { '%' } else { '\\' };
        for c in value.chars() {
            if c == end || c == escape {
                key.push(escape);
            }
            key.push(c);
        }
        if self.suffix.is_empty() {
            key.push(end);
        }
    }

    fn not_an_address(&self, value: &str) -> Error {
        let secret = self.filters.contains(&Filter::Hash);
        let shown = if secret { "the value".to_owned() } else { quoted(value) };
        Error::invalid(format!("{shown} is not an IP address"))
    }
}

fn unusable(what: &str) -> Error {
    Error::invalid(format!("the context has {what} there"))
        .hint("Give the rule a \"when\" if it is optional.")
}

pub(crate) fn without_trailing_zeros(number: Cow<'_, str>) -> Cow<'_, str> {
    if number.contains('.') {
        number.trim_end_matches('0').trim_end_matches('.').to_owned().into()
    } else {
        number
    }
}

pub(crate) fn hash(value: &str) -> String {
    hex::encode(Sha256::digest(value.as_bytes()))
}

/// The range that an address is counted in.
fn network(text: &str, v4: u8, v6: u8) -> Option<String> {
    let address = Network::address(text)?;
    Some(address.widen(if address.is_v6 { v6 } else { v4 }).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_become_networks() {
        for text in ["192.0.2.1", " ::ffff:192.0.2.1", "192.0.2.1:5000", "192.0.2.1/32"] {
            assert_eq!(network(text, 32, 64).as_deref(), Some("192.0.2.1"), "{text}");
        }
        for text in ["2001:DB8::1", "[2001:db8::2]", "[2001:db8::3]:443", "2001:db8::4/128"] {
            assert_eq!(network(text, 32, 64).as_deref(), Some("2001:db8::/64"), "{text}");
        }
        for text in
            ["localhost", "192.0.2", "192.0.2.0/24", "192.0.2.1, 192.0.2.2", "2001:db8::/32"]
        {
            assert_eq!(network(text, 32, 64), None, "{text}");
        }
    }

    #[test]
    fn refuses_malformed_templates() {
        for text in ["{", "a}", "{}", "{a..b}", "{{a}}", "{a|upper}", "{a}}", "$.user.id"] {
            assert!(Template::parse(text).is_err(), "{text}");
        }
    }
}
