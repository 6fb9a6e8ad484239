//! Affinity entries: what an agent's replicas agree on about where a session, a task or a message
//! id belongs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Store, StoreError,
    batch::{Batch, Op, Replies, Test},
    digest, encode,
};
use crate::protocol::ContextId;

/// The stored names of a task's replica and of its subject.
const OWNER: &str = "a2a-owner";
const HOLDER: &str = "a2a-holder";

#[derive(Serialize, Deserialize)]
struct Entry {
    value: String,
}

impl Store {
    /// Remembers `value` for the agent's replicas. `name` may hold any text.
    pub async fn set_affinity(
        &self,
        name: &[&str],
        value: &str,
        life: Duration,
    ) -> Result<(), StoreError> {
        let mut batch = Batch::default();
        let entry = encode(&Entry { value: value.to_owned() });
        batch.add(self.affinity_key(name), Op::cache(entry, life));
        self.run(batch).await.map(drop)
    }

    pub async fn affinity(&self, name: &[&str]) -> Result<Option<String>, StoreError> {
        let mut batch = Batch::default();
        let entry = batch.add(self.affinity_key(name), Op::Get);
        Ok(self.run(batch).await?.record::<Entry>(entry).map(|entry| entry.value))
    }

    /// Reads an entry, and keeps it for `life` from now.
    pub async fn renew_affinity(
        &self,
        name: &[&str],
        life: Duration,
    ) -> Result<Option<String>, StoreError> {
        let (key, mut batch) = (self.affinity_key(name), Batch::default());
        batch.add(&key, Op::Expire { life });
        let entry = batch.add(key, Op::Get);
        Ok(self.run(batch).await?.record::<Entry>(entry).map(|entry| entry.value))
    }

    /// Keeps `value` for `life`, unless the entry exists. Gives what it then says.
    pub async fn bind_affinity(
        &self,
        name: &[&str],
        value: &str,
        life: Duration,
    ) -> Result<String, StoreError> {
        let (key, mut batch) = (self.affinity_key(name), Batch::durable());
        let entry = Op::set(encode(&Entry { value: value.to_owned() }), life);
        batch.when([(key.clone(), Test::Absent)], |batch| batch.add(&key, entry));
        let entry = batch.add(key, Op::Get);
        let entry = self.run(batch).await?.record::<Entry>(entry);
        entry
            .map(|entry| entry.value)
            .ok_or_else(|| StoreError::unsent("an affinity entry cannot be read"))
    }

    /// Records the instance that has these tasks or conversations, and the subject that holds them.
    pub async fn set_owner(
        &self,
        keys: impl Iterator<Item = &String>,
        instance: &str,
        holder: Option<&str>,
    ) -> Result<(), StoreError> {
        let mut batch = Batch::default();
        for key in keys {
            for (kind, value) in
                holder.map(|holder| (HOLDER, holder)).into_iter().chain([(OWNER, instance)])
            {
                let entry = encode(&Entry { value: value.to_owned() });
                batch.add(
                    self.affinity_key(&[kind, key]),
                    Op::cache(entry, self.0.settings.keep.tasks),
                );
            }
        }
        self.run_if_any(batch).await.map(drop)
    }

    pub async fn owner(&self, key: &str) -> Result<Option<String>, StoreError> {
        self.affinity(&[OWNER, key]).await
    }

    /// The subject that holds each of these, which it then does for longer.
    pub async fn holders(
        &self,
        keys: impl Iterator<Item = &String>,
    ) -> Result<Vec<Option<String>>, StoreError> {
        let mut batch = Batch::default();
        let read = |key: &String| {
            let key = self.affinity_key(&[HOLDER, key]);
            batch.add(&key, Op::Expire { life: self.0.settings.keep.tasks });
            batch.add(key, Op::Get)
        };
        let slots: Vec<_> = keys.map(read).collect();
        let replies = self.run_if_any(batch).await?;
        Ok(slots.into_iter().map(|slot| Some(replies.record::<Entry>(slot)?.value)).collect())
    }

    pub(super) async fn run_if_any(&self, batch: Batch) -> Result<Replies, StoreError> {
        if batch.steps.is_empty() { Ok(Replies(Vec::new())) } else { self.run(batch).await }
    }

    fn affinity_key(&self, name: &[&str]) -> String {
        self.key("note", &digest(name))
    }

    /// A plan that cannot be recorded is not refused: the `execute` after it will be.
    pub async fn record_plan(&self, context: ContextId) {
        let life = self.0.settings.keep.contexts;
        let _ = self.set_affinity(&["plan", &context.to_string()], "", life).await;
    }

    pub async fn has_plan(&self, context: ContextId) -> Result<bool, StoreError> {
        Ok(self.affinity(&["plan", &context.to_string()]).await?.is_some())
    }
}
