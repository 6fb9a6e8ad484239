//! The sidecar's parsers, compiled from their own files at the module paths that they expect. The
//! library keeps them private, and depending on it would instrument hundreds of crates.

pub mod chain;
pub mod lax;

#[path = "../../src/protocol/mod.rs"]
pub mod protocol;

#[path = "../../src/adapters"]
pub mod adapters {
    pub mod json;
    pub mod jsonrpc;
    pub mod operation;
    pub mod trial;

    pub mod a2a {
        pub mod card;
        pub mod classify;
        pub mod references;
    }

    pub mod grpc {
        pub mod classify;
    }

    pub mod http {
        pub mod classify;
    }

    pub mod mcp {
        pub mod classify;
        pub mod references;
    }

    pub mod websocket {
        pub mod classify;
    }
}

#[path = "../../src/health"]
pub mod health {
    pub mod prometheus;
    pub mod signals;
}

#[path = "../../src/policy"]
pub mod policy {
    pub mod table;
}
