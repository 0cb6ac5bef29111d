//! Removes the login tokens of pods that ended without logging out.

use std::{collections::HashSet, time::Duration};

use moorline_model::{consul::catalog::ClusterId, kubernetes::Pod};
use tokio::sync::watch;

/// A pod's end starts a sweep at once, so this is only for the tokens of pods that the planner never saw.
const PERIOD: Duration = Duration::from_secs(60);
/// A token of an ended pod should not outlast an outage by much.
const AFTER_FAILURE: Duration = Duration::from_secs(2);
/// Tokens can only be listed whole, so a long list is read less often: that of 10,000 pods every 10 s.
const PACE_PER_POD: Duration = Duration::from_millis(1);

pub(crate) struct TokenCleaner {
    pub kubernetes: kube::Client,
    pub consul: moorline_consul::Client,
    pub cluster: ClusterId,
    pub auth_method: String,
}

impl TokenCleaner {
    /// `running` holds UIDs, and changes when a pod has gone.
    pub async fn run(self, mut running: watch::Receiver<HashSet<String>>) {
        let mut is_failing = false;
        loop {
            let wait = if is_failing { AFTER_FAILURE } else { PERIOD };
            let has_term_ended = matches!(tokio::time::timeout(wait, running.changed()).await, Ok(Err(_)));
            if has_term_ended {
                return;
            }
            let known = running.borrow_and_update().clone();
            match self.sweep(&known).await {
                Ok(()) => is_failing = false,
                Err(error) => {
                    if !is_failing {
                        tracing::warn!(
                            error = format!("{error:#}"),
                            "cannot remove the tokens of ended pods; retrying"
                        );
                    }
                    is_failing = true;
                    self.consul.await_retry_budget().await;
                }
            }
            tokio::time::sleep(PACE_PER_POD * known.len() as u32).await;
        }
    }

    async fn sweep(&self, running: &HashSet<String>) -> anyhow::Result<()> {
        let tokens = self.consul.login_tokens(&self.auth_method).await?;
        let cluster = self.cluster.to_string();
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
