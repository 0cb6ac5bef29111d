//! Says what would become of a call to this pod, by the same steps as a real one. The app hears nothing of it.

use std::net::SocketAddr;

use moorline_model::{
    contract::trace::{Decision, InboundAnswer, InboundQuestion},
    routing::{intentions::Source, jwt::Tokens},
};

use super::{Inbound, Origin, exposed};
use crate::net::listening;

impl Inbound {
    /// Whether a call to `port` is meant for this one of the pod's services.
    pub fn has_port(&self, port: u16) -> bool {
        [self.registration.port, self.registration.proxy.local_service_port].contains(&port)
    }

    pub fn trace(&self, question: &InboundQuestion) -> anyhow::Result<InboundAnswer> {
        let dialled = question.dialled;
        let port = Some(dialled.port()).filter(|port| *port != self.registration.port);
        let mut answer = InboundAnswer {
            service: self.service().into(),
            listening: listening::sockets(),
            ..InboundAnswer::default()
        };

        if let Some(address) = self.way_past_the_intentions(question)? {
            answer.takes_plaintext = true;
            answer.app_addresses = vec![address];
            return Ok(answer);
        }
        answer.takes_plaintext = port.is_some_and(|port| self.is_permissive_on(port));
        if let Some(source) = &question.source {
            answer.decision = Some(self.decide(&Source::local(source), port, question)?);
        }
        let pod_address = dialled.ip();
        let origin = Origin { from: pod_address, pod_address, port, is_meshed: question.source.is_some() };
        answer.app_addresses = self.app_addresses(origin).unwrap_or_default();
        Ok(answer)
    }

    /// Where a call ends that the pod's rules do not bring to the sidecar, or that is for an exposed path.
    fn way_past_the_intentions(&self, question: &InboundQuestion) -> anyhow::Result<Option<SocketAddr>> {
        let port = question.dialled.port();
        let is_redirected = self.redirect.as_ref().is_some_and(|redirect| !redirect.excludes_inbound(port));
        let head = question.request.head()?;
        let exposed = exposed::paths_on(self, port).into_iter().find(|exposed| exposed.path == head.uri.path());
        Ok(match exposed {
            Some(exposed) => Some(SocketAddr::new(self.app_address().ip(), exposed.local_path_port)),
            None if is_redirected || port == self.registration.port => None,
            None => Some(question.dialled),
        })
    }

    fn decide(&self, source: &Source, port: Option<u16>, question: &InboundQuestion) -> anyhow::Result<Decision> {
        let refused =
            |cause: &str| Decision { denial: Some(cause.into()), is_refused_otherwise: true, ..Decision::default() };
        if let Err(cause) = self.guards.admit_inbound() {
            return Ok(refused(&cause));
        }
        let policy = self.policy.borrow();
        if !self.reads_http_on(port) {
            return Ok(policy.decide(source, None, &Tokens::default()));
        }
        let mut head = question.request.head()?;
        Ok(match self.prepare(&mut head, source, None, &policy) {
            Ok(tokens) => policy.decide(source, Some(&head), &tokens),
            Err(refusal) => refused(refusal.detail()),
        })
    }
}
