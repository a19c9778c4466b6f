//! The type `rate_limit.role`: a role's OID within a server, and its name outside.
//!
//! `regrole` will not do. It sends the bare OID in binary mode and for a dropped role, which on
//! another server is somebody else's. And it refuses a missing role, which stops a restore or a
//! subscription.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use pgrx::pg_sys::{self, Datum, FunctionCallInfo, Oid, Pg_finfo_record, SysCacheIdentifier};
use pgrx::{IntoDatum, pg_guard};

use super::builtin::call;
use super::error;
use super::text::{from_cstring, from_server, to_cstring, to_server};
use super::varlena::payload;

/// What a role that has been dropped is written as.
const NOBODY: &str = "-";

pub(super) fn type_oid() -> Oid {
    let (cache, none) = (SysCacheIdentifier::TYPENAMENSP as i32, Datum::null());
    // SAFETY: that cache's keys are a name and a schema. It gives no OID for a missing type.
    unsafe {
        let (name, schema) =
            (c"role".as_ptr(), pg_sys::get_namespace_oid(c"rate_limit".as_ptr(), true));
        let column = pg_sys::Anum_pg_type_oid as i16;
        pg_sys::GetSysCacheOid(cache, column, name.into(), schema.into(), none, none)
    }
}

/// As an SQL identifier.
fn name_of(role: Oid) -> Option<String> {
    // SAFETY: the first call returns a C string, or null for a missing role.
    unsafe {
        let name = pg_sys::GetUserNameFromId(role, true);
        (!name.is_null()).then(|| from_cstring(pg_sys::quote_identifier(name)))
    }
}

pub fn exists(role: Oid) -> bool {
    name_of(role).is_some()
}

/// Reads an SQL identifier, and never a number.
fn find(text: &str) -> Option<Oid> {
    let name = match text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(quoted) => quoted.replace("\"\"", "\""),
        None if text.starts_with(|c: char| c.is_ascii_digit() || c == '-') => return None,
        None => text.to_ascii_lowercase(),
    };
    // SAFETY: takes a C string, and returns no OID for a missing role.
    Some(unsafe { pg_sys::get_role_oid(to_cstring(&name), true) })
        .filter(|&oid| oid != Oid::INVALID)
}

/// An OID that no role has or will have: those from 10,000 to 16,383 are given out by initdb alone,
/// and the predefined roles have lower ones. They differ, so that two missing roles in a restore
/// with triggers disabled are no duplicate key.
fn nobody() -> Oid {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let (first, end) = (pg_sys::FirstGenbkiObjectId, pg_sys::FirstNormalObjectId);
    Oid::from(first + COUNT.fetch_add(1, Relaxed) % (end - first))
}

fn read(text: &str) -> Datum {
    let role = find(text).unwrap_or_else(|| {
        if text != NOBODY {
            error::warn(&format!(
                "role {text} does not exist, so its rate_limit grant is left out"
            ));
        }
        nobody()
    });
    role.into()
}

fn write(role: Datum) -> String {
    name_of(Oid::from(role.value() as u32)).unwrap_or_else(|| NOBODY.to_owned())
}

fn as_text(text: &str) -> Datum {
    to_server(text).as_ref().into_datum().expect("bytes are never NULL")
}

macro_rules! type_functions {
    ($($name:ident($argument:ident) => $body:expr;)+) => {$(
        #[pg_guard]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(fcinfo: FunctionCallInfo) -> Datum {
            // SAFETY: CREATE TYPE has checked the types of the argument and the result, and the
            // function is strict.
            unsafe {
                let $argument = pgrx::pg_getarg_datum_raw(fcinfo, 0);
                $body
            }
        }

        const _: () = {
            #[unsafe(export_name = concat!("pg_finfo_", stringify!($name)))]
            extern "C" fn version() -> &'static Pg_finfo_record {
                &Pg_finfo_record { api_version: 1 }
            }
        };
    )+};
}

type_functions! {
    rl_role_in(text) => read(&from_cstring(text.cast_mut_ptr()));
    rl_role_out(role) => to_cstring(&write(role)).into();
    rl_role_recv(buffer) => read(&from_server(payload(call(pg_sys::textrecv, [buffer]))));
    rl_role_send(role) => call(pg_sys::textsend, [as_text(&write(role))]);
}
