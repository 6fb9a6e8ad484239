//! Builds this instance's registry record from its health, its profile and its drain.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};

use tokio::sync::watch;

use super::{Sidecar, drain::Phase};
use crate::{config::ListenSettings, inbound::Served, protocol::State, registry::Record};

impl Sidecar {
    /// There is no record until the agent is first healthy and has said what it offers.
    pub(super) fn records(
        &self,
        agent: &Served,
    ) -> anyhow::Result<watch::Receiver<Option<Record>>> {
        let settings = &self.settings;
        let (reach_addr, health_addr) = addresses(&settings.listen);
        let mut record = Record {
            reach_addr,
            health_addr,
            canary: settings.agent.canary,
            hands_back: true,
            ..Record::new(&settings.agent.name()?, &settings.agent.instance)
        };
        let (mut health, mut active) = (agent.health.clone(), agent.active.clone());
        let (identity, mut drain) = (self.identity.clone(), self.drain.follow());
        let mut standing = self.store.standing();
        let store_id = self.store.id();
        let failures = agent.failures.clone();
        let (records, receiver) = watch::channel(None);
        tokio::spawn(async move {
            let mut changes = identity.changes();
            loop {
                let (now, current) =
                    (health.borrow_and_update().clone(), active.borrow_and_update().clone());
                let phase = drain.borrow_and_update().phase;
                record.drained = phase == Phase::Drained;
                record.state = match &current {
                    _ if phase != Phase::Serving => State::Draining,
                    Some(_) => now.state,
                    None => State::Unhealthy,
                };
                record.profile = current.map(|active| active.profile.clone()).or(record.profile);
                (record.weight, record.backlog, record.last_pause_ms) =
                    (now.weight, now.backlog, now.last_pause_ms);
                // A caller resends a write to an instance that names its store, trusting the id.
                let ignores_ids =
                    record.profile.as_ref().is_some_and(|own| own.ignores_message_ids());
                record.store_id = store_id.clone().filter(|_| !ignores_ids);
                let (ejected, ejection_changes) = failures.follow();
                (record.reason, record.ejected) = (now.reason, ejected);
                record.keeps_sessions = now.keeps_sessions;
                record.fingerprints = identity.fingerprints();
                let store = *standing.borrow_and_update();
                (record.store_epoch, record.store_lost_at) = (store.epoch, store.lost_at);
                if record.state <= State::Degraded || records.borrow().is_some() {
                    records.send_replace(Some(record.clone()));
                }
                tokio::select! {
                    Ok(()) = health.changed() => {}
                    Ok(()) = active.changed() => {}
                    Ok(()) = changes.changed() => {}
                    Ok(()) = standing.changed() => {}
                    () = ejection_changes => {}
                    Ok(()) = drain.changed() => {}
                    () = records.closed() => return,
                }
            }
        });
        Ok(receiver)
    }
}

/// Where peers reach the mesh port, and where operators reach the admin port.
fn addresses(listen: &ListenSettings) -> (String, String) {
    let mesh = listen.advertise.clone().unwrap_or_else(|| {
        let ip = Some(listen.mesh.ip()).filter(|ip| !ip.is_unspecified());
        SocketAddr::new(
            ip.unwrap_or_else(|| host_address(listen.mesh.is_ipv4())),
            listen.mesh.port(),
        )
        .to_string()
    });
    let admin = match mesh.rsplit_once(':') {
        Some((host, _)) if listen.admin.ip().is_unspecified() => {
            format!("{host}:{}", listen.admin.port())
        }
        _ => listen.admin.to_string(),
    };
    (mesh, admin)
}

/// The address of this host's name, which in a pod or container is its own.
fn host_address(ipv4_only: bool) -> IpAddr {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut found =
        (host.as_str(), 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip());
    found.find(|ip| !ip.is_loopback() && (ip.is_ipv4() || !ipv4_only)).unwrap_or_else(|| {
        tracing::warn!(host, "this host's name has no address but loopback: set listen.advertise for peers on other hosts");
        Ipv4Addr::LOCALHOST.into()
    })
}
