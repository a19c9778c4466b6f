//! Safe wrappers over `pg_sys`. With `shmem`, this has all of the extension's unsafe code.
//!
//! A Postgres error raised inside a wrapper unwinds as a panic to the nearest entry point, where
//! pgrx raises it again. A FATAL error does not unwind: it runs the abort and exit callbacks from
//! wherever it was raised.

pub mod acl;
mod backend;
mod builtin;
mod context;
pub mod context_function;
pub mod cursor;
pub mod error;
pub mod exact;
pub mod function;
pub mod hooks;
mod host;
pub mod index_scan;
mod json_document;
pub mod json_encoder;
mod jsonb;
pub mod lock;
mod numeric;
pub mod process;
pub mod relation;
pub mod replication;
pub mod role;
mod row;
mod scalar;
pub mod session;
pub mod settings;
pub mod sort;
#[cfg(any(test, feature = "pg_test"))]
mod tests;
mod text;
mod timestamp;
pub mod transaction;
pub mod trigger;
pub mod unguarded;
pub mod user_table;
mod value;
mod varlena;

pub use backend::Backend;
pub use builtin::encodable;
pub use host::Postgres;
pub use jsonb::{Jsonb, JsonbBuf};
pub use pgrx::pg_sys::Oid;
pub use row::Row;
pub use text::check_encodable;
pub use timestamp::IsoTime;
pub use value::Value;

#[pgrx::pg_guard]
extern "C-unwind" fn _PG_init() {
    settings::define();
    hooks::count_changes();
}
