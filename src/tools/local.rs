//! Questions to a running sidecar, on its local port.

use std::path::Path;

use anyhow::anyhow;
use http::Method;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

use super::{Client, Exit, Failure, Trust};
use crate::{
    config,
    doctor::{self, Finding, Report},
    protocol::AgentName,
    sidecar::Drained,
};

pub struct Local {
    pub(super) client: Client,
}

/// Entries stay JSON, so that `--json` passes on the fields of a newer sidecar.
#[derive(Serialize, Deserialize)]
pub struct Catalogue {
    pub namespace: String,
    pub agents: Vec<Value>,
}

impl Local {
    pub fn at(url: &Url) -> Result<Self, Failure> {
        let remedy = "start a sidecar, or name one with --url, --config or AGENT_REACH_URL";
        Ok(Self { client: Client::new(url, Trust::System, remedy)? })
    }

    /// One agent, or all that pass the catalogue's `filters`.
    pub async fn agents(
        &self,
        agent: Option<&str>,
        filters: &[(&str, &str)],
    ) -> Result<Catalogue, Failure> {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(filters).finish();
        let Some(agent) = agent else {
            return self.client.json(&format!("/v1/agents?{query}")).await;
        };
        let entry: Value =
            self.client.json(&format!("/v1/agents/{}?{query}", route_name(agent)?)).await?;
        let namespace = entry["namespace"].as_str().unwrap_or_default().to_owned();
        Ok(Catalogue { namespace, agents: vec![entry] })
    }

    /// Returns when the drain has ended.
    pub async fn drain(&self) -> Result<Drained, Failure> {
        let answer = self.client.send(self.client.request(Method::POST, "/v1/drain?wait")).await?;
        self.client.read_json(answer).await
    }

    pub async fn accept_loss(&self) -> Result<Value, Failure> {
        let request = self.client.request(Method::POST, "/v1/store/accept-loss");
        self.client.read_json(self.client.send(request).await?).await
    }

    /// The sidecar's own examination. One that does not run is examined here instead, from its
    /// settings: those in `file`, or in the variables of its container.
    pub async fn doctor(&self, file: Option<&Path>) -> anyhow::Result<Report> {
        let away = match self.client.json("/v1/doctor").await {
            Err(failure) if failure.exit == Exit::Unreachable => failure,
            answered => return Ok(answered?),
        };
        let settings = config::load_settings(file).map_err(|_| anyhow!(away))?;
        let absent = Finding::fail(
            "sidecar",
            format!("no sidecar answers at {}", self.client.origin()),
            "mend any failure below, then start it with `reach sidecar` and read its log",
        );
        doctor::examine_settings(&settings, absent).await
    }
}

/// Takes `<namespace>/<id>` too, since that is how every listing shows an agent.
pub(super) fn route_name(agent: &str) -> Result<String, Failure> {
    let agent = agent.trim().to_ascii_lowercase();
    let name = match agent.contains('/') {
        true => agent.parse().map(|name: AgentName| name.route()),
        false => AgentName::from_route(&agent, "default").map(|_| agent),
    };
    name.map_err(|fault| Exit::Usage.because(fault))
}
