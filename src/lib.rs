//! Agent-Reach: a light sidecar that lets AI agents find and call each other over signed mTLS.
//!
//! The product is the `reach` binary; [`run`] is its whole Rust API. `ARCHITECTURE.md` maps the
//! modules, none of which uses one in a group above its own.

mod cli;
mod tools;

mod console;
mod control;
mod dev;
mod gateway;
mod sidecar;

mod doctor;
mod inbound;
mod outbound;

mod adapters;
mod chain;
mod health;
mod identity;
mod policy;
mod registry;
mod store;

mod config;
mod telemetry;
mod transport;

mod protocol;

pub use cli::run;

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
