//! The extension's settings, all for superusers alone.

use std::ffi::{CStr, CString};

use pgrx::guc::{GucEnum, GucValue};
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, PostgresGucEnum, pg_sys};

use super::text::from_server;

#[derive(Clone, Copy, PartialEq, Eq, PostgresGucEnum)]
pub enum LogEvents {
    #[name = c"none"]
    None,
    #[name = c"denied"]
    Denied,
    #[name = c"all"]
    All,
}

/// The most that `rate_limit.max_workers` can be.
pub const MOST_WORKERS: usize = 32;

static NOW: GucSetting<Option<CString>> = GucSetting::<Option<CString>>::new(None);
static MAX_MEMORY_KB: GucSetting<i32> = GucSetting::<i32>::new(256 * 1024);
static MAX_WORKERS: GucSetting<i32> = GucSetting::<i32>::new(2);
static LOG_EVENTS: GucSetting<LogEvents> = GucSetting::<LogEvents>::new(LogEvents::Denied);
static IP_HEADER: GucSetting<Option<CString>> =
    GucSetting::<Option<CString>>::new(Some(c"x-forwarded-for"));
static TRUSTED_PROXIES: GucSetting<i32> = GucSetting::<i32>::new(1);

pub fn define() {
    GucRegistry::define_string_guc(
        c"rate_limit.now",
        c"Freezes this connection's clock, for tests.",
        c"Cleanup follows the real clock, so pick a time in the future.",
        &NOW,
        GucContext::Suset,
        GucFlags::default(),
    );
    GucRegistry::define_int_guc(
        c"rate_limit.max_memory",
        c"Caps the shared memory that counters take.",
        c"Shared memory grows on demand, and all databases share it.",
        &MAX_MEMORY_KB,
        1024,
        i32::MAX,
        GucContext::Suset,
        GucFlags::UNIT_KB,
    );
    GucRegistry::define_int_guc(
        c"rate_limit.max_workers",
        c"Caps the background workers that save counters.",
        c"All databases share them, and take turns when there are too few.",
        &MAX_WORKERS,
        0,
        MOST_WORKERS as i32,
        GucContext::Sighup,
        GucFlags::default(),
    );
    GucRegistry::define_enum_guc(
        c"rate_limit.log_events",
        c"Chooses the decisions that rate_limit.events shows.",
        c"",
        &LOG_EVENTS,
        GucContext::Suset,
        GucFlags::default(),
    );
    GucRegistry::define_string_guc(
        c"rate_limit.ip_header",
        c"Names the request header that carries the client's address.",
        c"",
        &IP_HEADER,
        GucContext::Suset,
        GucFlags::default(),
    );
    GucRegistry::define_int_guc(
        c"rate_limit.trusted_proxies",
        c"Sets which entry of rate_limit.ip_header, from the right, is the client's address.",
        c"With 0, the header is never believed.",
        &TRUSTED_PROXIES,
        0,
        100,
        GucContext::Suset,
        GucFlags::default(),
    );
    // SAFETY: takes a C string.
    unsafe { pg_sys::MarkGUCPrefixReserved(c"rate_limit".as_ptr()) };
}

/// For the settings that every call reads: `GucSetting::get` asks the C library which thread this is.
fn raw<T: GucValue>(setting: &GucSetting<T>) -> T::Raw {
    // SAFETY: a backend has one thread, and Postgres is not changing the setting meanwhile.
    unsafe { *setting.as_ptr() }
}

fn text(setting: &GucSetting<Option<CString>>) -> Option<String> {
    setting.get().and_then(|value| trimmed(&value))
}

fn trimmed(value: &CStr) -> Option<String> {
    let text = from_server(value.to_bytes()).trim().to_owned();
    (!text.is_empty()).then_some(text)
}

pub fn now() -> Option<String> {
    if raw(&NOW).is_null() { None } else { text(&NOW) }
}

pub fn max_memory() -> usize {
    raw(&MAX_MEMORY_KB) as usize * 1024
}

pub fn max_workers() -> usize {
    MAX_WORKERS.get() as usize
}

pub fn log_events() -> LogEvents {
    LogEvents::from_ordinal(raw(&LOG_EVENTS))
}

pub fn ip_header() -> Option<String> {
    text(&IP_HEADER)
}

pub fn trusted_proxies() -> usize {
    TRUSTED_PROXIES.get() as usize
}
