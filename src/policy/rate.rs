//! A profile's `rate_limit`: token buckets for the instance and for each context.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter, clock::Clock};
use lru::LruCache;
use parking_lot::Mutex;

use crate::protocol::{Code, ContextId, Problem, RateLimit};

/// Past this many, the context that has been quiet longest is forgotten. The runaway loop that the
/// limit is for is never that one.
const CONTEXTS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

#[derive(Default)]
pub struct RateLimits(Mutex<Option<Buckets>>);

struct Buckets {
    limit: RateLimit,
    instance: Option<DefaultDirectRateLimiter>,
    contexts: LruCache<ContextId, DefaultDirectRateLimiter>,
}

impl RateLimits {
    /// Counts one call. The counts start afresh only when `limit` itself changes.
    pub fn admit(&self, limit: RateLimit, context: ContextId) -> Result<(), Problem> {
        if limit == RateLimit::default() {
            return Ok(());
        }
        let mut buckets = self.0.lock();
        buckets.take_if(|buckets| buckets.limit != limit);
        let Buckets { instance, contexts, .. } = buckets.get_or_insert_with(|| Buckets {
            limit,
            instance: instance_quota(limit).map(RateLimiter::direct),
            contexts: LruCache::sparse(CONTEXTS),
        });
        // The context goes first, so that a loop that is being refused costs other callers nothing.
        if let Some(most) = limit.per_context_per_minute.and_then(NonZeroU32::new) {
            let bucket =
                contexts.get_or_insert(context, || RateLimiter::direct(Quota::per_minute(most)));
            take(bucket, "this context", "per_context_per_minute")?;
        }
        instance.as_ref().map_or(Ok(()), |bucket| take(bucket, "this instance", "rps"))
    }
}

/// Without `burst`, one second's calls may come at once.
fn instance_quota(limit: RateLimit) -> Option<Quota> {
    let rps = limit.rps?;
    let burst = NonZeroU32::new(limit.burst.unwrap_or(rps.ceil() as u32))?;
    Some(Quota::with_period(Duration::try_from_secs_f64(rps.recip()).ok()?)?.allow_burst(burst))
}

fn take(bucket: &DefaultDirectRateLimiter, scope: &str, key: &str) -> Result<(), Problem> {
    bucket.check().map_err(|refusal| {
        let detail = format!(
            "too many calls for {scope}: wait for Retry-After, or raise rate_limit.{key} in the \
             called agent's profile"
        );
        Problem::refusal(Code::RateLimited, detail)
            .with_retry_after(refusal.wait_time_from(bucket.clock().now()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contexts_are_bounded_and_a_busy_one_is_never_forgotten() {
        let (limits, busy) = (RateLimits::default(), ContextId::generate());
        let limit = RateLimit { per_context_per_minute: Some(1), ..RateLimit::default() };
        limits.admit(limit, busy).unwrap();
        for _ in 0..2 * CONTEXTS.get() {
            limits.admit(limit, ContextId::generate()).unwrap();
            assert!(limits.admit(limit, busy).is_err());
        }
        assert_eq!(limits.0.lock().as_ref().unwrap().contexts.len(), CONTEXTS.get());
    }
}
