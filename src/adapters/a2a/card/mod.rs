//! Agent cards: what one says of the agent, and how its URLs are led through a sidecar.

mod document;
mod interface;
mod profile;
mod reroute;

pub use document::{LARGEST, PATHS, is_meant_as_one, mount_of, urls_if_card};
pub use profile::{add_to, is_endpoint, mounted_profile, profile};
pub use reroute::{RealPaths, reroute};
