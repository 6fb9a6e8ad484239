//! Keeping a multiplexer's view of the primary current, at no cost while it is idle and without making a
//! busy one stop for the Sentinels.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{task::JoinHandle, time::Instant};

use super::{
    dial::Dialer,
    sentinel::{Sentinels, Topology},
};

/// How often a busy multiplexer asks again. Sentinels themselves ping once a second.
const REFRESH: Duration = Duration::from_secs(1);

/// How old a view may be before a batch waits for a new one.
#[derive(Clone, Copy)]
pub enum Need {
    /// Something has failed, and the primary may have moved.
    Fresh,
    /// For a claim, whose safety rests on the count of replicas.
    Recent,
    Any,
}

pub struct Locator {
    dialer: Arc<Dialer>,
    known: Option<(Topology, Instant)>,
    sentinels: Sentinels,
    question: Option<JoinHandle<(Sentinels, anyhow::Result<Topology>, Instant)>>,
}

impl Locator {
    pub fn new(dialer: Arc<Dialer>) -> Self {
        Self { dialer, known: None, sentinels: Sentinels::default(), question: None }
    }

    /// While no Sentinel answers, the last view stands. Safe to cancel.
    pub async fn topology(&mut self, need: Need) -> anyhow::Result<&Topology> {
        let oldest = match need {
            Need::Fresh => REFRESH / 10,
            Need::Recent => REFRESH * 3,
            Need::Any => Duration::MAX,
        };
        if self.question.as_ref().is_some_and(JoinHandle::is_finished) {
            self.hear().await?;
        }
        if self.is_older_than(oldest) {
            self.ask();
            self.hear().await?;
        } else if self.dialer.uses_sentinel() && self.is_older_than(REFRESH) {
            self.ask();
        }
        self.known.as_ref().map(|(topology, _)| topology).context("no primary is known")
    }

    fn is_older_than(&self, age: Duration) -> bool {
        let changes = self.dialer.uses_sentinel();
        self.known.as_ref().is_none_or(|(_, heard)| changes && heard.elapsed() > age)
    }

    fn ask(&mut self) {
        if self.question.is_none() {
            let (mut sentinels, dialer) =
                (std::mem::take(&mut self.sentinels), self.dialer.clone());
            self.question = Some(tokio::spawn(async move {
                // Half the time, so that a silent Sentinel leaves some for dialling the primary.
                let answer = sentinels.ask(&dialer, dialer.settings.timeout / 2).await;
                (sentinels, answer, Instant::now())
            }));
        }
    }

    async fn hear(&mut self) -> anyhow::Result<()> {
        let Some(question) = &mut self.question else { return Ok(()) };
        let answer = question.await;
        self.question = None;
        let (sentinels, answer, heard) = answer?;
        self.sentinels = sentinels;
        let topology =
            answer.or_else(|error| self.known.take().map(|known| known.0).ok_or(error))?;
        self.known = Some((topology, heard));
        Ok(())
    }
}
