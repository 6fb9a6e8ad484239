//! Plain HTTP, which every other adapter builds on.

mod classify;

pub use classify::Http;

impl super::adapter::Adapter for Http {}
