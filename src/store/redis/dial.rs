//! Opening a connection to one Redis or Sentinel, with the login and certificates of the moment.

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, ConnectionInfo,
    ProtocolVersion, PushInfo, PushKind, TlsCertificates, Value, aio::MultiplexedConnection,
    io::tcp::TcpSettings,
};

use super::topology::{self, Layout};
use crate::config::{RedisLogin, StoreSettings, read_text};

pub struct Dialer {
    pub settings: StoreSettings,
    login: Option<RedisLogin>,
    /// The one server that `store.redis` names, or else the Sentinels.
    pub named: Vec<ConnectionInfo>,
    /// Empty unless the named server has turned out to be a node of a cluster.
    nodes: Mutex<Vec<ConnectionAddr>>,
}

pub struct Link {
    pub connection: MultiplexedConnection,
    pub address: ConnectionAddr,
    pub in_cluster: bool,
    closed: Arc<AtomicBool>,
}

impl Dialer {
    pub fn new(settings: &StoreSettings, login: Option<RedisLogin>) -> anyhow::Result<Self> {
        let (setting, urls) = match (&settings.redis, &settings.sentinel.urls[..]) {
            (Some(url), []) => ("store.redis", std::slice::from_ref(url)),
            (None, urls @ [_, ..]) => ("store.sentinel.urls", urls),
            _ => bail!("give either store.redis or store.sentinel.urls, and not both"),
        };
        // The URL may hold a password, so it is not quoted.
        let parse = |url: &String| {
            url.parse::<ConnectionInfo>().with_context(|| {
                format!(
                    "{setting} is not a Redis URL: write redis://HOST:PORT or rediss://HOST:PORT"
                )
            })
        };
        let named = urls.iter().map(parse).collect::<anyhow::Result<Vec<_>>>()?;
        anyhow::ensure!(!settings.timeout.is_zero(), "store.timeout must be more than zero");
        let dialer = Self { settings: settings.clone(), login, named, nodes: Mutex::default() };
        // A missing password or certificate is better found now than by the first call.
        dialer.server_client(dialer.named[0].addr())?;
        if dialer.uses_sentinel() {
            dialer.sentinel_client(&dialer.named[0])?;
        }
        Ok(dialer)
    }

    pub fn uses_sentinel(&self) -> bool {
        self.settings.redis.is_none()
    }

    pub fn uses_cluster(&self) -> bool {
        !self.nodes.lock().is_empty()
    }

    /// Whether the primary can be another server than the named one.
    pub fn has_failover(&self) -> bool {
        self.uses_sentinel() || self.uses_cluster()
    }

    pub fn uses_tls(&self) -> bool {
        matches!(self.named[0].addr(), ConnectionAddr::TcpTls { .. })
    }

    pub fn nodes(&self) -> Vec<ConnectionAddr> {
        self.nodes.lock().clone()
    }

    /// Keeps the cluster's live nodes, so that the named one may fail.
    pub fn remember(&self, layout: &Layout) {
        let live = layout.0.iter().filter(|node| !node.failed);
        *self.nodes.lock() = live.map(|node| node.address.clone()).collect();
    }

    /// Finds out whether the named server is a node of a cluster, as any connection to it would.
    pub async fn discover(&self) -> anyhow::Result<()> {
        if !self.has_failover() {
            let named = self.named[0].addr();
            let link = tokio::time::timeout(self.settings.timeout, self.server(named)).await;
            link.with_context(|| format!("Redis at {named} did not answer"))??;
        }
        Ok(())
    }

    /// The address of a server that a Sentinel or a node has named.
    pub fn address(&self, host: &str, port: u16) -> ConnectionAddr {
        topology::address(host, port, self.uses_tls())
    }

    pub async fn server(&self, address: &ConnectionAddr) -> anyhow::Result<Link> {
        let link = Link::open(self.server_client(address)?).await;
        let mut link = link.with_context(|| format!("cannot connect to Redis at {address}"))?;
        if self.has_failover() {
            link.in_cluster = self.uses_cluster();
        } else {
            self.greet(&mut link).await?;
        }
        Ok(link)
    }

    /// Learns from a new connection to the named server whether that is a node of a cluster. If the
    /// login may not list the nodes, the server is used as if it were alone.
    async fn greet(&self, link: &mut Link) -> anyhow::Result<()> {
        // Any user may say HELLO.
        let hello = link.connection.send_packed_command(redis::cmd("HELLO").arg(3)).await?;
        let text = |value: &Value| redis::from_redis_value_ref::<String>(value).unwrap_or_default();
        let mut fields = hello.as_map_iter().into_iter().flatten();
        link.in_cluster =
            fields.any(|(name, value)| text(name) == "mode" && text(value) == "cluster");
        if link.in_cluster {
            match self.layout(link).await {
                Ok(layout) => self.remember(&layout),
                Err(error) if error.code() == Some("NOPERM") => {}
                Err(error) => bail!("Redis at {}: {error}", link.address),
            }
        }
        Ok(())
    }

