//! Searching for the overrides on one value: in shared memory where it can, and else in the table.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::ControlFlow::{Break, Continue};

use rate_limit_core::{Result, encoding};

use crate::pg::Row;
use crate::pg::index_scan::IndexScan;
use crate::pg::relation::Access;
use crate::store::Schema;
use crate::store::override_cache::{Contents, OverrideCache};
use crate::store::override_ids::{Family, OverrideId, Region, Shared};
use crate::store::overrides::{self, Terms};

/// A region with more rows than this inside it is divided.
const MOST_ROWS: usize = 64;
/// The most bits that a division adds to a region's length: the first division, and later ones.
/// Calls may load every part, even an empty one.
const MOST_STEPS: [u8; 2] = [12, 8];
const MOST_LENGTH: u8 = 120;
/// How many old versions of rows a load passes before it leaves the call to the table.
const MOST_DEAD: usize = 1024;

/// A value that a call has.
pub(super) struct Wanted<'a> {
    pub id: OverrideId,
    /// What the ids of a text's overrides have in common with that.
    pub shared: Shared,
    /// For an address, the prefix lengths in use, longest first.
    pub prefixes: &'a [u8],
    /// The length that all values of its path and family are divided by, once that is known.
    pub first_length: &'a Cell<u8>,
}

impl Wanted<'_> {
    /// Where a search of the cache starts.
    pub fn first_region(&self) -> Region {
        self.id.region().widen(self.first_length.get())
    }

    /// Returns false, having added nothing, if the table has to be read instead.
    pub fn find_in_cache(
        &self,
        (schema, cache): (&Schema, &OverrideCache),
        mut add: impl FnMut(Terms),
    ) -> Result<bool> {
        let (value, is_text) = (self.id.region(), self.id.family() == Family::Text);
        let mut read = |rows: &[u8]| {
            unpack(rows, value, |terms| {
                if !is_text || terms.id.shares(self.shared, &self.id) {
                    add(terms);
                }
            })
        };
        let (mut length, mut is_loaded) = (self.first_length.get(), false);
        while length <= value.length.min(MOST_LENGTH) {
            let region = value.widen(length);
            match cache.get(region, &mut read) {
                Some(Contents::Rows(result)) => {
                    return result.map(|()| true).ok_or_else(encoding::corrupt);
                }
                Some(Contents::Crowded(narrower)) => {
                    if length == 0 {
                        self.first_length.set(narrower);
                    }
                    (length, is_loaded) = (narrower, false);
                }
                None if !is_loaded && cache.load(region, || scan(schema, region, is_text))? => {
                    is_loaded = true;
                }
                None => break,
            }
        }
        Ok(false)
    }

    pub fn find_in_table(
        &self,
        scan: &mut IndexScan<'_>,
        mut add: impl FnMut(Terms),
    ) -> Result<()> {
        let mut add = |row: Row<'_>| Terms::read(row).map(&mut add);
        if self.id.family() != Family::Text {
            return around(scan, self.id.region(), self.prefixes, add);
        }
        let end = self.id.end(self.shared);
        scan.between(self.id.start(self.shared), end.bytes(), |row| add(row).map(Continue))
    }
}

