//! Settings and the files that they name: their types, loading, checking and live reloading.

mod chain;
mod coerce;
mod document;
mod gateway;
mod identity;
mod kind;
mod live;
mod load;
mod locate;
mod moved;
mod profile;
#[cfg(test)]
mod published;
mod registry;
mod rules;
mod schema;
mod settings;
mod shape;
mod store;
mod text;
mod tracing;
mod variables;
mod watch;

pub use self::tracing::TracingSettings;
pub use chain::ChainSettings;
pub use document::Document;
pub use gateway::{GatewaySettings, GatewayTls, JwtSettings};
pub use identity::*;
pub use kind::FileKind;
pub use live::Live;
pub use load::{
    embedded_settings, load_settings, load_stores, load_yaml, preview_settings, setting_variable,
};
pub use moved::{Moved, StoreAddress};
pub use profile::{load_profile, parse_profile};
pub use registry::*;
pub use schema::compile_schema;
pub use settings::*;
pub use store::*;
pub use text::read_text;
pub use watch::{Watch, files_within, watch};
