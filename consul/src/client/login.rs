//! Logs in through an auth method, and again when the token is gone.

use std::{collections::BTreeMap, path::Path, sync::atomic::Ordering::Relaxed, time::Duration};

use http::Method;
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::{Client, read_secret};
use crate::{error::Error, message::request::Request, settings::Credentials};

/// For this long after a login, "ACL not found" may only mean that a follower lags.
const REPLICATION: Duration = Duration::from_secs(2);

/// The longest time between logins to a Consul that accepts them, and then never knows their tokens.
const LONGEST_BETWEEN_LOGINS: Duration = Duration::from_secs(60);

/// A logout holds up a pod's start or its end, and the controller removes a token that is left.
const LOGOUT_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Session {
    token: String,
    since: Instant,
    /// How long the token is kept if Consul never accepts it. It doubles with each such login in a row.
    trial: Duration,
    is_gone: bool,
}

impl Client {
    pub(crate) async fn logged_in(
        &self,
        method: &str,
        bearer_file: &Path,
        meta: &BTreeMap<String, String>,
    ) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Created {
            #[serde(rename = "SecretID")]
            secret: String,
        }
        // The lock is held across the login, so that many watches make one token.
        let mut session = self.shared.session.lock().await;
        if let Some(session) = &*session
            && !session.is_gone
        {
            return Ok(session.token.clone());
        }
        let body = json!({"AuthMethod": method, "BearerToken": read_secret(bearer_file)?, "Meta": meta});
        let reply = self.send_as(&Request::post("acl/login", &body), None, None).await;
        let created: Created = reply.and_then(|reply| reply.json()).map_err(|error| Error::Login(error.into()))?;
        tracing::info!(auth_method = method, again = session.is_some(), "logged in to Consul");
        let last_token_worked = self.shared.token_has_worked.swap(false, Relaxed);
        let trial = match &*session {
            Some(last) if !last_token_worked => LONGEST_BETWEEN_LOGINS.min(2 * last.trial),
            _ => REPLICATION,
        };
        *session = Some(Session { token: created.secret.clone(), since: Instant::now(), trial, is_gone: false });
        Ok(created.secret)
    }

    /// Deals with Consul's answer "ACL not found" for the token `used`. Says whether the request is worth sending again.
    pub(crate) async fn replace_token(&self, used: Option<&str>) -> bool {
        let Credentials::Login { .. } = self.shared.settings.credentials else { return false };
        let mut guard = self.shared.session.lock().await;
        let Some(session) = guard.as_mut() else { return true };
        let is_replaced = session.is_gone || used != Some(session.token.as_str());
        let age = session.since.elapsed();
        if is_replaced || age < REPLICATION {
            return true;
        }
        let has_worked = self.shared.token_has_worked.load(Relaxed);
        if !has_worked && age < session.trial {
            return false;
        }
        // Another datacenter says the same of a token that is alive here; a new login would only leak one.
        let own = self.send_as(&Request::get("acl/token/self"), used, None).await;
        session.is_gone = own.is_err_and(|error| error.is_unknown_token());
        // After a token that never worked, the caller hears of the failure before the next login is tried.
        session.is_gone && has_worked
    }

    /// Gives up the token of a login, if there was one. The controller removes what this misses.
    pub async fn log_out(&self) {
        let farewell = async {
            let Some(session) = self.shared.session.lock().await.take() else { return Ok(()) };
            self.send_as(&Request::new(Method::POST, "acl/logout"), Some(&session.token), None).await.map(drop)
        };
        match tokio::time::timeout(LOGOUT_TIMEOUT, farewell).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::debug!(%error, "cannot log out of Consul"),
            Err(_) => tracing::debug!("no time left to log out of Consul"),
        }
    }
}

#[cfg(test)]
mod tests;
