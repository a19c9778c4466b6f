//! The ids of overrides, which are laid out so that a call finds its own in one short scan.
//!
//! | Bytes | Content |
//! |---|---|
//! | 8, 8 | Digests of the rule set's name and of the path |
//! | 1 | The [`Family`] |
//! | 16, 1 | A range's first address and prefix length, both inverted; or the digest of a text in lower case |
//! | 8 | The digest of the text as it is spelled |
//! | 1, 8 | The kind, and the digest of the rule's name |
//!
//! Inverted, the ranges that contain an address come after it, narrowest first.

use std::borrow::Cow;
use std::ops::Range;

use rate_limit_core::member_path::MemberPath;
use rate_limit_core::overrides::{Effect, MatchValue};
use rate_limit_core::{Error, Id, Result};

const RULE_SET: Range<usize> = 0..8;
const PATH: Range<usize> = 8..16;
const FAMILY: usize = 16;
const VALUE: Range<usize> = 17..33;
const PREFIX: usize = 33;
const SPELLING: Range<usize> = 34..42;
const KIND: usize = 42;
const RULE: Range<usize> = 43..LENGTH;
const LENGTH: usize = 51;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Pause,
    Text,
    V4,
    V6,
}

/// How much two ids have in common.
#[derive(Clone, Copy)]
pub enum Shared {
    RuleSet = RULE_SET.end as isize,
    Path = PATH.end as isize,
    /// The range, or the text but for its case and the space around it.
    Value = SPELLING.start as isize,
    Spelling = SPELLING.end as isize,
}

impl Shared {
    /// What the ids of the overrides on one text have in common.
    pub fn by_text(ignores_case: bool) -> Self {
        if ignores_case { Self::Value } else { Self::Spelling }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OverrideId([u8; LENGTH]);

impl OverrideId {
    /// The first of a rule set, which is where its pauses are.
    pub fn first(rule_set: &str) -> Self {
        Self([0; _]).in_rule_set(rule_set)
    }

    pub fn from_bytes(bytes: Option<&[u8]>) -> Result<Self> {
        let id = bytes.and_then(|bytes| bytes.try_into().ok());
        id.map(Self).ok_or_else(|| Error::invalid("a row of rate_limit.overrides has a bad id"))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn with_digest(mut self, part: Range<usize>, text: &str) -> Self {
        let length = part.len();
        self.0[part].copy_from_slice(&Id::of(text.as_bytes()).0[..length]);
        self
    }

    pub fn in_rule_set(self, rule_set: &str) -> Self {
        self.with_digest(RULE_SET, rule_set)
    }

    pub fn at(self, path: &MemberPath) -> Self {
        self.with_digest(PATH, &path.to_string())
    }

    pub fn of_value(mut self, value: &MatchValue<'_>) -> Self {
        match value {
            MatchValue::Text(text) => {
                self.0[FAMILY] = Family::Text as u8;
                let lower: Cow<'_, str> = match text.trim() {
                    plain if plain.bytes().all(|it| it.is_ascii() && !it.is_ascii_uppercase()) => {
                        plain.into()
                    }
                    other => other.to_lowercase().into(),
                };
                let id = self.with_digest(VALUE, &lower);
                if lower == *text { id } else { id.with_digest(SPELLING, text) }
            }
            MatchValue::Network(network) => {
                self.0[FAMILY] = if network.is_v6 { Family::V6 } else { Family::V4 } as u8;
                self.0[VALUE].copy_from_slice(&(!network.bits).to_be_bytes());
                self.0[PREFIX] = !network.prefix;
                self
            }
        }
    }

    pub fn of_kind(mut self, effect: Effect) -> Self {
        self.0[KIND] = effect.kind().as_bytes()[0];
        self
    }

    /// No rule has an empty name.
    pub fn for_rule(self, rule: Option<&str>) -> Self {
        self.with_digest(RULE, rule.unwrap_or_default())
    }

    pub fn family(&self) -> Family {
        let known = [Family::Pause, Family::Text, Family::V4, Family::V6];
        known.get(usize::from(self.0[FAMILY])).copied().unwrap_or(Family::Text)
    }

    /// A range's prefix length.
    pub fn prefix(&self) -> Option<u8> {
        matches!(self.family(), Family::V4 | Family::V6).then(|| self.subnet().length)
    }

    /// The range that it matches, if it is on addresses.
    pub fn subnet(&self) -> Subnet {
        let mut value = [0; _];
        value.copy_from_slice(&self.0[VALUE]);
        Subnet {
            on_path: *self,
            bits: !u128::from_be_bytes(value),
            length: (!self.0[PREFIX]).min(128),
        }
    }

    /// What the overrides on one path, with one family and prefix length, have in common.
    pub fn class(&self) -> Vec<u8> {
        [&self.0[..=FAMILY], &[self.0[PREFIX]]].concat()
    }

    pub fn shares(&self, shared: Shared, other: &Self) -> bool {
        self.0[..shared as usize] == other.0[..shared as usize]
    }

    /// Comes before all that share this much with it.
    pub fn start(&self, shared: Shared) -> &[u8] {
        &self.0[..shared as usize]
    }

    /// Comes after all that share this much with it.
    pub fn end(mut self, shared: Shared) -> Self {
        self.0[shared as usize..].fill(u8::MAX);
        self
    }

    /// Chooses among the locks on rows. Ids that share their value share it.
    pub fn lock_number(&self) -> u32 {
        let Id([a, b, c, d, ..]) = Id::of(self.start(Shared::Value));
        u32::from_be_bytes([a, b, c, d])
    }

    /// Chooses among the 256 locks on rule sets' names. These are not the stripes of counters.
    pub fn stripe(&self) -> u32 {
        u32::from(self.0[0])
    }
}

/// The addresses of one path and family that start with the same bits.
#[derive(Clone, Copy)]
pub struct Subnet {
    /// Any id of that path and family.
    on_path: OverrideId,
    bits: u128,
    pub length: u8,
}

impl Subnet {
    /// The subnet with a shorter prefix that it lies in.
    pub fn widen(self, length: u8) -> Self {
        Self { bits: self.bits & !u128::MAX.unbounded_shr(length.into()), length, ..self }
    }

    /// The prefix length of the narrowest subnet that has both.
    pub fn shared_length(&self, other: &Self) -> u8 {
        ((self.bits ^ other.bits).leading_zeros() as u8).min(self.length).min(other.length)
    }

    pub fn contains(&self, other: &Self) -> bool {
        self.shared_length(other) == self.length
    }

    /// The first id of the overrides on just this range.
    pub fn first_id(&self) -> OverrideId {
        let mut id = self.on_path;
        id.0[VALUE].copy_from_slice(&(!self.bits).to_be_bytes());
        id.0[PREFIX] = !self.length;
        id.0[SPELLING.start..].fill(0);
        id
    }
}
