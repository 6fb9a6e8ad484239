//! Keeping a multiplexer's view of the primary current, at no cost while it is idle and without
//! making a busy one stop for the Sentinels or the cluster's nodes.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use tokio::{task::JoinHandle, time::Instant};

use super::{cluster::Nodes, dial::Dialer, sentinel::Sentinels, topology::Topology};

/// How often a busy multiplexer asks again. Sentinels themselves ping once a second.
const REFRESH: Duration = Duration::from_secs(1);

/// Asks whoever knows the topology, over connections that it keeps.
#[derive(Default)]
pub struct Finder {
    sentinels: Sentinels,
    nodes: Nodes,
}

impl Finder {
    /// `doubt` says that the last answer may have been wrong.
    pub async fn ask(
        &mut self,
        dialer: &Dialer,
        slot: u16,
        doubt: bool,
        patience: Duration,
    ) -> anyhow::Result<Topology> {
        if dialer.uses_sentinel() {
            self.sentinels.ask(dialer, patience).await
        } else if dialer.uses_cluster() {
            self.nodes.ask(dialer, slot, doubt, patience).await
        } else {
            Ok(Topology::named(dialer))
        }
    }
}

impl Topology {
    /// Of a server that is used as if it were alone.
    fn named(dialer: &Dialer) -> Self {
        let (primary, acks) = (dialer.named[0].addr().clone(), dialer.settings.replicas);
        Self { primary, replicas: vec![], acks: acks.unwrap_or(0) }
    }
}

/// How old a view may be before a batch waits for a new one.
#[derive(Clone, Copy)]
pub enum Need {
    /// Something has failed, and the primary may have moved.
    Fresh,
    /// For a durable batch, whose safety rests on the count of replicas.
    Recent,
    Any,
}

pub struct Locator {
    dialer: Arc<Dialer>,
    slot: u16,
    known: Option<(Topology, Instant)>,
    finder: Finder,
    question: Option<JoinHandle<(Finder, anyhow::Result<Topology>, Instant)>>,
}

impl Locator {
    pub fn new(dialer: Arc<Dialer>, slot: u16) -> Self {
        Self { dialer, slot, known: None, finder: Finder::default(), question: None }
    }

    /// While nobody answers, the last view stands. Safe to cancel.
    pub async fn topology(&mut self, need: Need) -> anyhow::Result<Topology> {
        if !self.dialer.has_failover() {
            return Ok(Topology::named(&self.dialer));
        }
        let oldest = match need {
            Need::Fresh => REFRESH / 10,
            Need::Recent => REFRESH * 3,
            Need::Any => Duration::MAX,
        };
        if self.question.as_ref().is_some_and(JoinHandle::is_finished) {
            self.hear().await?;
        }
        if self.is_older_than(oldest) {
            self.ask(matches!(need, Need::Fresh));
            self.hear().await?;
        } else if self.is_older_than(REFRESH) {
            self.ask(false);
        }
        self.known.as_ref().map(|(topology, _)| topology.clone()).context("no primary is known")
    }

    fn is_older_than(&self, age: Duration) -> bool {
        self.known.as_ref().is_none_or(|(_, heard)| heard.elapsed() > age)
    }

    fn ask(&mut self, doubt: bool) {
        if self.question.is_none() {
            let (mut finder, dialer, slot) =
                (std::mem::take(&mut self.finder), self.dialer.clone(), self.slot);
            self.question = Some(tokio::spawn(async move {
                // Half the time, so that a silent server leaves some for dialling the primary.
                let answer = finder.ask(&dialer, slot, doubt, dialer.settings.timeout / 2).await;
                (finder, answer, Instant::now())
            }));
        }
    }

    async fn hear(&mut self) -> anyhow::Result<()> {
        let Some(question) = &mut self.question else { return Ok(()) };
        let answer = question.await;
        self.question = None;
        let (finder, answer, heard) = answer?;
        self.finder = finder;
        let topology =
            answer.or_else(|error| self.known.take().map(|known| known.0).ok_or(error))?;
        self.known = Some((topology, heard));
        Ok(())
    }
}
