//! Noticing that Redis has lost its data.

use super::{
    Store, StoreError,
    batch::{Batch, Replies},
};

impl Store {
    /// Runs the batch that admits a call. Every `keyed` call must come through here.
    pub(super) async fn run_admission(
        &self,
        batch: Batch,
        _keyed: bool,
    ) -> Result<Replies, StoreError> {
        self.run(batch).await
    }
}
