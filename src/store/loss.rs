//! Noticing that Redis has lost its data, by remembering outside it something that it must hold.
//!
//! An agent's keys belong to an *epoch*, which lasts until data is lost. In it, each sidecar counts
//! its own writes. A [`Mark`] names an epoch and one such count: if Redis has another epoch, or a
//! lower count, it has been emptied or set back. Only its owner adds to a count, so no other
//! replica's writes can hide that.
//!
//! Every keyed call's batch is guarded by this sidecar's mark, so that check costs no round trip.
//! Only when a guard fails is the store read and judged. A loss is written into the next epoch,
//! which fails the guard of every other replica.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use super::{
    Store, StoreError,
    batch::{Batch, Op, Replies, Slot, Test},
    decode, encode, millis,
};
use crate::{
    config::{OnLoss, StoreSettings},
    protocol::{ContextId, now_ms},
};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// How long an epoch and a count outlast their last write.
const LIFE: Duration = DAY.saturating_mul(31);

/// An older mark proves nothing, since what it names may have expired. The rest is for clocks.
const MARK_HOLDS_FOR: Duration = DAY.saturating_mul(30);

/// Under `warn`, a loss that nobody accepts is over when its records would have expired.
const WARNS_FOR: Duration = DAY;

/// Replicas that start or notice together race to write the epoch, and all but one must read again.
const TRIES: usize = 4;

/// Something that Redis held, on every replica that could be promoted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub epoch: u64,
    writer: String,
    writes: u64,
    at_ms: u64,
}

