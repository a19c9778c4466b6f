//! What tells one installation of the extension from all others on the server.

use std::hash::BuildHasher;

use rate_limit_core::Id;
use rustc_hash::FxBuildHasher;

use super::rule_identity::SetName;
use super::schema::{Schema, TableName};
use crate::pg::{Oid, session};
use crate::shareable;
use crate::shmem::Share;

shareable! {
    /// With the OID of the table of rules in it, a copy from a template and a reinstalled extension
    /// each have their own.
    #[derive(Clone, Copy, PartialEq, Eq, Hash)]
    pub struct DatabaseKey {
        pub database: Oid,
        pub rules: Oid,
    }
}

impl DatabaseKey {
    /// That of this process's database.
    pub fn of(schema: &Schema) -> Self {
        Self { database: session::database(), rules: schema.oid(TableName::Rules) }
    }

    pub fn to_bits(self) -> u64 {
        u64::from(self.database.to_u32()) << 32 | u64::from(self.rules.to_u32())
    }

    pub fn from_bits(bits: u64) -> Self {
        Self { database: Oid::from((bits >> 32) as u32), rules: Oid::from(bits as u32) }
    }

    pub fn share(self) -> Share {
        Share::of_database(self.database.to_u32().into())
    }

    /// The group that has the entries of a rule set's counters.
    pub fn group(self, set: SetName<'_>) -> Id {
        self.id(FxBuildHasher.hash_one(set))
    }

    /// An id for the database's `number`th entry in some table.
    pub fn id(self, number: u64) -> Id {
        Id((u128::from(self.to_bits()) << 64 | u128::from(number)).to_ne_bytes())
    }
}
