//! What tells one counter from another.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::policy::Shape;
use crate::rule::Storage;

/// The first half of a SHA-256 digest. Keys come from the public, so nothing weaker will do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub [u8; 16]);

impl Id {
    pub fn of(bytes: &[u8]) -> Self {
        Self::finish(Sha256::new_with_prefix(bytes))
    }

    fn finish(digest: Sha256) -> Self {
        let mut id = [0; 16];
        id.copy_from_slice(&digest.finalize()[..16]);
        Self(id)
    }
}

/// A counter's name within its database. The id of its row is the digest of this, encoded by
/// [`crate::stored::encode`], so neither the fields nor their order may change.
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
    pub home: Storage,
}

impl Identity<'_> {
    pub fn id(&self) -> Id {
        let mut digest = Sha256::new();
        postcard::to_io(self, &mut digest).expect("a digest takes any bytes");
        Id::finish(digest)
    }
}
