//! Roles and their privileges.

use pgrx::pg_sys::{self, AclMaskHow, Oid};

use super::text::{from_cstring, to_cstring};
use super::unguarded;

pub fn current_user() -> Oid {
    unguarded::GetUserId()
}

/// The name of the `SET ROLE` role, else of `session_user`, even in a SECURITY DEFINER function.
pub fn outer_user_name() -> String {
    // SAFETY: raises an error rather than return null.
    unsafe { from_cstring(pg_sys::GetUserNameFromId(pg_sys::GetOuterUserId(), false)) }
}

/// A role by its exact name, or else by its name as an SQL identifier.
pub fn find_role(name: &str) -> Option<Oid> {
    let lookup = |name: &str| {
        // SAFETY: takes a C string, and returns no OID for a missing role.
        Some(unsafe { pg_sys::get_role_oid(to_cstring(name), true) })
            .filter(|&oid| oid != Oid::INVALID)
    };
    lookup(name).or_else(|| {
        match name.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(quoted) => lookup(&quoted.replace("\"\"", "\"")),
            None => lookup(&name.trim().to_ascii_lowercase()),
        }
    })
}

pub fn has_privileges_of(member: Oid, role: Oid) -> bool {
    // SAFETY: a catalog lookup.
    unsafe { pg_sys::has_privs_of_role(member, role) }
}

pub fn is_monitor(role: Oid) -> bool {
    has_privileges_of(role, pg_sys::ROLE_PG_MONITOR.into())
}

/// Whether `role` may insert into, update and delete from `table`.
pub fn may_write(role: Oid, table: Oid) -> bool {
    let wanted =
        pg_sys::AclMode::from(pg_sys::ACL_INSERT | pg_sys::ACL_UPDATE | pg_sys::ACL_DELETE);
    // SAFETY: a catalog lookup.
    unsafe { pg_sys::pg_class_aclmask(table, role, wanted, AclMaskHow::ACLMASK_ALL) == wanted }
}
