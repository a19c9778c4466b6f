//! Searching the table for the overrides on one value.

use std::ops::ControlFlow::{Break, Continue};

use rate_limit_core::Result;
use rate_limit_core::overrides::MatchValue;

use super::summary::Watched;
use crate::pg::index_scan::IndexScan;
use crate::store::override_ids::{Shared, Subnet};
use crate::store::overrides::{self, Terms};

/// Visits the overrides that match a value at a watched path. One may be visited twice.
pub(super) fn search(
    scan: &mut IndexScan<'_>,
    watched: &Watched,
    value: &MatchValue<'_>,
    mut visit: impl FnMut(Terms),
) -> Result<()> {
    let id = watched.first.of_value(value);
    if let MatchValue::Network(_) = value {
        return search_ranges(scan, id.subnet(), watched.prefixes_for(value), visit);
    }
    let shared = Shared::by_text(watched.ignores_case);
    scan.between(id.start(shared), id.end(shared).bytes(), |row| {
        visit(Terms::read(row)?);
        Ok(Continue(()))
    })
}

/// Visits every range that contains an address. `prefixes` are the lengths in use, longest first.
///
/// Those ranges come after the address in the index. The first row there that does not contain it
/// starts before it, so any further range contains both: the search goes on from the prefix that
/// the two share, and ends when no prefix length that short is in use.
fn search_ranges(
    scan: &mut IndexScan<'_>,
    address: Subnet,
    prefixes: &[u8],
    mut visit: impl FnMut(Terms),
) -> Result<()> {
    let Some(&shortest) = prefixes.last() else { return Ok(()) };
    let end = address.widen(shortest).first_id().end(Shared::Value);
    let mut longest = address.length;
    for &prefix in prefixes {
        if prefix > longest {
            continue;
        }
        let mut stranger = None;
        scan.between(address.widen(prefix).first_id().bytes(), end.bytes(), |row| {
            let range = overrides::id(row)?.subnet();
            if !range.contains(&address) {
                stranger = Some(range);
                return Ok(Break(()));
            }
            visit(Terms::read(row)?);
            Ok(Continue(()))
        })?;
        let Some(stranger) = stranger else { break };
        longest = stranger.shared_length(&address);
    }
    Ok(())
}
