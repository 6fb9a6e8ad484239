//! What the caller's sidecar said about where else a call could go, and the slot that it holds here.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;

use crate::{
    policy::{Demand, Slot},
    protocol::{headers, routing::HandBack, timeout},
};

#[derive(Default)]
pub struct Routing {
    pub hand_back: Option<HandBack>,
    /// How old the call was when it was sent. Only a sidecar that knows of slots says so.
    pub waited: Option<Duration>,
    /// Names a slot that was reserved for it.
    pub reservation: Option<u64>,
    /// Set if the call falls under a limit.
    pub limited: Option<Box<Limited>>,
}

pub struct Limited {
    pub demand: Demand,
    pub slot: Mutex<Option<Slot>>,
}

impl Routing {
    /// Takes its headers out, since they are not for the agent. One that makes no sense is ignored.
    pub fn take(fields: &mut HeaderMap) -> Self {
        static NAMES: [HeaderName; 3] = [headers::HAND_BACK, headers::WAITED_MS, headers::SLOT];
        let values @ [hand_back, waited, reservation] = headers::pick(fields, &NAMES);
        let number = |value: &HeaderValue| value.to_str().ok()?.parse().ok();
        let routing = Self {
            hand_back: hand_back.and_then(HandBack::read),
            waited: waited
                .and_then(number)
                .map(|ms| Duration::from_millis(ms).min(timeout::LONGEST)),
            reservation: reservation.and_then(number),
            limited: None,
        };
        for (name, _) in NAMES.iter().zip(values.map(|it| it.is_some())).filter(|(_, is)| *is) {
            fields.remove(name);
        }
        routing
    }

    /// For a call that turns out to wait on something other than the agent. Should it be delivered
    /// after all, it first waits for a slot again.
    pub fn free_slot(&self) {
        drop(self.limited.as_ref().and_then(|limited| limited.slot.lock().take()));
    }

    pub fn lacks_slot(&self) -> bool {
        self.limited.as_ref().is_some_and(|limited| limited.slot.lock().is_none())
    }

    pub fn take_slot(&mut self) -> Option<Slot> {
        self.limited.take()?.slot.into_inner()
    }
}
