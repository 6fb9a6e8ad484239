//! The checks are in the library, since the sidecar's unit tests run them too.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &[u8]| agent_reach_fuzz::chain::check(text));
