//! What this sidecar knows first-hand about one instance that it calls: its links, the work
//! outstanding there, and how its last calls went.

use std::{fmt, sync::Arc, time::Duration};

use http::StatusCode;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{health::Ejection, transport::link::Pool};

/// An instance that is avoided sends no new figure, so an old one must stop counting.
const REPORT_HOLDS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Upstream {
    pub links: Pool,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    outstanding: u32,
    /// The work that the instance last reported beyond ours, and until when that counts.
    others: Option<(u32, Instant)>,
    ejection: Ejection,
    last_fault: Option<Fault>,
    /// The calls that the retry budget has not yet counted, and when the first of them began.
    uncounted: Option<(u32, Instant)>,
}

/// What went wrong with a call. An instance that fails fast has no outstanding work, and would
/// otherwise draw every call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// A 5xx, from the agent or from its sidecar.
    Failed(StatusCode),
    /// A 401 or 429, which may as well be about the caller as about the instance.
    Refused(StatusCode),
    Unreachable,
    /// It has left a ping unanswered.
    Silent,
}

/// An instance at one moment.
pub struct Look {
    pub outstanding: u32,
    /// Other callers' work there, if it has said so lately.
    pub others: Option<u32>,
    pub ejected: Option<Fault>,
    /// Its last call did not fail.
    pub is_clear: bool,
}

/// One call's place in the outstanding work, until its answer has been read.
pub struct Outstanding(Arc<Upstream>);

impl Upstream {
    pub fn begin(self: &Arc<Self>, now: Instant) -> Outstanding {
        let mut tally = self.tally.lock();
        tally.outstanding += 1;
        tally.ejection.begin(now);
        let (calls, _) = tally.uncounted.get_or_insert((0, now));
        *calls = calls.saturating_add(1);
        Outstanding(self.clone())
    }

    pub fn look(&self, now: Instant) -> Look {
        let tally = self.tally.lock();
        let ejected = tally.ejection.until(now).and(tally.last_fault);
        Look {
            outstanding: tally.outstanding,
            others: tally.reported(now),
            ejected: self.links.is_silent().then_some(Fault::Silent).or(ejected),
            is_clear: tally.ejection.is_clear(),
        }
    }

    /// [`Look::others`] alone.
    pub fn others(&self, now: Instant) -> Option<u32> {
        self.tally.lock().reported(now)
    }

    /// Notes the load figure that rode back on an answer.
    pub fn reported(&self, load: u32) {
        let mut tally = self.tally.lock();
        tally.others =
            Some((load.saturating_sub(tally.outstanding), Instant::now() + REPORT_HOLDS));
    }

    pub fn succeeded(&self) {
        self.tally.lock().ejection.succeeded();
    }

    /// For a call that `began` then. See [`Ejection::failed`] for `peers_serve`.
    pub fn failed(&self, fault: Fault, began: Instant, peers_serve: bool) {
        let mut tally = self.tally.lock();
        if fault == Fault::Unreachable {
            // One is enough: the next might cost another whole connect time-out.
            tally.ejection.distrust();
        }
        tally.ejection.failed(began, Instant::now(), peers_serve);
        tally.last_fault = Some(fault);
    }

    /// The calls since this was last asked, and when the first of them began.
    pub fn take_calls(&self) -> Option<(u32, Instant)> {
        self.tally.lock().uncounted.take()
    }
}

impl Tally {
    fn reported(&self, now: Instant) -> Option<u32> {
        self.others.filter(|(_, until)| now < *until).map(|(work, _)| work)
    }
}

impl Fault {
    /// `None` for an answer that shows an instance serving.
    pub fn of(status: StatusCode) -> Option<Self> {
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::TOO_MANY_REQUESTS => Some(Self::Refused(status)),
            _ => status.is_server_error().then_some(Self::Failed(status)),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(status) => write!(f, "its calls fail with {}", status.as_u16()),
            Self::Refused(status) => write!(f, "it refuses calls with {}", status.as_u16()),
            Self::Unreachable => f.write_str("its sidecar cannot be reached"),
            Self::Silent => f.write_str("its sidecar does not answer pings"),
        }
    }
}

impl Drop for Outstanding {
    fn drop(&mut self) {
        self.0.tally.lock().outstanding -= 1;
    }
}
