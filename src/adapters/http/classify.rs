//! A plain request is what its method and path say. Its body is not read here.

use crate::{
    adapters::operation::{Classifier, Operation, Request},
    protocol::Problem,
};

pub struct Http;

impl Classifier for Http {
    fn recognises(&self, _: Request<'_>, _: &Operation) -> bool {
        true
    }

    fn classify(&self, _: Request<'_>, _: &mut Operation) -> Result<(), Problem> {
        Ok(())
    }
}
