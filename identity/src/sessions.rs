//! Keeps TLS sessions for each instance that this pod calls.
//!
//! rustls keeps them by server name, which all instances of a service share. But only the instance that has issued a
//! ticket can redeem it, so calls that take turns among replicas would never resume.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use rustls::{
    ClientConfig, NamedGroup, RootCertStore,
    client::{ClientSessionStore, Resumption, Tls12ClientSessionValue, Tls12Resumption, Tls13ClientSessionValue},
    pki_types::ServerName,
};

/// Past this, the instance that was called longest ago is forgotten. Each takes about 3 KiB.
const MAX_INSTANCES: usize = 512;
/// A pod that has gone is never called again, and a handshake this rare is not worth saving.
const UNUSED_FOR: Duration = Duration::from_secs(300);
/// Each ticket serves once and brings a new one, so this many handshakes with one instance can resume at the same time.
const MAX_TICKETS: usize = 16;

/// The name tells the services behind one gateway apart.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Instance {
    pub address: SocketAddr,
    pub name: ServerName<'static>,
}

#[derive(Default)]
pub(crate) struct Sessions(Mutex<HashMap<Instance, Kept>>);

struct Kept {
    config: Arc<ClientConfig>,
    /// A session vouches for a chain, so it must not outlive the roots under which that was verified.
    roots: Arc<RootCertStore>,
    last_used: Instant,
}

impl Sessions {
    /// Gives the configuration that holds the instance's sessions. `new_config` must verify under `roots`.
    pub fn config_for(
        &self,
        instance: &Instance,
        roots: &Arc<RootCertStore>,
        new_config: impl FnOnce() -> anyhow::Result<Arc<ClientConfig>>,
    ) -> anyhow::Result<Arc<ClientConfig>> {
        let mut instances = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(kept) = instances.get_mut(instance)
            && Arc::ptr_eq(&kept.roots, roots)
        {
            kept.last_used = Instant::now();
            return Ok(kept.config.clone());
        }

        let mut config = Arc::unwrap_or_clone(new_config()?);
        // With TLS 1.2 a long ticket could come before the server name, by which a permissive pod knows a sidecar.
        config.resumption =
            Resumption::store(Arc::new(Store::default())).tls12_resumption(Tls12Resumption::SessionIdOnly);
        let config = Arc::new(config);
        make_room(&mut instances);
        instances
            .insert(instance.clone(), Kept { config: config.clone(), roots: roots.clone(), last_used: Instant::now() });
        Ok(config)
    }
}

fn make_room(instances: &mut HashMap<Instance, Kept>) {
    let now = Instant::now();
    instances.retain(|_, kept| now - kept.last_used < UNUSED_FOR);
    if instances.len() >= MAX_INSTANCES {
        let oldest = instances.values().map(|kept| kept.last_used).min();
        instances.retain(|_, kept| Some(kept.last_used) != oldest);
    }
}

/// The sessions of one instance, so it has no use for the server names that rustls gives it.
#[derive(Debug, Default)]
struct Store(Mutex<Stored>);

#[derive(Debug, Default)]
struct Stored {
    key_exchange: Option<NamedGroup>,
    tls_12_session: Option<Box<Tls12ClientSessionValue>>,
    /// The newest is the last.
    tickets: Vec<Tls13ClientSessionValue>,
}

impl Store {
    fn stored(&self) -> MutexGuard<'_, Stored> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientSessionStore for Store {
    fn set_kx_hint(&self, _: ServerName<'static>, group: NamedGroup) {
        self.stored().key_exchange = Some(group);
    }

    fn kx_hint(&self, _: &ServerName<'_>) -> Option<NamedGroup> {
        self.stored().key_exchange
    }

    fn set_tls12_session(&self, _: ServerName<'static>, session: Tls12ClientSessionValue) {
        self.stored().tls_12_session = Some(session.into());
    }

    fn tls12_session(&self, _: &ServerName<'_>) -> Option<Tls12ClientSessionValue> {
        self.stored().tls_12_session.as_deref().cloned()
    }

    fn remove_tls12_session(&self, _: &ServerName<'static>) {
        self.stored().tls_12_session = None;
    }

    fn insert_tls13_ticket(&self, _: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        let tickets = &mut self.stored().tickets;
        if tickets.len() == MAX_TICKETS {
            tickets.remove(0);
        }
        tickets.push(ticket);
    }

    fn take_tls13_ticket(&self, _: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        self.stored().tickets.pop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::unchecked::unchecked_client;

    fn config(sessions: &Sessions, port: usize, roots: &Arc<RootCertStore>) -> Arc<ClientConfig> {
        let instance = Instance { address: ([127, 0, 0, 1], port as u16).into(), name: "api".try_into().unwrap() };
        sessions.config_for(&instance, roots, unchecked_client).unwrap()
    }

    #[test]
    fn other_roots_get_none_of_an_instances_sessions() {
        let sessions = Sessions::default();
        let roots = Arc::new(RootCertStore::empty());
        let first = config(&sessions, 1, &roots);
        assert!(Arc::ptr_eq(&first, &config(&sessions, 1, &roots)));
        assert!(!Arc::ptr_eq(&first, &config(&sessions, 1, &Arc::new(RootCertStore::empty()))));
    }

    #[test]
    fn instances_that_come_and_go_push_out_none_that_is_in_use() {
        let sessions = Sessions::default();
        let roots = Arc::new(RootCertStore::empty());
        let in_use = config(&sessions, 0, &roots);
        for port in 1..=2 * MAX_INSTANCES {
            config(&sessions, port, &roots);
            assert!(Arc::ptr_eq(&in_use, &config(&sessions, 0, &roots)));
        }
        assert!(sessions.0.lock().unwrap().len() <= MAX_INSTANCES);
    }
}
