//! Small facts that an agent's replicas share, such as which instance owns a task.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Store, StoreError,
    batch::{Batch, Op, Test},
    digest, encode, idempotency,
};
use crate::protocol::ContextId;

#[derive(Serialize, Deserialize)]
struct Note {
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
        let note = encode(&Note { value: value.to_owned() });
        batch.add(self.key("note", &digest(name)), Op::cache(note, life));
        self.run(batch).await.map(drop)
    }

    pub async fn affinity(&self, name: &[&str]) -> Result<Option<String>, StoreError> {
        let mut batch = Batch::default();
        let note = batch.add(self.key("note", &digest(name)), Op::Get);
        Ok(self.run(batch).await?.record::<Note>(note).map(|note| note.value))
    }

    /// Reads a note, and keeps it for `life` from now.
    pub async fn renew_affinity(
        &self,
        name: &[&str],
        life: Duration,
    ) -> Result<Option<String>, StoreError> {
        let (key, mut batch) = (self.key("note", &digest(name)), Batch::default());
        batch.add(&key, Op::Expire { life });
        let note = batch.add(key, Op::Get);
        Ok(self.run(batch).await?.record::<Note>(note).map(|note| note.value))
    }

    /// Notes `value` for as long as a claim lasts, unless the note exists. Gives what it then says.
    pub async fn bind_affinity(&self, name: &[&str], value: &str) -> Result<String, StoreError> {
        let (key, mut batch) = (self.key("note", &digest(name)), Batch::durable());
        let note = Op::set(encode(&Note { value: value.to_owned() }), idempotency::CLAIM_LIFE);
        batch.when([(key.clone(), Test::Absent)], |batch| batch.add(&key, note));
        let note = batch.add(key, Op::Get);
        let note = self.run(batch).await?.record::<Note>(note);
        note.map(|note| note.value).ok_or_else(|| StoreError::unsent("a note cannot be read"))
    }

    /// A plan that cannot be noted is not refused: the `execute` after it will be.
    pub async fn record_plan(&self, context: ContextId) {
        let _ =
            self.set_affinity(&["plan", &context.to_string()], "", idempotency::CLAIM_LIFE).await;
    }

    pub async fn has_plan(&self, context: ContextId) -> Result<bool, StoreError> {
        Ok(self.affinity(&["plan", &context.to_string()]).await?.is_some())
    }
}
