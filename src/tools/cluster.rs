//! A mesh on Kubernetes, from an operator's machine. It goes through `kubectl`, and so has that
//! user's login and rights. A sidecar's local port is reached by forwarding it.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, anyhow};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    time::timeout,
};

use super::{Exit, Failure, Local, local::is_named, parse_url};
use crate::{
    config::ListenSettings,
    protocol::{CONTAINER, INJECTED},
};

const CONTROL: &str = "app.kubernetes.io/part-of=agent-reach,app.kubernetes.io/component=control";

const TIMEOUT: Duration = Duration::from_secs(30);

/// In an incident the first pod may be the broken one.
const TRIED: usize = 3;

pub struct Cluster {
    /// `None` for the kubeconfig's current one.
    pub context: Option<String>,
}

/// A pod that has a sidecar, or runs `reach control`.
pub struct Pod {
    pub namespace: String,
    pub name: String,
    /// `<namespace>/<id>`.
    pub agent: String,
    /// The sidecar's, or the one that `reach control` gives new sidecars.
    pub image: String,
    pub is_running: bool,
    pub is_ready: bool,
    local_port: u16,
}

impl Cluster {
    /// In every namespace, or of one agent. The ready ones come first.
    pub async fn sidecars(&self, agent: Option<&str>) -> Result<Vec<Pod>, Failure> {
        let mut pods = self.pods(INJECTED).await?;
        let Some(agent) = agent else { return Ok(pods) };
        pods.retain(|pod| is_named(&pod.agent, agent));
        let fault = match &pods[..] {
            [] => {
                format!("no pod has a sidecar for {agent}: `reach agents --kube` lists the agents")
            }
            [first, rest @ ..] => match rest.iter().find(|other| other.agent != first.agent) {
                Some(other) => format!("write {} or {}", first.agent, other.agent),
                None => return Ok(pods),
            },
        };
        Err(Exit::Usage.because(fault))
    }

    /// The newest of those that are ready comes first.
    pub async fn control(&self) -> Result<Vec<Pod>, Failure> {
        self.pods(CONTROL).await
    }

    /// The sidecar of the first of these pods that answers.
    pub async fn connect(&self, pods: &[Pod]) -> Result<Local, Failure> {
        let mut why = "no pod has a running sidecar: see `reach doctor --kube`".to_owned();
        for pod in pods.iter().filter(|pod| pod.is_running).take(TRIED) {
            let forwarded = timeout(TIMEOUT, self.forward(pod)).await.context("no answer");
            match forwarded.flatten() {
                Ok(local) => return Ok(local),
                Err(error) => why = format!("cannot reach the sidecar of {pod}: {error:#}"),
            }
        }
        Err(Exit::Unreachable.because(why))
    }

    /// Runs `reach ARGS` beside `reach control`, which has the stores' administrator's login.
    pub async fn run_in_control(&self, args: &[&str]) -> Result<Value, Failure> {
        let pods = self.control().await?;
        let pod = pods.iter().find(|pod| pod.is_running).ok_or_else(|| {
            Exit::Unreachable.because("no pod runs `reach control`: see `reach doctor --kube`")
        })?;
        let exec = ["exec", "--namespace", &pod.namespace, &pod.name, "--", "reach"];
        self.json(&[&exec, args].concat()).await
    }

    async fn pods(&self, selector: &str) -> Result<Vec<Pod>, Failure> {
        let get = ["get", "pods", "--all-namespaces", "--output=json", "--selector", selector];
        let list =
            self.json(&[&get[..], &["--sort-by=.metadata.creationTimestamp"]].concat()).await?;
        let mut pods = Vec::from_iter(items(&list["items"]).rev().filter_map(Pod::read));
        pods.sort_by_key(|pod| !pod.is_ready);
        Ok(pods)
    }

    async fn forward(&self, pod: &Pod) -> anyhow::Result<Local> {
        let (name, port) = (format!("pod/{}", pod.name), format!(":{}", pod.local_port));
        let args =
            ["port-forward", "--address=127.0.0.1", "--namespace", &pod.namespace, &name, &port];
        let mut kubectl = self.kubectl(&args).spawn()?;
        let mut lines = BufReader::new(kubectl.stdout.take().context("it has no output")?).lines();
        // "Forwarding from 127.0.0.1:40123 -> 8910"
        let said = lines.next_line().await?.unwrap_or_default();
        let Some(url) = said.split(' ').nth(2).and_then(|address| parse_url(address).ok()) else {
            return Err(anyhow!(one_line(&kubectl.wait_with_output().await?.stderr)));
        };
        // It writes a line for each connection, and would die of a closed pipe.
        kubectl.stdout = Some(lines.into_inner().into_inner());
        let local = Local::forwarded(&url, kubectl)?;
        // Any answer will do: a forward is made before anything is known to listen.
        local.client.ask("/", &<_>::default()).await?;
        Ok(local)
    }

    async fn json(&self, args: &[&str]) -> Result<Value, Failure> {
        let away = |why: String| Exit::Unreachable.because(format!("kubectl {}: {why}", args[0]));
        let ran = timeout(TIMEOUT, self.kubectl(args).output()).await;
        let ran = ran.map_err(|_| away(format!("no answer within {TIMEOUT:?}")))?;
        let output = ran.map_err(|error| away(format!("{error}: put kubectl on PATH")))?;
        let json = serde_json::from_slice(&output.stdout).ok().filter(|_| output.status.success());
        json.ok_or_else(|| away(one_line(&output.stderr)))
    }

    fn kubectl(&self, args: &[&str]) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl.args(self.context.iter().map(|context| format!("--context={context}"))).args(args);
        kubectl.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        kubectl
    }
}

impl Pod {
    /// `None` for one that has ended.
    fn read(pod: &Value) -> Option<Self> {
        let (metadata, spec, status) = (&pod["metadata"], &pod["spec"], &pod["status"]);
        if matches!(status["phase"].as_str(), Some("Succeeded" | "Failed")) {
            return None;
        }
        let sidecar = items(&spec["initContainers"]).find(|it| it["name"] == CONTAINER);
        let container = sidecar.unwrap_or(&spec["containers"][0]);
        let states =
            items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]));
        let state =
            states.into_iter().find(|it| it["name"] == container["name"]).unwrap_or(&Value::Null);
        let given =
            items(&container["args"]).find_map(|arg| arg.as_str()?.strip_prefix("--image="));
        let listen = items(&container["env"]).find(|it| it["name"] == "REACH_LISTEN_LOCAL");
        let port = listen.and_then(|it| it["value"].as_str()?.rsplit(':').next()?.parse().ok());
        let namespace = metadata["namespace"].as_str()?;
        Some(Self {
            namespace: namespace.to_owned(),
            name: metadata["name"].as_str()?.to_owned(),
            agent: format!("{namespace}/{}", spec["serviceAccountName"].as_str()?),
            image: given.or(container["image"].as_str())?.to_owned(),
            is_running: state["state"]["running"].is_object(),
            is_ready: state["ready"] == true && metadata["deletionTimestamp"].is_null(),
            local_port: port.unwrap_or(ListenSettings::default().local.port()),
        })
    }
}

impl std::fmt::Display for Pod {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

fn items(list: &Value) -> impl DoubleEndedIterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// kubectl's own log lines come before what it has to say.
fn one_line(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    let said =
        text.lines().rfind(|line| !line.is_empty() && !line.starts_with("command terminated"));
    said.unwrap_or("it gave no reason").to_owned()
}
