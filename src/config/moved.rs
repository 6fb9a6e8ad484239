//! A store that has been moved while the mesh ran. A pod's settings name the store of the day on
//! which it was made, so the issuer tells it where that store is now.

use std::fmt;

use serde::{Deserialize, Serialize};

/// etcd's members, one Redis, or Sentinels.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreAddress {
    /// Sorted.
    urls: Vec<String>,
    sentinel_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moved {
    /// Oldest first.
    pub former: Vec<StoreAddress>,
    pub to: StoreAddress,
}

impl StoreAddress {
    pub fn new(mut urls: Vec<String>, sentinel_name: Option<String>) -> Self {
        urls.sort();
        Self { urls, sentinel_name }
    }

    pub fn urls(&self) -> &[String] {
        &self.urls
    }

    pub fn sentinel_name(&self) -> Option<&str> {
        self.sentinel_name.as_deref()
    }
}

impl fmt::Display for StoreAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.urls.join(","))
    }
}

impl Moved {
    /// Whether this is the store that is, or once was, at `address`.
    pub fn covers(&self, address: &StoreAddress) -> bool {
        self.to == *address || self.former.contains(address)
    }
}
