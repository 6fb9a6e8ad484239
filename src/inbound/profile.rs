//! What the agent offers at one moment. A call keeps the profile that it began under.

use std::sync::Arc;

use crate::{adapters::Observed, policy::Contracts, protocol::Profile};

pub struct ActiveProfile {
    pub profile: Arc<Profile>,
    pub contracts: Contracts,
    /// The agent declared version 1.2, and reads the `X-` spelling of headers.
    pub legacy_headers: bool,
    /// The profile file lists the capabilities, so nothing that the agent says opens another path.
    pub is_closed: bool,
    pub observed: Arc<Observed>,
}
