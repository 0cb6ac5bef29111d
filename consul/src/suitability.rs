//! Asks Consul whether it suits this installation. `moorline_model::checks::mismatch` has the rules and the wording.

use std::net::IpAddr;

use moorline_model::{
    checks::mismatch::{self, GrpcPort, Right, Sidecar, TokenSource},
    consul::servers::Servers,
    finding::Finding,
};
use serde::Deserialize;

use crate::{
    client::Client,
    connect::Roots,
    error::Error,
    message::{
        reply::{self, Reply},
        request::Request,
    },
    settings::Credentials,
};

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
        match &self.shared.settings.credentials {
            Credentials::None => TokenSource::None,
            Credentials::Token(_) | Credentials::TokenFile(_) => TokenSource::Secret,
            Credentials::Login { method, .. } => TokenSource::Login { auth_method: method },
        }
    }

    /// Whether this sidecar could get its certificate. `pod_address` is the pod's first address, where there is a pod.
    pub async fn check_for(&self, sidecar: &Sidecar, pod_address: Option<IpAddr>) -> Result<(), Unsuited> {
        let servers = self.servers().await?;
        let outcome = self.check_against(&servers, sidecar, pod_address).await;
        // Someone may be about to change the servers, so the next check must not go by what is known now.
        if let Err(Unsuited::Mismatch(_)) = outcome {
            self.forget_servers().await;
        }
        outcome
    }

    async fn check_against(
        &self,
        servers: &Servers,
        sidecar: &Sidecar,
        pod_address: Option<IpAddr>,
    ) -> Result<(), Unsuited> {
        sidecar.check_versions(servers, pod_address)?;
        self.send(&Roots::request()).await?;
        if sidecar.needs_grpc(servers)
            && let Err(error) = self.probe_grpc().await
        {
            return Err(self.no_grpc(servers, &error).into());
        }
        Ok(())
    }

    pub fn no_grpc(&self, servers: &Servers, error: &Error) -> Finding {
        let settings = &self.shared.settings;
        let uses_tls = settings.uses_tls();
        mismatch::no_grpc(GrpcPort { port: settings.grpc_port, uses_tls }, servers, &error.to_string())
    }

    /// Whether pods that are to log in through `auth_method` have something to log in to.
    pub async fn check_auth_method(&self, auth_method: &str) -> Result<(), Finding> {
        match self.send(&Request::get("acl/auth-method").segment(auth_method)).await {
            Err(error) if error.is_not_found() => Err(mismatch::no_auth_method(auth_method)),
            Err(error) if error.is_without_acls() => Err(mismatch::acls_are_off()),
            // The other checks report an outage, and a token that may not read this.
            Ok(_) | Err(_) => Ok(()),
        }
    }

    /// Whether a pod that has no token could find its entries on `node`.
    pub async fn check_anonymous(&self, node: &str) -> Result<(), Unsuited> {
        if !self.servers().await?.deny_by_default {
            return Ok(());
        }
        let rights = [Right::to_read_node(node)];
        let answer = self.send_as(&authorize(&rights), None, None).await;
        if refused(&rights, answer)?.is_empty() { Ok(()) } else { Err(mismatch::pods_have_no_token().into()) }
    }

    /// Those of `rights` that this client's token lacks.
    pub async fn lacking(&self, rights: &[Right]) -> Result<Vec<Right>, Error> {
        // A Consul without ACLs logs this question as an error.
        if self.token_source() == TokenSource::None && !self.servers().await?.deny_by_default {
            return Ok(Vec::new());
        }
        refused(rights, self.send(&authorize(rights)).await)
    }
}

fn authorize(rights: &[Right]) -> Request {
    Request::post("internal/acl/authorize", &rights)
}

/// Reads the answer to [`authorize`].
fn refused(rights: &[Right], answer: Result<Reply, Error>) -> Result<Vec<Right>, Error> {
    #[derive(Deserialize)]
    struct Authorization {
        #[serde(rename = "Allow")]
        is_allowed: bool,
    }
    let authorizations: Vec<Authorization> = match answer {
        Ok(reply) => reply::list(&reply)?,
        Err(error) if error.is_transient() || error.is_refused_login() || error.is_unknown_token() => {
            return Err(error);
        }
        // ACLs are off, or a proxy keeps us from this internal path. Neither shows that a right is lacking.
        Err(_) => return Ok(Vec::new()),
    };
    let refused = rights.iter().zip(authorizations).filter(|(_, authorization)| !authorization.is_allowed);
    Ok(refused.map(|(right, _)| right.clone()).collect())
}
