#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = rate_limit_fuzz::rule_document(bytes);
});
