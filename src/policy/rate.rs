//! A profile's `rate_limit`: token buckets for the instance, for each caller and for each context.

use std::{
    num::{NonZeroU32, NonZeroUsize},
    time::Duration,
};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter, clock::Clock};
use lru::LruCache;
use parking_lot::Mutex;

use crate::protocol::{Code, ContextId, Problem, RateLimit};

/// Past this many, the context or caller that has been quiet longest is forgotten. The runaway loop that the
/// limit is for is never that one.
const CONTEXTS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

#[derive(Default)]
pub struct RateLimits(Mutex<Option<Buckets>>);

struct Buckets {
    limit: RateLimit,
    instance: Option<DefaultDirectRateLimiter>,
    contexts: LruCache<ContextId, DefaultDirectRateLimiter>,
    callers: LruCache<String, DefaultDirectRateLimiter>,
}

impl RateLimits {
    /// Counts one call. The counts start afresh only when `limit` itself changes.
    pub fn admit(
        &self,
        limit: RateLimit,
        context: ContextId,
        caller: impl FnOnce() -> String,
    ) -> Result<(), Problem> {
        if limit == RateLimit::default() {
            return Ok(());
        }
        let mut buckets = self.0.lock();
        buckets.take_if(|buckets| buckets.limit != limit);
        let Buckets { instance, contexts, callers, .. } = buckets.get_or_insert_with(|| Buckets {
            limit,
            instance: quota(limit.rps, limit.burst).map(RateLimiter::direct),
            contexts: LruCache::sparse(CONTEXTS),
            callers: LruCache::sparse(CONTEXTS),
        });
        // The instance goes last, so that a loop or a caller that is being refused costs other callers nothing.
        if let Some(most) = limit.per_context_per_minute.and_then(NonZeroU32::new) {
            let bucket =
                contexts.get_or_insert(context, || RateLimiter::direct(Quota::per_minute(most)));
            take(bucket, "this context", "per_context_per_minute")?;
        }
        if let Some(quota) = quota(limit.per_caller.rps, limit.per_caller.burst) {
            let bucket = callers.get_or_insert(caller(), || RateLimiter::direct(quota));
            take(bucket, "this caller", "per_caller.rps")?;
        }
        instance.as_ref().map_or(Ok(()), |bucket| take(bucket, "this instance", "rps"))
    }
}

/// Without `burst`, one second's calls may come at once.
pub(super) fn quota(rps: Option<f64>, burst: Option<u32>) -> Option<Quota> {
    let rps = rps?;
    let burst = NonZeroU32::new(burst.unwrap_or(rps.ceil() as u32))?;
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
        limits.admit(limit, busy, String::new).unwrap();
        for _ in 0..2 * CONTEXTS.get() {
            limits.admit(limit, ContextId::generate(), String::new).unwrap();
            assert!(limits.admit(limit, busy, String::new).is_err());
        }
        assert_eq!(limits.0.lock().as_ref().unwrap().contexts.len(), CONTEXTS.get());
    }
}
