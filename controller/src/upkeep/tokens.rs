//! Removes the login tokens of pods that ended without logging out.

use std::{collections::HashSet, time::Duration};

use moorline_model::{consul::catalog::ClusterId, kubernetes::Pod};
use tokio::sync::watch;

/// For the tokens of pods that the planner never saw.
const PERIOD: Duration = Duration::from_secs(60);
const AFTER_FAILURE: Duration = Duration::from_secs(2);

pub(crate) struct TokenCleaner {
    pub kubernetes: kube::Client,
    pub consul: moorline_consul::Client,
    pub cluster: ClusterId,
    pub auth_method: String,
}

impl TokenCleaner {
    /// `running` holds UIDs, and changes when a pod has gone.
    pub async fn run(self, mut running: watch::Receiver<HashSet<String>>) {
        let (mut pause, mut was_failing) = (PERIOD, false);
        while !matches!(tokio::time::timeout(pause, running.changed()).await, Ok(Err(_))) {
            let known = running.borrow_and_update().clone();
            let outcome = self.sweep(&known).await;
            if let Some(error) = outcome.as_ref().err().filter(|_| !was_failing) {
                tracing::warn!(error = format!("{error:#}"), "cannot remove the tokens of ended pods; retrying");
            }
            was_failing = outcome.is_err();
            if was_failing {
                self.consul.await_retry_budget().await;
            }
            pause = if was_failing { AFTER_FAILURE } else { PERIOD };
            // Tokens can only be listed whole, so a long list is read less often.
            tokio::time::sleep(Duration::from_millis(known.len() as u64)).await;
        }
    }

    async fn sweep(&self, running: &HashSet<String>) -> anyhow::Result<()> {
        let (tokens, cluster) = (self.consul.login_tokens(&self.auth_method).await?, self.cluster.to_string());
        for token in tokens.iter().filter(|token| token.cluster == cluster && !running.contains(&token.uid)) {
            // A pod can log in before our watch shows it, so only the API server's word counts.
            let pod = moorline_cluster::get::<Pod>(&self.kubernetes, Some(&token.namespace), &token.pod).await?;
            if pod.is_none_or(|pod| pod.metadata.uid != token.uid || pod.has_ended()) {
                self.consul.delete_token(&token.accessor).await?;
                let pod = format!("{}/{}", token.namespace, token.pod);
                tracing::info!(?pod, "removed the token of an ended pod");
            }
        }
        Ok(())
    }
}
