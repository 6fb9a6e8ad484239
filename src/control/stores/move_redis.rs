//! Moves the mesh to another Redis with every record, while calls go on.
//!
//! The keys are copied, and then those that changed meanwhile. The agents are shut out of the old
//! Redis before the last changes are copied, and hear of the new one only after. So at no moment do
//! two stores admit calls, and keyed calls wait only for that last step.

use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use tokio::time::{Instant, sleep};

use super::{NO_REDIS, Operator, copy_accounts, reach};
use crate::{
    control::{
        issuer::{POLL, RedisAdmin, USER_PREFIX},
        moves::{Move, Moves, Place},
        sidecars::Sidecars,
    },
    identity::random_secret,
    protocol::unix_seconds,
    store::{KEYS_PAGE, Keyspace, Scan, StoredKey, now_ms},
};

/// If this command dies, the issuer lets the agents back in after this long.
const CLOSED_FOR: Duration = Duration::from_secs(30);
/// The move is given up past this. The rest is for the last write, and for clocks that differ.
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
        let trust = sidecars.follow(secrets).await?.0.trust;
        let from = self.finder.in_use(&trust).await?.redis.context(NO_REDIS)?;
        ensure!(!from.closed, "another move is under way, or has just died: try again shortly");
        let target = self.finder.redis(to.clone(), &trust).await?;
        let target = target.context("give --secret, with the login of its administrator")?;
        reach(&target).await?;

        let moved = Some(Move::after(trust.moves.redis.clone(), &from.place.address, to.clone()));
        let change = async |expected: Option<u64>, redis: &Option<Move>, until: Option<u64>| {
            let step = |Moves { redis: was, redis_closed_until, .. }: &mut Moves| {
                let unchanged = *was == trust.moves.redis && *redis_closed_until == expected;
                ensure!(unchanged, "somebody else is moving Redis");
                (*was, *redis_closed_until) = (redis.clone(), until);
                Ok(())
            };
            secrets.update(|now| step(&mut now.moves)).await
        };
        let mut left = None;
        if from.place.address == to.address {
            // An earlier run got this far.
        } else if records == Records::Abandon {
            change(trust.moves.redis_closed_until, &moved, None).await?;
        } else {
            let mut copy = Transfer::begin(&from, &target, records).await?;
            say(&format!("2/3 copy: {} keys", copy.everything().await?));
            let (began, until) = (Instant::now(), unix_seconds(SystemTime::now() + CLOSED_FOR));
            change(trust.moves.redis_closed_until, &trust.moves.redis, Some(until)).await?;
            let switch = async {
                let shut_out = copy.finish().await?;
                ensure!(began.elapsed() < MUST_END_IN, "the last changes took too long to copy");
                change(Some(until), &moved, None).await.map(|()| shut_out.elapsed())
            };
            match switch.await {
                Ok(pause) => say(&format!("    the last step took {} ms", pause.as_millis())),
                Err(error) => {
                    // Should this fail too, the time runs out.
                    let _ = change(Some(until), &trust.moves.redis, None).await;
                    return Err(error.context("the move was given up: run it again"));
                }
            }
            left = Some(copy.from);
        }
        say(&format!("3/3 switch: Redis is at {}", to.address));
        let count = sidecars.follow(secrets).await?.1;
        if let Some(left) = &mut left {
            let written = written_since(left).await.unwrap_or(0);
            ensure!(
                written == 0,
                "the move is made, but {written} keys were written to the old Redis after it, so their calls may run again if resent: look for a client with a login of its own"
            );
        }
        say(&format!("done: confirmed by {count} of {count} sidecars"));
        Ok(())
    }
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