/// What a sidecar last knew of its agent's data.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Standing {
    pub epoch: Option<u64>,
    /// When a loss was noticed that nobody has accepted.
    pub lost_at: Option<SystemTime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Epoch {
    /// When it began, in Unix milliseconds, and higher than that of any known before it.
    id: u64,
    origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Origin {
    /// Whoever began it knew of no earlier one.
    First,
    Loss,
    AcceptedLoss,
}

/// A sidecar's guard against a loss. The memory store has none: it ends with its process.
pub(super) struct Continuity {
    on_loss: OnLoss,
    patience: Duration,
    /// Names this process's count.
    writer: String,
    keyed_calls: AtomicU64,
    known: Mutex<Known>,
    standing: watch::Sender<Standing>,
    /// Whether the marks that others left outside Redis have been asked for.
    recalled: watch::Sender<bool>,
    /// When the last reconciliation began, and how it ended. Held while one runs.
    reconciled: tokio::sync::Mutex<Option<(Instant, Result<(), StoreError>)>>,
}

#[derive(Clone, Default)]
struct Known {
    /// The epoch as it is stored, and this sidecar's mark in it.
    own: Option<(Bytes, Mark)>,
    /// Marks from outside, which Redis has yet to be held against.
    others: Vec<Mark>,
}

impl Continuity {
    pub fn new(settings: &StoreSettings) -> Self {
        Self {
            on_loss: settings.on_loss,
            patience: settings.timeout,
            writer: ContextId::generate().to_string(),
            keyed_calls: AtomicU64::new(0),
            known: Mutex::default(),
            standing: watch::Sender::default(),
            recalled: watch::Sender::default(),
            reconciled: tokio::sync::Mutex::default(),
        }
    }

    /// What to guard a batch with. `None` if Redis must be read first.
    fn expected(&self) -> Option<(Bytes, Mark)> {
        let known = self.known.lock();
        known.own.clone().filter(|_| known.others.is_empty())
    }

    fn refusal(&self) -> Option<StoreError> {
        let at = self.standing.borrow().lost_at.filter(|_| self.on_loss == OnLoss::Refuse)?;
        Some(StoreError::unsent(format!(
            "Redis was found to have lost data at {}, and store.on_loss is refuse, so keyed calls wait until an operator accepts the loss",
            humantime::format_rfc3339_seconds(at)
        )))
    }

    /// Only a count that a durable write returned may be learned: a failover can undo any other.
    fn learn(&self, epoch: u64, writes: Option<u64>) {
        if let Some((_, mark)) = self.known.lock().own.as_mut().filter(|own| own.1.epoch == epoch) {
            (mark.writes, mark.at_ms) = (mark.writes.max(writes.unwrap_or(0)), now_ms());
        }
    }
}

impl Mark {
    fn of_epoch(epoch: u64) -> Self {
        Self { epoch, writer: String::new(), writes: 0, at_ms: now_ms() }
    }

    pub fn encode(&self) -> Vec<u8> {
        encode(self).into()
    }
}

impl Store {
    /// Runs the batch that admits a call. Every `keyed` call must come through here.
    pub(super) async fn run_admission(
        &self,
        batch: Batch,
        keyed: bool,
    ) -> Result<Replies, StoreError> {
        let Some(continuity) = self.0.continuity.as_ref().filter(|_| keyed) else {
            return self.run(batch).await;
        };
        if continuity.on_loss == OnLoss::Refuse {
            let mut recalled = continuity.recalled.subscribe();
            let recalled = tokio::time::timeout(continuity.patience, recalled.wait_for(|is| *is));
            if recalled.await.is_err() {
                let why = "etcd has yet to say what Redis should hold, and store.on_loss is refuse";
                return Err(StoreError::unsent(why));
            }
        }
        continuity.keyed_calls.fetch_add(1, Relaxed);
        self.run_guarded(continuity, batch, true).await
    }

    /// Finds a loss while no keyed call does, and adds a write by which a backup will be told.
    pub async fn look_for_loss(&self) -> Result<Standing, StoreError> {
        let Some(continuity) = &self.0.continuity else { return Ok(Standing::default()) };
        if continuity.standing.borrow().lost_at.is_some() {
            self.reconcile(continuity).await?;
        } else {
            self.run_guarded(continuity, Batch::default(), false).await?;
        }
        Ok(*continuity.standing.borrow())
    }

    /// Lets keyed calls run again on every replica. Gives the time of the loss, if there was one.
    pub async fn accept_loss(&self) -> Result<Option<SystemTime>, StoreError> {
        let Some(continuity) = &self.0.continuity else { return Ok(None) };
        let _turn = continuity.reconciled.lock().await;
        self.agree_on_epoch(continuity, true).await
    }

    /// Takes the mark that was left outside Redis, and the epochs that live replicas name. The next
    /// look or keyed call checks them.
    pub fn recall(&self, mark: Option<&[u8]>, epochs: &[u64]) {
        if let Some(continuity) = &self.0.continuity {
            let marks = epochs.iter().copied().map(Mark::of_epoch).chain(mark.and_then(decode));
            continuity.known.lock().others.extend(marks);
            continuity.recalled.send_replace(true);
        }
    }

    /// The mark to leave outside Redis. `None` while it could replace one that shows a loss.
    pub fn mark(&self) -> Option<Mark> {
        Some(self.0.continuity.as_ref()?.expected()?.1)
    }

    pub fn keyed_calls(&self) -> u64 {
        self.0.continuity.as_ref().map_or(0, |continuity| continuity.keyed_calls.load(Relaxed))
    }

    pub fn standing(&self) -> watch::Receiver<Standing> {
        let never = || watch::Sender::default().subscribe();
        self.0.continuity.as_ref().map_or_else(never, |continuity| continuity.standing.subscribe())
    }

    async fn run_guarded(
        &self,
        continuity: &Continuity,
        mut batch: Batch,
        may_refuse: bool,
    ) -> Result<Replies, StoreError> {
        let refusal = || continuity.refusal().filter(|_| may_refuse);
        let steps = batch.steps.len();
        for attempt in 0..TRIES {
            // While it refuses, only Redis can say whether another replica has accepted the loss.
            if attempt > 0 || continuity.expected().is_none() || refusal().is_some() {
                // Whatever became of that, the batch itself has not run.
                self.reconcile(continuity).await.map_err(|e| StoreError::unsent(e.reason))?;
            }
            let Some((stored, mark)) = continuity.expected() else { continue };
            // After `expected`, so that an epoch that tells of a loss is never taken for a sound one.
            if let Some(refusal) = refusal() {
                return Err(refusal);
            }
            let tests = [
                (self.epoch_key(), Test::Equals(stored)),
                (self.count_key(&mark), Test::AtLeast(mark.writes)),
            ];
            let mut guarded = Batch::durable();
            let (guards, count) = guarded.when(tests, |guarded| {
                guarded.steps.append(&mut batch.steps);
                self.count_write(guarded, &mark)
            });
            let (guarded, own) = (Arc::new(guarded), guards.len()..guards.len() + steps);
            let mut replies = self.0.backend.run(guarded.clone()).await?;
            if guards.iter().all(|guard| replies.passed(*guard)) {
                continuity.learn(mark.epoch, replies.number(count));
                return Ok(Replies(replies.0.drain(own).collect()));
            }
            batch.steps = guarded.steps[own].to_vec();
        }
        Err(unsettled())
    }

    /// Callers that arrive while one reconciliation runs share the next.
    async fn reconcile(&self, continuity: &Continuity) -> Result<(), StoreError> {
        let arrived = Instant::now();
        let mut last = continuity.reconciled.lock().await;
        if let Some((_, result)) = last.as_ref().filter(|(began, _)| *began > arrived) {
            return result.clone();
        }
        let began = Instant::now();
        let result = Box::pin(self.agree_on_epoch(continuity, false)).await.map(drop);
        last.insert((began, result)).1.clone()
    }

    /// Holds Redis against every known mark, and adopts its epoch or begins the next. Gives the
    /// time of the loss that it was to `accept`.
    async fn agree_on_epoch(
        &self,
        continuity: &Continuity,
        accept: bool,
    ) -> Result<Option<SystemTime>, StoreError> {
        for _ in 0..TRIES {
            // Before the read, so that Redis is not expected to hold what was written after it.
            let Known { own, others } = continuity.known.lock().clone();
            let marks: Vec<&Mark> = others.iter().chain(own.as_ref().map(|own| &own.1)).collect();
            let mut read = Batch::durable();
            let epoch = read.add(self.epoch_key(), Op::Get);
            let ask = |mark: &&Mark| read.add(self.count_key(mark), Op::Get);
            let counts: Vec<Slot> = marks.iter().map(ask).collect();
            let replies = self.run(read).await?;
            let count = |slot: &Slot| replies.number(*slot).unwrap_or(0);
            let held: Vec<_> = marks.iter().copied().zip(counts.iter().map(count)).collect();

            let (found, now) = (replies.record::<Epoch>(epoch), now_ms());
            let mut next = judge(found, &held, now);
            let lost_at = next.lost_at();
            if lost_at.is_some() && (accept || next.has_lapsed(continuity.on_loss, now)) {
                next.origin = Origin::AcceptedLoss;
            }

            // What was read may be a deposed primary's, so the verdict stands only if it is written
            // where all that it rests on is still true.
            let as_read = |slot| replies.value(slot).cloned().map_or(Test::Absent, Test::Equals);
            let mut tests = vec![(self.epoch_key(), as_read(epoch))];
            let short = held.iter().zip(&counts).filter(|((mark, count), _)| *count < mark.writes);
            tests.extend(short.map(|((mark, _), slot)| (self.count_key(mark), as_read(*slot))));
            let kept = replies.value(epoch).filter(|_| found == Some(next)).cloned();
            let stored = kept.clone().unwrap_or_else(|| encode(&next));
            let mark = Mark { writer: continuity.writer.clone(), ..Mark::of_epoch(next.id) };
            let mut write = Batch::durable();
            let (guards, count) = write.when(tests, |write| {
                if kept.is_none() {
                    // A store that is full lets a batch through if it begins by deleting.
                    write.add(self.epoch_key(), Op::Delete);
                    write.add(self.epoch_key(), Op::set(stored.clone(), LIFE));
                }
                self.count_write(write, &mark)
            });
            let written = self.run(write).await?;
            if guards.iter().all(|guard| written.passed(*guard)) {
                let standing = Standing { epoch: Some(next.id), lost_at: next.lost_at() };
                let mut known = continuity.known.lock();
                continuity
                    .standing
                    .send_if_modified(|was| std::mem::replace(was, standing) != *was);
                known.others.drain(..others.len());
                let before = known.own.as_ref().filter(|own| own.1.epoch == next.id);
                let writes = written.number(count).max(before.map(|own| own.1.writes));
                known.own = Some((stored, Mark { writes: writes.unwrap_or(0), ..mark }));
                return Ok(lost_at);
            }
        }
        Err(unsettled())
    }

    /// Returns where the new count will be.
    fn count_write(&self, batch: &mut Batch, mark: &Mark) -> Slot {
        // First, since a store that is full allows this, and then lets the rest through.
        batch.add(self.epoch_key(), Op::Expire { life: LIFE });
        batch.add(self.count_key(mark), Op::Count { life: LIFE });
        batch.add(self.count_key(mark), Op::Get)
    }

    fn epoch_key(&self) -> String {
        self.key("epoch", "current")
    }

    fn count_key(&self, mark: &Mark) -> String {
        self.key("epoch", &format!("{}:{}", mark.epoch, mark.writer))
    }
}

impl Epoch {
    fn has_lapsed(&self, on_loss: OnLoss, now_ms: u64) -> bool {
        on_loss == OnLoss::Warn && now_ms.saturating_sub(self.id) > millis(WARNS_FOR)
    }

    fn lost_at(&self) -> Option<SystemTime> {
        // A time past the year 9999 could not be written out.
        let since = Duration::from_millis(self.id.min(1 << 47));
        (self.origin == Origin::Loss).then(|| SystemTime::UNIX_EPOCH + since)
    }
}

/// The epoch that should be stored, given the one that is, and the count that is for each mark.
fn judge(found: Option<Epoch>, held: &[(&Mark, u64)], now_ms: u64) -> Epoch {
    let shows_loss = |&(mark, count): &(&Mark, u64)| match found {
        _ if now_ms.saturating_sub(mark.at_ms) > millis(MARK_HOLDS_FOR) => false,
        Some(found) if found.id == mark.epoch => count < mark.writes,
        // A loss that was noticed covers every epoch before it.
        Some(found) if found.id > mark.epoch => found.origin == Origin::First,
        _ => true,
    };
    let ids = held.iter().map(|(mark, _)| mark.epoch).chain(found.map(|found| found.id));
    let id = ids.map(|id| id.saturating_add(1)).fold(now_ms, u64::max);
    match held.iter().any(shows_loss) {
        true => Epoch { id, origin: Origin::Loss },
        false => found.unwrap_or(Epoch { id, origin: Origin::First }),
    }
}

fn unsettled() -> StoreError {
    StoreError::unsent("the agent's epoch in Redis keeps changing")
}

#[cfg(test)]
mod tests {
    use super::{Origin::*, *};

    const NOW: u64 = 100 * 24 * 3600 * 1000;

    /// For a mark of ten writes in epoch 5, of which Redis has `count`.
    fn verdict(found: Option<(u64, Origin)>, count: u64, age: Duration) -> (u64, Origin) {
        let mark = Mark { epoch: 5, writer: "a".into(), writes: 10, at_ms: NOW - millis(age) };
        let next = judge(found.map(|(id, origin)| Epoch { id, origin }), &[(&mark, count)], NOW);
        (next.id, next.origin)
    }

    #[test]
    fn a_store_that_was_emptied_or_set_back_has_lost_data() {
        for (found, count) in [
            (None, 0),
            (Some((5, First)), 9),
            (Some((5, AcceptedLoss)), 9),
            (Some((4, AcceptedLoss)), 0),
            // Begun in the empty store by a replica that knew no better.
            (Some((6, First)), 0),
        ] {
            assert_eq!(verdict(found, count, DAY), (NOW, Loss), "{found:?}");
        }
    }

    #[test]
    fn a_loss_is_noticed_once() {
        for found in [(6, Loss), (6, AcceptedLoss)] {
            assert_eq!(verdict(Some(found), 0, DAY), found);
        }
    }

    #[test]
    fn a_first_install_long_idleness_and_a_write_in_doubt_are_no_loss() {
        assert_eq!(judge(None, &[], NOW), Epoch { id: NOW, origin: First });
        assert_eq!(verdict(None, 0, LIFE), (NOW, First));
        assert_eq!(verdict(Some((5, First)), 11, DAY), (5, First));
    }

    #[test]
    fn only_a_warning_ends_by_itself() {
        let loss = Epoch { id: NOW, origin: Loss };
        let lapsed = |on_loss, after| loss.has_lapsed(on_loss, NOW + millis(after));
        assert!(!lapsed(OnLoss::Warn, DAY / 2) && lapsed(OnLoss::Warn, 2 * DAY));
        assert!(!lapsed(OnLoss::Refuse, LIFE));
    }

    #[test]
    fn epochs_rise_whatever_the_clock_says() {
        let ahead = Mark { at_ms: NOW + 9, ..Mark::of_epoch(NOW + 9) };
        assert_eq!(judge(None, &[(&ahead, 0)], NOW), Epoch { id: NOW + 10, origin: Loss });
    }
}
