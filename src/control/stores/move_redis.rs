//! Moves the mesh to another Redis with every record, while calls go on.
//!
//! The keys are copied, and then those that changed meanwhile. The agents are shut out of the old
//! Redis before the last changes are copied, and hear of the new one only after. So at no moment do
//! two stores admit calls, and keyed calls wait only for that last step.

use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use tokio::time::{Instant, sleep, timeout_at};

use super::{NO_REDIS, Operator, copy_accounts, lock::Lock, reach};
use crate::{
    control::{
        issuer::{POLL, RedisAdmin, USER_PREFIX},
        moves::{Move, Place},
        sidecars::Sidecars,
    },
    identity::random_secret,
    protocol::{now_ms, unix_seconds},
    store::{KEYS_PAGE, Keyspace, Scan, StoredKey},
};

/// If this command dies, the issuer lets the agents back in after this long.
const CLOSED_FOR: Duration = Duration::from_secs(30);
/// The move is given up past this, so that it never shuts out agents who have been let back in.
const MUST_END_IN: Duration = Duration::from_secs(20);
/// Time for every replica of the issuer to learn that it must leave the accounts alone.
const NOTICE: Duration = POLL.saturating_mul(3);
const CATCH_UP_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum Records {
    Copy,
    /// After deleting the mesh's keys that the new Redis has.
    Overwrite,
    /// The Redis in use is not asked for anything.
    Abandon,
}

impl Operator {
    pub async fn move_redis(
        &self,
        to: Place,
        records: Records,
        sidecars: &Sidecars,
        say: impl Fn(&str),
    ) -> anyhow::Result<()> {
        let secrets = &self.finder.secrets;
        say("1/3 check: every sidecar can follow a move, and the new Redis takes its login");
        sidecars.follow(secrets).await?;
        let mut left = Lock::hold(secrets, async |lock| {
            let trust = secrets.read().await?.trust;
            let from = self.finder.in_use(&trust).await?.redis.context(NO_REDIS)?;
            let target = self.finder.redis(to.clone(), &trust).await?;
            let target = target.context("give --secret, with the login of its administrator")?;
            reach(&target).await?;
            if from.place.address == to.address {
                // An earlier run got this far.
                return Ok(None);
            }
            let moved = Move::after(trust.moves.redis, &from.place.address, to.clone());
            if records == Records::Abandon {
                return switch(lock, &moved, None).await.map(|()| None);
            }
            ensure!(!from.closed, "an earlier move has just died: try again shortly");
            let mut copy = Transfer::begin(&from, &target, records).await?;
            say(&format!("2/3 copy: {} keys", copy.everything().await?));
            let pause = copy.hand_over(lock, &moved).await;
            let pause = pause.context("the move was given up: run it again")?;
            say(&format!("    the last step took {} ms", pause.as_millis()));
            Ok(Some(copy.from))
        })
        .await?;
        say(&format!("3/3 switch: Redis is at {}", to.address));
        let count = sidecars.follow(secrets).await?.1;
        if let Some(left) = &mut left {
            let written = written_since(left).await.context(
                "the move is made, but the old Redis could not be checked for writes after it",
            )?;
            ensure!(
                written == 0,
                "the move is made, but {written} keys were written to the old Redis after it, so their calls may run again if resent: look for a client with a login of its own"
            );
        }
        say(&format!("done: confirmed by {count} of {count} sidecars"));
        Ok(())
    }
}

/// With `closed_until`, it fails if the issuer has let the agents back in since they were shut out.
async fn switch(lock: &Lock<'_>, moved: &Move, closed_until: Option<u64>) -> anyhow::Result<()> {
    let switched = lock.change(|moves| {
        let is_closed = closed_until.is_none() || moves.redis_closed_until == closed_until;
        ensure!(is_closed, "the switch came too late: the agents are back in the old Redis");
        (moves.redis, moves.redis_closed_until) = (Some(moved.clone()), None);
        Ok(())
    });
    switched.await
}

async fn close_until(lock: &Lock<'_>, until: u64) -> anyhow::Result<()> {
    let closed = lock.change(|moves| {
        moves.redis_closed_until = Some(until);
        Ok(())
    });
    closed.await
}