/// Visits every range that contains a region, and has one of these prefix lengths.
///
/// They come after it in the index. The first row there that does not contain it starts before it,
/// so any further range contains both: the search goes on from the prefix that the two share, and
/// ends when no prefix length that short is in use.
fn around(
    scan: &mut IndexScan<'_>,
    region: Region,
    prefixes: &[u8],
    mut visit: impl FnMut(Row<'_>) -> Result<()>,
) -> Result<()> {
    let Some(&shortest) = prefixes.last() else { return Ok(()) };
    let end = region.widen(shortest).first_id().end(Shared::Value);
    let mut longest = Some(region.length);
    while let Some(&prefix) =
        longest.take().and_then(|most| prefixes.iter().find(|&&it| it <= most))
    {
        scan.between(region.widen(prefix).first_id().bytes(), end.bytes(), |row| {
            let range = overrides::id(row)?.region();
            if range.contains(&region) {
                return visit(row).map(Continue);
            }
            longest = prefix.checked_sub(1).map(|it| it.min(range.shared_length(&region)));
            Ok(Break(()))
        })?;
    }
    Ok(())
}

/// Reads a region for the cache. `None` if some row is being written, or cannot be read: that
/// must not fail the calls of its neighbours.
fn scan(schema: &Schema, region: Region, is_text: bool) -> Result<Option<Contents<Vec<u8>>>> {
    let table = overrides::open(schema, Access::Read)?;
    // With its triggers off, this transaction could have written it unnoticed.
    if table.is_locked_for_writing() {
        return Ok(None);
    }
    let mut scan = IndexScan::begin(&table);
    scan.give_up_after(MOST_DEAD);
    let contents = read_region(&mut scan, region, is_text);
    Ok(contents.ok().filter(|_| !scan.has_given_up()))
}

fn read_region(
    scan: &mut IndexScan<'_>,
    region: Region,
    is_text: bool,
) -> Result<Contents<Vec<u8>>> {
    // A scan may give a row twice.
    let mut rows = BTreeMap::new();
    let mut add = |row: Row<'_>| -> Result<usize> {
        let terms = Terms::read(row)?;
        rows.insert(terms.id, terms);
        Ok(rows.len())
    };
    let ([first, last], mut count) = (region.inside(), 0);
    scan.between(first.bytes(), last.bytes(), |row| {
        count = add(row)?;
        Ok(if count > MOST_ROWS { Break(()) } else { Continue(()) })
    })?;
    if count > MOST_ROWS {
        // If the other rows lie as close together as these, each part has a quarter to a half of
        // `MOST_ROWS`.
        let mut values = rows.keys().map(|id| id.region().bits);
        let span = values.next().unwrap_or(0).abs_diff(values.next_back().unwrap_or(0));
        let length = span.leading_zeros() as u8 + 2;
        let most = region.length + MOST_STEPS[usize::from(region.length > 0)];
        return Ok(Contents::Crowded(length.clamp(region.length + 1, most)));
    }
    // What this backend knows of the lengths in use may be a moment behind the table.
    let lengths: Vec<_> = (0..=region.length).rev().filter(|_| !is_text).collect();
    around(scan, region, &lengths, |row| add(row).map(drop))?;
    Ok(Contents::Rows(pack(rows.values())))
}

/// A row's bits and length, and where its terms start.
const HEAD: usize = 16 + 1 + 4;

/// How many rows there are, their heads, and then their terms. A call reads the terms of few.
fn pack<'a>(rows: impl ExactSizeIterator<Item = &'a Terms>) -> Vec<u8> {
    let (mut heads, mut terms) = ((rows.len() as u32).to_ne_bytes().to_vec(), Vec::new());
    for Terms { id, rule, effect, until } in rows {
        heads.extend(id.region().bits.to_ne_bytes());
        heads.push(id.region().length);
        heads.extend((terms.len() as u32).to_ne_bytes());
        terms.extend(id.tail());
        terms = encoding::encode(&(rule, effect, until), terms);
    }
    [heads, terms].concat()
}

/// Visits the rows whose region contains a value.
fn unpack(rows: &[u8], value: Region, mut visit: impl FnMut(Terms)) -> Option<()> {
    let (&count, rest) = rows.split_first_chunk()?;
    let (heads, terms) = rest.split_at_checked(u32::from_ne_bytes(count) as usize * HEAD)?;
    for &[ref bits @ .., length, a, b, c, d] in heads.as_chunks::<HEAD>().0 {
        let region = value.beside(u128::from_ne_bytes(*bits), length);
        if region.shared_length(&value) == length {
            let start = u32::from_ne_bytes([a, b, c, d]) as usize;
            let (tail, rest) = terms.get(start..)?.split_first_chunk()?;
            let (rule, effect, until) = encoding::decode(rest).ok()?;
            visit(Terms { id: region.id(tail), rule, effect, until });
        }
    }
    Some(())
}
