//! Keeps the process within `limits.memory`.
//!
//! What grows with traffic is mostly inside libraries, where it cannot be counted. So the process
//! is measured, as the kernel that would kill it does. What it has promised is added to that: room
//! for each open call to fill its buffers, and the room that bodies and answers have reserved.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::config::Limits;

/// Bodies up to this size skip the budget, so that small calls never queue behind large ones.
/// `limits.open_calls` bounds them.
pub const FREE: usize = 16 << 10;

/// The most and the least that one unread stream of a link can make a sidecar hold.
pub(super) const LARGEST_WINDOW: u32 = 256 << 10;
const SMALLEST_WINDOW: u32 = 8 << 10;

/// What an open call may yet take when memory is short, and buffers are at their smallest.
const CALL_RESERVE: usize = 24 << 10;

/// With no limit nothing is refused, but windows narrow as they would in an injected sidecar.
const ASSUMED_LIMIT: usize = 224 << 20;

/// About the most that one thread takes in within a millisecond.
const GROWTH_PER_MS: usize = 1 << 20;

/// Nothing tells those who wait that memory has come free.
pub(super) const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// More than a sidecar uses for small calls, however many.
const WORTH_GIVING_BACK: usize = 16 << 20;

const NO_LIMIT: usize = usize::MAX;

static LIMIT: AtomicUsize = AtomicUsize::new(NO_LIMIT);
static MEASURED: AtomicUsize = AtomicUsize::new(0);
static DUE_AT_MS: AtomicU64 = AtomicU64::new(0);
pub(super) static OPEN_CALLS: AtomicUsize = AtomicUsize::new(0);
pub(super) static RESERVED: AtomicUsize = AtomicUsize::new(0);

/// The process's memory at one moment, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    limit: usize,
    measured: usize,
    calls: usize,
    reserved: usize,
}

impl Memory {
    /// Of several sidecars in one process, the lowest limit holds.
    pub fn keep_within(limits: &Limits) {
        let limit = limits.memory.and_then(|limit| limit.as_u64().try_into().ok());
        LIMIT.fetch_min(limit.unwrap_or(NO_LIMIT), Relaxed);
    }

    pub fn now() -> Self {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        let now = START.elapsed().as_millis() as u64;
        let [limit, measured, calls, reserved] =
            [&LIMIT, &MEASURED, &OPEN_CALLS, &RESERVED].map(|count| count.load(Relaxed));
        let mut memory = Self { limit, measured, calls, reserved };
        if now >= DUE_AT_MS.load(Relaxed) {
            memory.measured = private_bytes().unwrap_or(0);
            MEASURED.store(memory.measured, Relaxed);
            DUE_AT_MS.store(now + memory.holds_for_ms(), Relaxed);
        }
        memory
    }

    /// Never ends. The allocator returns freed memory only as it hands out more, so a sidecar that
    /// has fallen quiet, or refuses calls for lack of memory, would keep it for good.
    pub async fn give_back() {
        loop {
            let memory = Self::now();
            if memory.measured > WORTH_GIVING_BACK {
                mimalloc::collect(true);
            }
            let is_ample = memory.measured <= memory.ample();
            tokio::time::sleep(if is_ample { 8 * LOOK_AGAIN } else { LOOK_AGAIN }).await;
        }
    }

    /// The share of the limit that is in use. It is 0 if there is no limit.
    pub fn ratio(self) -> f64 {
        if self.limit == NO_LIMIT { 0. } else { self.measured as f64 / self.limit as f64 }
    }

    pub fn has_room_for(self, more: usize) -> bool {
        self.promised().saturating_add(more) <= self.limit
    }

    /// What each budget may hand out however short memory is, so that those who wait get through.
    pub(super) fn trickle(self) -> usize {
        self.limit / 64
    }

    /// A party that has many calls open stops first, which leaves room for bodies and for others.
    pub(super) fn admits_call(self, has_many: bool) -> bool {
        if has_many { self.has_room_for(self.limit / 8) } else { self.measured <= self.limit }
    }

    /// Narrow enough that the open calls, if none were read, would take half of what is left. A
    /// call holds about a window on its link, and as much again on its way from or to the agent.
    pub(super) fn window(self) -> u32 {
        if self.measured <= self.ample() {
            return LARGEST_WINDOW;
        }
        let each = self.assumed_limit().saturating_sub(self.measured) / (4 * self.calls.max(1));
        1 << each.clamp(SMALLEST_WINDOW as usize, LARGEST_WINDOW as usize).ilog2()
    }

    /// Whether buffers should be as small as they can be.
    pub(super) fn is_short(self) -> bool {
        self.window() <= 4 * SMALLEST_WINDOW
    }

    fn assumed_limit(self) -> usize {
        if self.limit == NO_LIMIT { ASSUMED_LIMIT } else { self.limit }
    }

    /// Up to here nothing is held back.
    fn ample(self) -> usize {
        self.assumed_limit() / 3
    }

    /// Measuring costs about as much as a call, so it is rare while memory cannot soon run short.
    fn holds_for_ms(self) -> u64 {
        (self.ample().saturating_sub(self.measured) / GROWTH_PER_MS).clamp(5, 100) as u64
    }

    fn promised(self) -> usize {
        self.measured + self.calls * CALL_RESERVE + self.reserved
    }
}

/// Without the program's code, which the kernel can drop and read again. Only Linux tells.
fn private_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.split_once("RssAnon:")?.1.split_whitespace().next()?;
    Some(kib.parse::<usize>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(limit: usize, measured_mib: usize, calls: usize) -> Memory {
        Memory { limit, measured: measured_mib << 20, calls, reserved: 0 }
    }

    #[test]
    fn a_busy_party_is_refused_first_then_large_bodies_and_last_everyone() {
        let verdict = |memory: Memory| {
            [memory.admits_call(true), memory.has_room_for(1 << 20), memory.admits_call(false)]
        };
        assert_eq!(verdict(at(128 << 20, 50, 2000)), [true, true, true]);
        assert_eq!(verdict(at(128 << 20, 70, 2000)), [false, true, true]);
        assert_eq!(verdict(at(128 << 20, 120, 2000)), [false, false, true]);
        assert_eq!(verdict(at(128 << 20, 129, 0)), [false, false, false]);
        assert_eq!(verdict(at(NO_LIMIT, 9000, 20_000)), [true, true, true]);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn the_process_is_measured() {
        let held = std::hint::black_box(vec![1_u8; 32 << 20]);
        assert!(private_bytes().unwrap() >= held.len());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn windows_fit_what_is_left_or_are_the_smallest(measured in 86..300usize, calls in 0..10_000usize) {
            let (window, left) = (at(256 << 20, measured, calls).window(), 256_usize.saturating_sub(measured) << 20);
            prop_assert!(window == SMALLEST_WINDOW || 4 * calls * window as usize <= left);
            prop_assert_eq!(at(256 << 20, 85, calls).window(), LARGEST_WINDOW);
        }
    }
}
