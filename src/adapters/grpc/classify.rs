//! A gRPC call is known by its content type.

use http::{HeaderMap, Method};

use crate::{
    adapters::operation::{Classifier, Framing, Operation, Request},
    protocol::{Problem, headers},
};

pub struct Grpc;

impl Classifier for Grpc {
    fn framing(&self, _: &Method, fields: &HeaderMap) -> Option<Framing> {
        headers::is_grpc(fields).then_some(Framing::Stream)
    }

    fn classify(&self, _: Request<'_>, operation: &mut Operation) -> Result<(), Problem> {
        operation.is_long_running = true;
        Ok(())
    }
}
