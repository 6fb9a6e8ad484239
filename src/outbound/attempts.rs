//! What has happened to a call so far, which steers its next attempt.

use http::HeaderValue;
use tokio::time::Instant;

use super::canary::Lot;
use crate::{protocol::Problem, registry::Record};

#[derive(Default)]
pub struct Attempts {
    /// Decides whether the call goes to a canary.
    pub lot: Lot,
    /// Set once the call has found an instance's slots taken.
    pub queue: Option<Queue>,
    /// The instances that have failed it.
    pub tried: Vec<String>,
    /// An instance for each time that it was paused.
    handed_back: Vec<String>,
    pub deadline: Option<Instant>,
    pub undelivered: usize,
    pub lost: usize,
    /// Why the call was first resent.
    pub loss: Option<Box<Problem>>,
}

/// What a call waits for a slot of, and until when.
pub struct Queue {
    pub capability: Option<HeaderValue>,
    pub deadline: Instant,
}

impl Attempts {
    pub fn is_new(&self, instance: &Record) -> bool {
        !self.tried.contains(&instance.instance_id)
    }

    pub fn hand_backs(&self) -> usize {
        self.handed_back.len()
    }

    pub fn handed_back_by(&self, instance: &Record) -> usize {
        self.handed_back.iter().filter(|id| **id == instance.instance_id).count()
    }

    pub fn handed_back(&mut self, instance: &Record) {
        self.handed_back.push(instance.instance_id.clone());
    }
}