struct Transfer {
    from: Keyspace,
    to: Keyspace,
}

impl Transfer {
    async fn begin(from: &RedisAdmin, to: &RedisAdmin, records: Records) -> anyhow::Result<Self> {
        ensure!(
            !from.place.shared_login,
            "sidecars share the administrator's login, so they cannot be shut out of the Redis in use: stop the callers, then use `reach stores backup`, --abandon and `reach stores restore`"
        );
        let mut transfer = Self { from: from.keyspace().await?, to: to.keyspace().await? };
        transfer.check_apart().await?;
        let mut scan = Scan::default();
        while let Some(keys) = transfer.to.scan(&mut scan).await? {
            ensure!(
                keys.is_empty() || records == Records::Overwrite,
                "the new Redis has keys of a mesh: if they are left from an earlier move, add --overwrite"
            );
            transfer
                .to
                .write(&Vec::from_iter(keys.into_iter().map(StoredKey::absent)), true)
                .await?;
        }
        copy_accounts(from, to).await?;
        transfer.from.track().await?;
        Ok(transfer)
    }

    /// One Redis under two names would be emptied.
    async fn check_apart(&mut self) -> anyhow::Result<()> {
        let key = format!("agent-reach:{{move}}:{}", random_secret()?);
        let (kind, expires_ms) = ("string".to_owned(), Some(now_ms() + 60_000));
        let probe = StoredKey { key: key.clone(), kind, expires_ms, items: vec![vec![]] };
        self.to.write(&[probe], true).await?;
        let seen = self.from.read(std::slice::from_ref(&key)).await?;
        self.to.write(&[StoredKey::absent(key)], true).await?;
        ensure!(!seen.iter().any(StoredKey::exists), "that is the Redis in use, by another name");
        Ok(())
    }

    async fn everything(&mut self) -> anyhow::Result<u64> {
        let (mut scan, mut count) = (Scan::default(), 0);
        while let Some(keys) = self.from.scan(&mut scan).await? {
            count += self.to.write(&self.from.read(&keys).await?, true).await?;
        }
        self.catch_up().await?;
        Ok(count)
    }

    async fn catch_up(&mut self) -> anyhow::Result<()> {
        for keys in self.from.changed().await?.chunks(KEYS_PAGE) {
            self.to.write(&self.from.read(keys).await?, true).await?;
        }
        Ok(())
    }

    /// Gives the time for which the agents were shut out.
    async fn hand_over(&mut self, lock: &Lock<'_>, moved: &Move) -> anyhow::Result<Duration> {
        let (began, until) = (Instant::now(), unix_seconds(SystemTime::now() + CLOSED_FOR));
        let steps = async {
            close_until(lock, until).await?;
            let finished = timeout_at(began + MUST_END_IN, self.finish()).await;
            let shut_out = finished.context("the last changes took too long to copy")??;
            switch(lock, moved, Some(until)).await.map(|()| shut_out.elapsed())
        };
        let outcome = steps.await;
        if outcome.is_err() {
            // Not cleared from here: the issuer that clears it has seen it, and so mends the accounts.
            let _ = close_until(lock, 0).await;
        }
        outcome
    }

    /// Gives the time at which the agents were shut out.
    async fn finish(&mut self) -> anyhow::Result<Instant> {
        let told = Instant::now();
        while told.elapsed() < NOTICE {
            sleep(CATCH_UP_EVERY).await;
            self.catch_up().await?;
        }
        let shut_out = Instant::now();
        self.from.shut_out(USER_PREFIX).await?;
        self.catch_up().await?;
        tokio::try_join!(self.from.confirm(), self.to.confirm())?;
        Ok(shut_out)
    }
}

/// A key that has merely expired is reported as changed too.
async fn written_since(left: &mut Keyspace) -> anyhow::Result<usize> {
    let mut written = 0;
    for keys in left.changed().await?.chunks(KEYS_PAGE) {
        written += left.read(keys).await?.iter().filter(|key| key.exists()).count();
    }
    Ok(written)
}
