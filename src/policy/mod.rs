//! What a called agent's sidecar asks of a call and of its answer: who may make it, how often, with
//! what body, and whether the result looks sound. The inbound pipeline applies these in that order.

mod access;
mod arguments;
mod claims;
mod contract;
mod json;
pub mod overlay;
mod rate;
mod rego;
mod restrictions;
mod results;
mod slots;
mod table;

pub use access::{Access, Attempt, Caller};
pub use arguments::Arguments;
pub use contract::{Contract, Contracts};
pub use json::JsonReader;
pub use rate::RateLimits;
pub use rego::check_rego;
pub use restrictions::Restrictions;
pub use results::{Inspection, Inspector};
pub use slots::{Demand, Overload, Slot, Slots, Wait};
