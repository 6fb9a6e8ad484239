//! Questions to a running sidecar, on its local port.

use std::path::Path;

use anyhow::anyhow;
use http::Method;
use percent_encoding::utf8_percent_encode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::process::Child;
use url::Url;

use super::{Client, Exit, Failure, Trust};
use crate::{
    config,
    doctor::{self, Finding, Report},
    protocol::{
        AgentName, ContextId, restriction,
        stateful::{CALLS_ROUTE, CallList, ESCAPED},
        stop,
    },
    sidecar::Drained,
};

pub struct Local {
    pub(super) client: Client,
    /// The process that forwards the port, which ends with this.
    _forwarder: Option<Box<Child>>,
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
        Ok(Self { client: Client::new(url, Trust::System, remedy)?, _forwarder: None })
    }

    pub(super) fn forwarded(url: &Url, forwarder: Child) -> Result<Self, Failure> {
        let client = Client::new(url, Trust::System, "see the log of the pod's sidecar")?;
        Ok(Self { client, _forwarder: Some(Box::new(forwarder)) })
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

    /// The keyed calls to `agent` that are in `state`.
    pub async fn calls(&self, agent: &str, state: &str) -> Result<CallList, Failure> {
        self.client.json(&format!("{CALLS_ROUTE}{}?state={state}", route_name(agent)?)).await
    }

    /// Settles a call with whether it `ran`, or without that cancels it.
    pub async fn end_call(
        &self,
        agent: &str,
        id: &str,
        ran: Option<bool>,
    ) -> Result<Value, Failure> {
        let call =
            format!("{CALLS_ROUTE}{}/{}", route_name(agent)?, utf8_percent_encode(id, ESCAPED));
        let request = match ran {
            Some(ran) => self
                .client
                .request(Method::POST, &format!("{call}/settle"))
                .json(&json!({"ran": ran})),
            None => self.client.request(Method::DELETE, &call),
        };
        self.client.read_json(self.client.send(request).await?).await
    }

    pub async fn stop(&self, context: ContextId) -> Result<Value, Failure> {
        let request = self.client.request(Method::POST, &format!("{}{context}/stop", stop::ROUTE));
        self.client.read_json(self.client.send(request).await?).await
    }

    /// Returns when the drain has ended.
    pub async fn drain(&self) -> Result<Drained, Failure> {
        let answer = self.client.send(self.client.request(Method::POST, "/v1/drain?wait")).await?;
        self.client.read_json(answer).await
    }

    /// Returns when any drain has ended, and the sidecar takes calls again.
    pub async fn resume(&self) -> Result<Value, Failure> {
        let answer = self.client.send(self.client.request(Method::DELETE, "/v1/drain")).await?;
        self.client.read_json(answer).await
    }

    pub async fn restrictions(&self) -> Result<Value, Failure> {
        self.client.json(restriction::ROUTE).await
    }

    /// With nothing `asked`, lifts the caller's restriction.
    pub async fn restrict(&self, caller: &str, asked: Option<Value>) -> Result<Value, Failure> {
        let route = format!("{}/{}", restriction::ROUTE, route_name(caller)?);
        let request = match asked {
            Some(asked) => self.client.request(Method::PUT, &route).json(&asked),
            None => self.client.request(Method::DELETE, &route),
        };
        self.client.read_json(self.client.send(request).await?).await
    }

    pub(super) async fn examination(&self) -> Result<Report, Failure> {
        self.client.json("/v1/doctor").await
    }

    pub async fn accept_loss(&self) -> Result<Value, Failure> {
        let request = self.client.request(Method::POST, "/v1/store/accept-loss");
        self.client.read_json(self.client.send(request).await?).await
    }

    /// The sidecar's own examination. One that does not run is examined here instead, from its
    /// settings: those in `file`, or in the variables of its container.
    pub async fn doctor(&self, file: Option<&Path>) -> anyhow::Result<Report> {
        let away = match self.examination().await {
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

/// Whether `given`, which may leave the namespace out, names the agent `<namespace>/<id>`.
pub fn is_named(agent: &str, given: &str) -> bool {
    let (given, Ok(agent)) = (given.trim().to_ascii_lowercase(), agent.parse::<AgentName>()) else {
        return false;
    };
    [agent.as_str(), &agent.route(), agent.id()].contains(&given.as_str())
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
