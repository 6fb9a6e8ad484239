//! Opening a connection to one Redis or Sentinel, with the login and certificates of the moment.

use std::{
    collections::HashSet,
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
use crate::{
    config::{RedisLogin, StoreSettings, read_text},
    store::digest,
};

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
    news: Arc<News>,
}

/// What the server says without being asked.
#[derive(Default)]
struct News {
    closed: AtomicBool,
    /// Under `CLIENT TRACKING`.
    changed: Mutex<HashSet<String>>,
    flushed: AtomicBool,
}

impl Dialer {
    pub fn new(settings: &StoreSettings, login: Option<RedisLogin>) -> anyhow::Result<Self> {
        let moved = login.as_ref().and_then(|login| login.move_of(settings));
        let settings = &moved.map_or_else(|| settings.clone(), |moved| settings.at(&moved.to));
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

    /// Equal for all who name the same servers.
    pub fn id(&self) -> String {
        let mut names: Vec<String> = (self.named.iter())
            .map(|server| format!("{}/{}", server.addr(), server.redis_settings().db()))
            .collect();
        names.sort();
        digest(&[&names.join(","), &self.settings.sentinel.name])[..16].to_owned()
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
        let own = secret(&settings.password_env, &settings.password_file)?;
        let issued = self.login.as_ref().and_then(|login| login.sentinel.as_ref());
        match issued.filter(|_| own.is_none() && sentinel.redis_settings().password().is_none()) {
            Some(it) => self.client(sentinel.clone(), it.user.as_ref(), Some(it.password.clone())),
            None => self.client(sentinel.clone(), None, own),
        }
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
        let news = Arc::<News>::default();
        let heard = news.clone();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_push_sender(move |push: PushInfo| {
                heard.note(&push);
                Ok::<(), ()>(())
            });
        let connection = client.get_multiplexed_async_connection_with_config(&config).await;
        // The library's error repeats itself as its own source.
        let connection = connection.map_err(|error| anyhow::anyhow!("{error}"))?;
        let address = client.get_connection_info().addr().clone();
        Ok(Self { connection, address, in_cluster: false, news })
    }

    pub fn is_open(&self) -> bool {
        !self.news.closed.load(Ordering::Relaxed)
    }

    /// The tracked keys that have changed since the last time. `None` after a flush.
    pub fn take_changed(&self) -> Option<HashSet<String>> {
        let changed = std::mem::take(&mut *self.news.changed.lock());
        (!self.news.flushed.load(Ordering::Relaxed)).then_some(changed)
    }
}

impl News {
    fn note(&self, push: &PushInfo) {
        match (&push.kind, push.data.first()) {
            (PushKind::Disconnection, _) => self.closed.store(true, Ordering::Relaxed),
            (PushKind::Invalidate, Some(Value::Array(keys))) => {
                let text = |key| redis::from_redis_value_ref::<String>(key).ok();
                self.changed.lock().extend(keys.iter().filter_map(text));
            }
            (PushKind::Invalidate, _) => self.flushed.store(true, Ordering::Relaxed),
            _ => {}
        }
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
