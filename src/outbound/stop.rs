//! `POST /v1/contexts/<id>/stop`. No instance knows of every context that its agent began, so the
//! sidecars that get the stop apply it only to calls with that initiator.

use std::num::{NonZeroU32, NonZeroUsize};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter, clock::Clock};
use http::{Method, Request, Response, StatusCode};
use lru::LruCache;
use parking_lot::Mutex;

use super::Outbound;
use crate::{
    protocol::{
        Code, ContextId, Problem,
        stop::{Initiator, ROUTE, Stop},
        vouched::{self, Vouched},
    },
    transport::{Body, json_response},
};

/// Each is an hour's entry in etcd, and in every sidecar's memory.
const PER_HOUR: NonZeroU32 = NonZeroU32::new(100).unwrap();

const INITIATORS: NonZeroUsize = NonZeroUsize::new(1000).unwrap();

/// For the agent, or for each of a gateway's subjects.
pub struct StopRates(Mutex<LruCache<Initiator, DefaultDirectRateLimiter>>);

/// The context id in a request for this route.
pub fn context_in<B>(request: &Request<B>) -> Option<&str> {
    let id = request.uri().path().strip_prefix(ROUTE)?.strip_suffix("/stop");
    id.filter(|_| request.method() == Method::POST)
}

impl Outbound {
    pub(super) async fn stop(
        &self,
        context: &str,
        vouched: Option<&Vouched>,
    ) -> Result<Response<Body>, Problem> {
        let context: ContextId = context.parse()?;
        let claims = vouched.map(|Vouched(claims)| Vouched::read(claims)).transpose()?;
        let me = Initiator::new(self.name.clone(), claims.as_ref().and_then(vouched::subject));
        if let Some(other) = self.chains.open.initiator(context).filter(|known| *known != me) {
            let detail = format!(
                "the context {context} was begun by {}: stop it from there, or with `reach stop --operator`",
                other.agent
            );
            return Err(Problem::refusal(Code::Forbidden, detail));
        }
        self.stop_rates.admit(&me)?;
        let stop = Stop::from_now(context, Some(me));
        self.directory.publish_stop(stop.clone()).await.map_err(|error| {
            Problem::refusal(Code::Unavailable, format!("etcd did not take the stop: {error:#}"))
        })?;
        tracing::info!(%context, "asked the mesh to stop a context");
        let mut response = json_response(&stop.receipt());
        *response.status_mut() = StatusCode::ACCEPTED;
        Ok(response)
    }
}

impl Default for StopRates {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(INITIATORS)))
    }
}

impl StopRates {
    fn admit(&self, by: &Initiator) -> Result<(), Problem> {
        let mut rates = self.0.lock();
        let rate =
            rates.get_or_insert(by.clone(), || RateLimiter::direct(Quota::per_hour(PER_HOUR)));
        rate.check().map_err(|refusal| {
            let detail = format!(
                "a caller may stop {PER_HOUR} contexts an hour: wait for Retry-After, or use `reach stop --operator`"
            );
            Problem::refusal(Code::RateLimited, detail)
                .with_retry_after(refusal.wait_time_from(rate.clock().now()))
        })
    }
}
