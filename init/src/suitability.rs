//! Stops a pod whose sidecar could not start with this Consul. The kubelet would show that only as a failed hook.

use std::net::IpAddr;

use moorline_consul::Unsuited;
use moorline_model::{
    checks::mismatch::{self, Right, Sidecar},
    consul::catalog::Instance,
    finding::Finding,
};
use tokio::time::{Instant, timeout_at};

use crate::wait::Wait;

impl Wait {
    /// `sidecar` is `None` in a pod that the first release injected.
    pub async fn for_suitable_consul(&self, sidecar: Option<&Sidecar>) -> Result<(), Finding> {
        let address: Option<IpAddr> = self.pod.address.as_ref().and_then(|text| text.parse().ok());
        self.until_suited(async || {
            self.require(&[Right::to_read_node(&self.node)]).await?;
            match sidecar {
                Some(sidecar) => self.consul.check_for(sidecar, address).await,
                None => Ok(()),
            }
        })
        .await
    }

    /// Whether the pod's token may have the certificate of each of its services.
    pub async fn for_rights_to(&self, proxies: &[Instance]) -> Result<(), Finding> {
        let right = |proxy: &Instance| Right::to_be_service(&proxy.proxy.destination_service_name);
        let rights: Vec<Right> = proxies.iter().map(right).collect();
        self.until_suited(async || self.require(&rights).await).await
    }

    async fn require(&self, rights: &[Right]) -> Result<(), Unsuited> {
        match self.consul.lacking(rights).await?.first() {
            Some(right) => Err(mismatch::pod_lacks(right, self.consul.token_source()).into()),
            None => Ok(()),
        }
    }

    /// Repeats `check` until it passes. A mismatch is shown at once, and then watched for a quick fix.
    async fn until_suited(&self, check: impl AsyncFn() -> Result<(), Unsuited>) -> Result<(), Finding> {
        let mut retry = self.consul.retry();
        let mut deadline = self.deadline();
        let mut shown: Option<Finding> = None;
        let mut unanswered: Option<Finding> = None;
        loop {
            let attempt = async {
                retry.ready().await;
                check().await
            };
            match timeout_at(deadline, attempt).await {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(Unsuited::Mismatch(finding))) => {
                    if shown.is_none() {
                        deadline = deadline.min(Instant::now() + self.grace());
                    }
                    if shown.as_ref().is_none_or(|shown| shown.headline() != finding.headline()) {
                        self.show(&finding);
                    }
                    retry.note_failure(&moorline_consul::Error::Local(finding.headline().into()));
                    shown = Some(finding);
                }
                Ok(Err(Unsuited::Unknown(error))) => {
                    retry.note_failure(&error);
                    // Until the pod is registered, the wait for that meets the same error, and reports it.
                    if self.is_registered.get() {
                        let finding = self.explain(&error);
                        if unanswered.is_none() {
                            self.show(&finding);
                        }
                        unanswered = Some(finding);
                    }
                }
                Err(_) => {
                    if let Some(finding) = shown.or(unanswered) {
                        return Err(finding);
                    }
                    tracing::warn!("no time is left to ask whether Consul suits this pod; its sidecar's log will tell");
                    return Ok(());
                }
            }
        }
    }
}
