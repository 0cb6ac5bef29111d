//! Sends this pod's calls to the same instance for as long as a Service's `sessionAffinity` asks.

use std::{
    collections::HashMap,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use moorline_stream::answer::Host;
use tokio::time::Instant;

use super::{balance::Candidate, destination::ServicePort};

/// The key is a Service's `namespace/name`, with one of its ports.
type Sessions = HashMap<(String, u16), Session>;

#[derive(Default)]
pub struct Affinity(Mutex<Sessions>);

struct Session {
    host: Host,
    ends: Instant,
}

impl Affinity {
    fn sessions(&self) -> MutexGuard<'_, Sessions> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Moves the instance that had this port's last call to the front, if it is among the candidates.
    pub fn prefer(&self, port: &ServicePort, candidates: &mut [Candidate<'_>]) {
        if port.affinity_seconds.is_none() {
            return;
        }
        if let Some(session) = self.sessions().get(&(port.service_path.clone(), port.port))
            && Instant::now() < session.ends
            && let Some(index) = candidates.iter().position(|candidate| *candidate.host == session.host)
        {
            candidates.rotate_left(index);
        }
    }

    /// This is noted before the instance is dialled, so that calls which start together go to the same one.
    pub fn note_call(&self, port: &ServicePort, host: &Host) {
        let Some(seconds) = port.affinity_seconds else { return };
        let now = Instant::now();
        let session = Session { host: host.clone(), ends: now + Duration::from_secs(seconds.into()) };
        let mut sessions = self.sessions();
        let is_new = sessions.insert((port.service_path.clone(), port.port), session).is_none();
        if is_new {
            sessions.retain(|_, session| now < session.ends);
        }
    }
}

#[cfg(test)]
mod tests {
    use moorline_model::registration::port_map::DialPort;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn calls_stay_with_one_instance_until_they_pause_for_the_timeout_or_it_goes() {
        let port = ServicePort {
            service_path: "shop/api".into(),
            port: 80,
            stands_for: None,
            includes_unready: false,
            affinity_seconds: Some(60),
            slices: None,
        };
        let affinity = Affinity::default();
        let call = |names: &[&str]| {
            let hosts: Vec<Host> = names.iter().map(|name| Host::parse(name)).collect();
            let candidate = |host| Candidate::at("api", host, DialPort::Mesh(1));
            let mut candidates: Vec<Candidate<'_>> = hosts.iter().map(candidate).collect();
            affinity.prefer(&port, &mut candidates);
            affinity.note_call(&port, candidates[0].host);
            candidates[0].host.to_string()
        };

        assert_eq!(call(&["a", "b"]), "a");
        for _ in 0..3 {
            tokio::time::advance(Duration::from_secs(59)).await;
            assert_eq!(call(&["b", "a"]), "a");
        }
        assert_eq!([call(&["b", "c"]), call(&["a", "b"])], ["b", "b"]);
        tokio::time::advance(Duration::from_secs(60)).await;
        assert_eq!(call(&["a", "b"]), "a");
    }
}