    pub async fn layout(&self, link: &mut Link) -> redis::RedisResult<Layout> {
        let text: String =
            redis::cmd("CLUSTER").arg("NODES").query_async(&mut link.connection).await?;
        let mut layout = Layout::parse(&text, self.uses_tls());
        // A node that is alone may not know its own address.
        if let [only] = &mut layout.0[..] {
            only.address = link.address.clone();
        }
        Ok(layout)
    }

    pub async fn sentinel(&self, sentinel: &ConnectionInfo) -> anyhow::Result<Link> {
        Link::open(self.sentinel_client(sentinel)?).await
    }

    fn server_client(&self, address: &ConnectionAddr) -> anyhow::Result<Client> {
        let settings = &self.settings;
        // A login in a Sentinel's URL is that Sentinel's.
        let base = match self.uses_sentinel() {
            true => self.named[0].clone().set_redis_settings(Default::default()),
            false => self.named[0].clone(),
        };
        let (user, password) = match &self.login {
            Some(login) => (Some(&login.user), Some(login.password.clone())),
            None => {
                (settings.user.as_ref(), secret(&settings.password_env, &settings.password_file)?)
            }
        };
        self.client(base.set_addr(address.clone()), user, password)
    }

    fn sentinel_client(&self, sentinel: &ConnectionInfo) -> anyhow::Result<Client> {
        let settings = &self.settings.sentinel;
        self.client(
            sentinel.clone(),
            None,
            secret(&settings.password_env, &settings.password_file)?,
        )
    }

    fn client(
        &self,
        info: ConnectionInfo,
        user: Option<&String>,
        password: Option<String>,
    ) -> anyhow::Result<Client> {
        // Only over RESP3 does the library report that an idle connection has closed.
        let mut login = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
        if let Some(user) = user {
            login = login.set_username(user);
        }
        if let Some(password) = password {
            login = login.set_password(password);
        }
        let info = info
            .set_redis_settings(login.set_skip_set_lib_name())
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        if !matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
            return Ok(Client::open(info)?);
        }
        Client::build_with_tls(info, self.certificates()?).context("store.tls is not valid PEM")
    }

    fn certificates(&self) -> anyhow::Result<TlsCertificates> {
        let tls = &self.settings.tls;
        let read = |path: &Path| read_text(path).map(String::into_bytes);
        let client_tls = match (&tls.cert, &tls.key) {
            (Some(cert), Some(key)) => {
                Some(ClientTlsConfig { client_cert: read(cert)?, client_key: read(key)? })
            }
            (None, None) => None,
            _ => bail!("give both store.tls.cert and store.tls.key, or neither"),
        };
        let root_cert = match self.login.as_ref().and_then(|login| login.roots.clone()) {
            Some(roots) => Some(roots.into_bytes()),
            None => tls.roots.as_deref().map(read).transpose()?,
        };
        Ok(TlsCertificates { client_tls, root_cert })
    }
}

impl Link {
    /// Without time-outs of its own: the caller has one for the whole exchange.
    async fn open(client: Client) -> anyhow::Result<Self> {
        let closed = Arc::new(AtomicBool::new(false));
        let flag = closed.clone();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(move |push: PushInfo| {
                flag.fetch_or(push.kind == PushKind::Disconnection, Ordering::Relaxed);
                Ok::<(), ()>(())
            });
        let connection = client.get_multiplexed_async_connection_with_config(&config).await;
        // The library's error repeats itself as its own source.
        let connection = connection.map_err(|error| anyhow::anyhow!("{error}"))?;
        let address = client.get_connection_info().addr().clone();
        Ok(Self { connection, address, in_cluster: false, closed })
    }

    pub fn is_open(&self) -> bool {
        !self.closed.load(Ordering::Relaxed)
    }
}

fn secret(variable: &Option<String>, file: &Option<PathBuf>) -> anyhow::Result<Option<String>> {
    let text = match (variable, file) {
        (None, None) => return Ok(None),
        (Some(name), None) => std::env::var(name).ok().with_context(|| {
            format!("the variable {name}, which should hold a password for the store, is not set")
        })?,
        (None, Some(path)) => read_text(path)?,
        (Some(_), Some(_)) => bail!("give the store password_env or password_file, and not both"),
    };
    Ok(Some(text.trim_end_matches(['\r', '\n']).to_owned()))
}
