//! What tells one counter from another.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::encoding;
use crate::policy::Shape;
use crate::rule::Storage;

/// Room for most identities, so that they are allocated once.
const USUAL_LABEL_BYTES: usize = 128;

/// The first half of a SHA-256 digest. Keys come from the public, so nothing weaker will do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub [u8; 16]);

impl Id {
    pub fn of(bytes: &[u8]) -> Self {
        let mut id = [0; 16];
        id.copy_from_slice(&Sha256::digest(bytes)[..16]);
        Self(id)
    }
}

/// A counter's name within its database. The id of its row is the digest of this, encoded by
/// [`crate::encoding::encode`], so neither the fields nor their order may change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity<'a> {
    /// The rule set that defines the rule.
    pub rule_set: &'a str,
    /// Tells the rule set from dropped ones of the same name.
    pub generation: i64,
    pub rule: &'a str,
    pub key: &'a str,
    pub shape: Shape,
    /// The storage that the rule started out with.
    pub first_storage: Storage,
}

impl Identity<'_> {
    pub fn id(&self) -> Id {
        Id::of(&self.label())
    }

    /// Its encoding, which an entry keeps.
    pub fn label(&self) -> Vec<u8> {
        encoding::encode(self, Vec::with_capacity(USUAL_LABEL_BYTES))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_the_digest_of_the_encoding() {
        for length in [0, 1, 40, 127, 128, 70_000] {
            let identity = Identity {
                rule_set: "é",
                generation: 300,
                rule: &"r".repeat(length % 100),
                key: &"k".repeat(length),
                shape: Shape::SlidingCounter { window: 1 << 40, slices: 7 },
                first_storage: Storage::Logged,
            };
            assert_eq!(identity.id(), Id::of(&encoding::encode(&identity, Vec::new())));
        }
    }
}
