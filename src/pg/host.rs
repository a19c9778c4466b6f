//! Postgres's SQL/JSON paths, intervals and calendar, for the core.

use std::ffi::CStr;
use std::ptr::{self, NonNull};

use pgrx::pg_sys::{self, Datum};
use rate_limit_core::host::{Absence, Context, Found, Host, Step};
use rate_limit_core::time::{Instant, Interval, SECOND};

use super::builtin::{Builtin, call, catch_bad_input, is_encodable, parse, try_call};
use super::context::scoped;
use super::jsonb::Jsonb;
use super::session::check_for_interrupts;
use super::text::{from_cstring, to_cstring};
use super::timestamp::{from_timestamp, to_timestamp};
use super::varlena::Varlena;

/// Quotes, spaces and escapes cannot make a path's canonical text this many times as long. Only
/// numbers such as `1e100000` can, which are written out.
const MAX_GROWTH: usize = 8;
const ROOM_FOR_DIGITS: usize = 4096;

pub struct Postgres;

pub struct Path(Varlena);

/// An entry of the backend's cache of zones, which is never emptied.
#[derive(Clone, Copy, PartialEq)]
pub struct Zone(NonNull<pg_sys::pg_tz>);

impl Zone {
    pub fn name(self) -> String {
        // SAFETY: a zone's name is a C string.
        unsafe { from_cstring(pg_sys::pg_get_timezone_name(self.0.as_ptr())) }
    }
}

/// # Safety
/// `datum` must be an interval.
pub(super) unsafe fn interval(datum: Datum) -> Interval {
    // SAFETY: as the caller promises.
    let interval = unsafe { *datum.cast_mut_ptr::<pg_sys::Interval>() };
    Interval { months: interval.month, days: interval.day, micros: interval.time }
}

impl Host for Postgres {
    type Path = Path;
    type Zone = Zone;

    fn path(text: &str) -> Result<(Path, String), String> {
        check_for_interrupts();
        // SAFETY: these are the input and output functions of one varlena type, and only copies of
        // their results leave the scope.
        let compile = || unsafe {
            let path = parse(pg_sys::jsonpath_in, text);
            let canonical = call(pg_sys::jsonpath_out, [path]).cast_mut_ptr();
            let length = CStr::from_ptr(canonical).count_bytes();
            if length > MAX_GROWTH * text.len() + ROOM_FOR_DIGITS {
                return Err("its numbers have too many digits".to_owned());
            }
            Ok((Path(Varlena::copy_of(path)), from_cstring(canonical)))
        };
        // SAFETY: as above.
        unsafe { scoped(|| catch_bad_input(compile)?) }
    }

    fn can_store(text: &str) -> bool {
        is_encodable(text)
    }

    fn interval(text: &str) -> Result<Interval, String> {
        check_for_interrupts();
        // SAFETY: `interval_in` is an input function, and returns an interval, which is copied.
        unsafe { scoped(|| catch_bad_input(|| interval(parse(pg_sys::interval_in, text)))) }
    }

    fn timestamp(text: &str, has_offset: bool) -> Result<Instant, String> {
        let input: Builtin = if has_offset { pg_sys::timestamptz_in } else { pg_sys::timestamp_in };
        // SAFETY: both are input functions, and return a number.
        unsafe { scoped(|| catch_bad_input(|| from_timestamp(parse(input, text).value() as i64))) }
    }

    fn zone(name: &str) -> Option<Zone> {
        // SAFETY: takes a C string, and returns null for an unknown name. Zones have a context of
        // their own.
        let zone = NonNull::new(unsafe { scoped(|| pg_sys::pg_tzset(to_cstring(name))) })?;
        Some(Zone(zone))
    }

    fn wall_clock(zone: Zone, instant: Instant) -> Instant {
        // SAFETY: returns a static buffer, or null for a year that does not fit an int.
        let time =
            unsafe { pg_sys::pg_localtime(&instant.div_euclid(SECOND), zone.0.as_ptr()).as_ref() };
        instant + time.map_or(0, |time| time.tm_gmtoff * SECOND)
    }

    fn instant(zone: Zone, wall_clock: Instant) -> Instant {
        let (mut time, mut fraction) = (pg_sys::pg_tm::default(), 0);
        // SAFETY: with no zone, the first call only splits the timestamp into fields.
        let seconds_west = unsafe {
            let timestamp = to_timestamp(wall_clock);
            pg_sys::timestamp2tm(
                timestamp,
                ptr::null_mut(),
                &mut time,
                &mut fraction,
                ptr::null_mut(),
                ptr::null_mut(),
            );
            pg_sys::DetermineTimeZoneOffset(&mut time, zone.0.as_ptr())
        };
        wall_clock + i64::from(seconds_west) * SECOND
    }

    fn add_months(wall_clock: Instant, months: i32) -> Instant {
        let interval = pg_sys::Interval { month: months, day: 0, time: 0 };
        let args = [to_timestamp(wall_clock).into(), ptr::from_ref(&interval).into()];
        // SAFETY: these are a timestamp and an interval.
        from_timestamp(unsafe { call(pg_sys::timestamp_pl_interval, args) }.value() as i64)
    }

    fn check_for_interrupts() {
        check_for_interrupts();
    }
}

impl Jsonb<'_> {
    /// The one value that a path finds.
    pub fn select(self, path: &Path) -> Result<Found<'static>, String> {
        let found = self.run(pg_sys::jsonb_path_query_array, path, |results| {
            // SAFETY: the result is a jsonb array, and nothing that points into it leaves here.
            let results = unsafe { Jsonb::from_datum(results) };
            if results.array_length() > Some(1) {
                return Found::Several;
            }
            results.element(0).map_or(Found::Nothing, |only| only.found().into_owned())
        })?;
        Ok(found.unwrap_or(Found::Nothing))
    }

    /// Calls one of the `jsonb_path_*` functions in silent mode, with no variables. Its result may
    /// be as large as the context, and is freed once `read` has had it.
    fn run<T>(
        self,
        function: Builtin,
        path: &Path,
        read: impl FnOnce(Datum) -> T,
    ) -> Result<Option<T>, String> {
        let mut no_variables = [0, pg_sys::JB_FOBJECT];
        // SAFETY: `no_variables` is made an empty jsonb object, and the rest have the right types.
        // Both callers copy what they keep.
        unsafe {
            pgrx::set_varsize_4b(no_variables.as_mut_ptr().cast(), size_of::<[u32; 2]>() as i32);
            scoped(|| {
                let args =
                    [self.datum(), path.0.datum(), no_variables.as_ptr().into(), true.into()];
                Ok(catch_bad_input(|| try_call(function, args))?.map(read))
            })
        }
    }
}

impl Context<Postgres> for Jsonb<'_> {
    fn member(&self, path: &[Step]) -> Found<'_> {
        // Every loop over rules, placeholders and conditions comes through here.
        check_for_interrupts();
        self.at(path)
    }

    fn absence(&self, path: &[Step]) -> Absence {
        self.why_absent(path)
    }

    fn matches(&self, predicate: &Path) -> Result<Option<bool>, String> {
        self.run(pg_sys::jsonb_path_match, predicate, |result| result.value() != 0)
    }

    fn query(&self, path: &Path) -> Result<Found<'_>, String> {
        self.select(path)
    }
}
