//! The console's view of the store: every agent's counts, calls and replay records, and no writing.

use std::{collections::BTreeSet, ops::RangeInclusive, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Report, Store, StoreError, Usage,
    batch::{Backend, Batch, Op},
    decode,
    format::EDGE_KEYS,
    key_prefix,
    redis::Shards,
    transcript::TranscribedTurn,
};
use crate::{
    config::{RedisLogin, StoreSettings},
    protocol::{AgentName, SessionId},
    telemetry::CallRecord,
};

/// Keys looked at in one step of a scan: few enough that no keyed call waits long behind it.
const SCAN_STEP: usize = 2000;

pub struct Observer(Arc<dyn Backend>);

/// A session that has a replay record.
#[derive(Debug, Serialize, Deserialize)]
pub struct Recorded {
    /// Whose session it is.
    pub scope: String,
    pub session_id: String,
    #[serde(skip_deserializing, serialize_with = "humantime_serde::serialize")]
    pub last_turn_at: Option<std::time::SystemTime>,
}

impl Store {
    pub fn observer(&self) -> Observer {
        Observer(self.0.backend.clone())
    }
}

impl Observer {
    /// Never waits: Redis is dialled when it is first needed.
    pub fn of_redis(
        settings: &StoreSettings,
        login: Option<tokio::sync::watch::Receiver<RedisLogin>>,
    ) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(Shards::new(settings, login)?)))
    }

    /// One step of the search for agents that have reported, which finds those that only call and
    /// so are in no registry. The search begins and ends with a cursor of 0.
    pub async fn reporters(&self, cursor: u64) -> Result<(u64, BTreeSet<AgentName>), StoreError> {
        let mut batch = Batch::default();
        let scan = batch.add(EDGE_KEYS, Op::Scan { cursor, effort: SCAN_STEP });
        let replies = self.0.run(Arc::new(batch)).await?;
        let mut texts = replies.list(scan).iter().filter_map(|item| str::from_utf8(item).ok());
        let cursor = texts.next().and_then(|text| text.parse().ok()).unwrap_or(0);
        let owner = |key: &str| key.split(['{', '}']).nth(1)?.parse().ok();
        Ok((cursor, texts.filter_map(owner).collect()))
    }

    /// The readable reports of each period, oldest first.
    pub async fn reports(
        &self,
        agent: &AgentName,
        periods: RangeInclusive<u64>,
    ) -> Result<Vec<(u64, Vec<Report>)>, StoreError> {
        let (prefix, mut batch) = (key_prefix(agent), Batch::default());
        let ask = |period| (period, batch.add(format!("{prefix}edges:{period}"), Op::List));
        let slots: Vec<_> = periods.map(ask).collect();
        let replies = self.0.run(Arc::new(batch)).await?;
        let read = |slot| replies.list(slot).iter().filter_map(|item| decode(item)).collect();
        Ok(slots.into_iter().map(|(period, slot)| (period, read(slot))).collect())
    }

    /// An agent's latest sessions, newest first.
    pub async fn sessions(
        &self,
        agent: &AgentName,
        limit: usize,
    ) -> Result<Vec<Recorded>, StoreError> {
        let mut batch = Batch::default();
        let index = batch.add(format!("{}replay:index", key_prefix(agent)), Op::Latest { limit });
        let replies = self.0.run(Arc::new(batch)).await?;
        let read = |pair: &[bytes::Bytes]| {
            let millis = str::from_utf8(&pair[1]).ok()?.parse().ok()?;
            let at = std::time::UNIX_EPOCH.checked_add(Duration::from_millis(millis));
            // A time past the year 9999 could not be written out.
            let last_turn_at = at.filter(|_| millis < 1 << 47);
            Some(Recorded { last_turn_at, ..decode(&pair[0])? })
        };
        Ok(replies.list(index).chunks_exact(2).filter_map(read).collect())
    }

    pub async fn calls(
        &self,
        agent: &AgentName,
        ids: &[String],
    ) -> Result<Vec<CallRecord>, StoreError> {
        Store::over(self.0.clone(), agent, None).calls(ids).await
    }

    pub async fn usage(&self, agent: &AgentName) -> Result<Usage, StoreError> {
        Store::over(self.0.clone(), agent, None).usage().await
    }

    pub async fn replay(
        &self,
        agent: &AgentName,
        scope: &str,
        id: &SessionId,
    ) -> Result<Vec<TranscribedTurn>, StoreError> {
        Store::over(self.0.clone(), agent, None).replay(scope, id).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        protocol::{ContextId, MessageId},
        store::{Transcript, Turn},
        telemetry::{Records, Traffic},
    };

    #[tokio::test]
    async fn in_memory_it_finds_a_call_wherever_it_is_in_a_long_list() {
        let shop = "demo/shop".parse().unwrap();
        let store = Store::shared_memory(&shop);
        let call = |n| CallRecord { trace: format!("trace-{n}"), ..CallRecord::default() };
        let records = Records { notable: (0..2000).map(call).collect(), lone: Vec::new() };
        store.report(Report::new("0", Duration::ZERO, <_>::default()), records).await.unwrap();
        for n in [0, 1, 1199, 1200, 1999] {
            let found = store.observer().calls(&shop, &[call(n).trace]).await.unwrap();
            assert_eq!(found, [call(n)]);
        }
    }

    /// The integration tests ask the same of Redis.
    #[tokio::test]
    async fn in_memory_it_finds_reporters_and_the_latest_sessions() {
        let [caller, shop]: [AgentName; 2] =
            ["demo/caller", "demo/shop"].map(|name| name.parse().unwrap());
        let store = Store::shared_memory(&shop);
        let report = Report::new("0", Duration::ZERO, Traffic { unrecorded: 1, ..<_>::default() });
        store.for_agent(&caller).report(report, <_>::default()).await.unwrap();
        let mut batch = Batch::default();
        for id in ["a", "b", "c"] {
            let turn =
                Turn::begin(&MessageId::generate(), ContextId::generate(), "0", Duration::ZERO);
            store.keep_transcript(
                &mut batch,
                "demo/caller",
                &id.parse().unwrap(),
                turn,
                Transcript::default(),
            );
        }
        store.run(batch).await.unwrap();

        let observer = store.observer();
        assert_eq!(observer.reporters(0).await.unwrap(), (0, [caller].into()));
        let latest = observer.sessions(&shop, 2).await.unwrap();
        assert_eq!(latest.iter().map(|one| &*one.session_id).collect::<Vec<_>>(), ["c", "b"]);
        assert!(latest[0].last_turn_at.is_some());
    }
}
