//! Asks Consul whether it suits this installation. `moorline_model::mismatch` has the rules and the wording.

use std::net::IpAddr;

use moorline_model::{
    finding::Finding,
    mismatch::{self, GrpcPort, Right, Sidecar, TokenSource},
    servers::Servers,
};
use serde::Deserialize;

use crate::{Client, Credentials, Error, Request, catalog, connect::Roots};

/// Why a check has not passed.
#[derive(Debug)]
pub enum Unsuited {
    Mismatch(Finding),
    /// Consul did not answer the question.
    Unknown(Error),
}

impl From<Finding> for Unsuited {
    fn from(finding: Finding) -> Self {
        Self::Mismatch(finding)
    }
}

impl From<Error> for Unsuited {
    fn from(error: Error) -> Self {
        if error.is_without_acls() {
            Self::Mismatch(mismatch::acls_are_off())
        } else if error.says("Connect must be enabled") {
            Self::Mismatch(mismatch::connect_is_off())
        } else {
            Self::Unknown(error)
        }
    }
}

impl Client {
    pub fn token_source(&self) -> TokenSource<'_> {
        match &self.0.settings.credentials {
            Credentials::None => TokenSource::None,
            Credentials::Token(_) | Credentials::TokenFile(_) => TokenSource::Secret,
            Credentials::Login { method, .. } => TokenSource::Login { auth_method: method },
        }
    }

    /// Whether this sidecar could get its certificate. `pod_address` is the pod's first address, where there is a pod.
    pub async fn check_for(&self, sidecar: &Sidecar, pod_address: Option<IpAddr>) -> Result<(), Unsuited> {
        let servers = self.servers().await?;
        let checks = async {
            sidecar.check_versions(&servers, pod_address)?;
            self.send(&Roots::request()).await?;
            if sidecar.needs_grpc(&servers)
                && let Err(error) = self.probe_grpc().await
            {
                return Err(self.no_grpc(&servers, &error).into());
            }
            Ok(())
        };
        let outcome = checks.await;
        if let Err(Unsuited::Mismatch(_)) = outcome {
            self.forget_servers().await;
        }
        outcome
    }

    pub fn no_grpc(&self, servers: &Servers, error: &Error) -> Finding {
        let settings = &self.0.settings;
        let uses_tls = settings.servers.iter().any(|server| server.scheme_str() == Some("https"));
        mismatch::no_grpc(GrpcPort { port: settings.grpc_port, uses_tls }, servers, &error.to_string())
    }

    /// Those of `rights` that this client's token lacks.
    pub async fn lacking(&self, rights: &[Right]) -> Result<Vec<Right>, Error> {
        #[derive(Deserialize)]
        struct Answer {
            #[serde(rename = "Allow")]
            is_allowed: bool,
        }
        // A Consul without ACLs logs this question as an error.
        if self.token_source() == TokenSource::None && !self.servers().await?.deny_by_default {
            return Ok(Vec::new());
        }
        let answers: Vec<Answer> = match self.send(&Request::post("internal/acl/authorize", &rights)).await {
            Ok(reply) => catalog::list(&reply)?,
            Err(error) if error.is_passing() || error.is_refused_login() || error.is_unknown_token() => {
                return Err(error);
            }
            // ACLs are off, or a proxy keeps us from this internal path. Neither shows that a right is lacking.
            Err(_) => return Ok(Vec::new()),
        };
        let refused = rights.iter().zip(answers).filter(|(_, answer)| !answer.is_allowed);
        Ok(refused.map(|(right, _)| right.clone()).collect())
    }
}
