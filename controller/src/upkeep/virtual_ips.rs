//! Keeps cluster IPs in Consul's table of virtual IPs, so that Envoys still fail over when a service's last pod is gone.

use std::{collections::BTreeMap, net::Ipv4Addr, time::Duration};

use moorline_consul::{Client, Error};
use moorline_model::{
    address_index::cluster_ip::{self, MAX_MANUAL_VIRTUAL_IPS},
    checks::mismatch::{GRANT_MESH_WRITE, Right},
    consul::servers::Feature,
};
use moorline_process::Backoff;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use crate::planner::VirtualIpChange;

/// The table cannot be watched as a whole, so a change behind our back is mended only this often.
const RECHECK: Duration = Duration::from_secs(5 * 60);
/// A row appears with the service's first proxy, which is usually a moment away, and may be rejected for good.
const LONGEST_WAIT_FOR_A_ROW: Duration = Duration::from_secs(15);

/// One address in one service's row of the table.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct ManualIp {
    service: String,
    address: Ipv4Addr,
}

pub(crate) struct VirtualIps {
    consul: Client,
    /// What the planner has asked to be assigned, and not withdrawn since.
    assigned: BTreeMap<Ipv4Addr, String>,
    /// What is still to be written, and whether each address is to be in its row or out of it.
    pending: BTreeMap<ManualIp, bool>,
    has_asked_for_the_right: bool,
}

impl VirtualIps {
    pub fn new(consul: Client) -> Self {
        Self { consul, assigned: BTreeMap::new(), pending: BTreeMap::new(), has_asked_for_the_right: false }
    }

    pub async fn run(mut self, mut changes: mpsc::UnboundedReceiver<VirtualIpChange>) {
        let mut retry = self.consul.retry();
        let mut row_backoff = Backoff::up_to(LONGEST_WAIT_FOR_A_ROW);
        let mut recheck_at = Instant::now() + RECHECK;
        loop {
            let wake_at = if self.pending.is_empty() { recheck_at } else { Instant::now() + row_backoff.delay() };
            match timeout_at(wake_at, changes.recv()).await {
                Ok(None) => return,
                Ok(Some(change)) => {
                    self.note(change);
                    row_backoff.reset();
                }
                Err(_) => {}
            }
            while let Ok(change) = changes.try_recv() {
                self.note(change);
            }
            if Instant::now() >= recheck_at {
                recheck_at = Instant::now() + RECHECK;
                for (&address, service) in &self.assigned {
                    self.pending.insert(ManualIp { service: service.clone(), address }, true);
                }
            }
            match self.write_pending().await {
                Ok(()) => retry.note_success(),
                Err(error) => {
                    if !retry.is_failing() {
                        tracing::warn!(%error, "cannot store cluster IPs in Consul; retrying");
                    }
                    retry.after(&error).await;
                }
            }
        }
    }

    fn note(&mut self, change: VirtualIpChange) {
        match change {
            VirtualIpChange::Assign { address, service } => {
                self.pending.insert(ManualIp { service: service.clone(), address }, true);
                if let Some(former) = self.assigned.insert(address, service.clone())
                    && former != service
                {
                    self.pending.remove(&ManualIp { service: former, address });
                }
            }
            VirtualIpChange::Withdraw { address, service } => {
                self.assigned.remove(&address);
                self.pending.insert(ManualIp { service, address }, false);
            }
        }
    }

    async fn write_pending(&mut self) -> Result<(), Error> {
        if self.pending.is_empty() || !self.may_write().await? {
            self.pending.clear();
            return Ok(());
        }
        for (ManualIp { service, address }, is_assigned) in self.pending.clone() {
            let is_done = match self.write(&service, address, is_assigned).await {
                Ok(is_done) => is_done,
                Err(error) if error.is_transient() => return Err(error),
                // One service's broken chain must not hold up the others. The next recheck tries it again.
                Err(error) => {
                    tracing::warn!(%error, service, %address, "cannot store a cluster IP in Consul");
                    true
                }
            };
            if is_done {
                self.pending.remove(&ManualIp { service, address });
            }
        }
        Ok(())
    }

    async fn may_write(&mut self) -> Result<bool, Error> {
        if !self.consul.servers().await?.have(Feature::ManualVirtualIps) {
            return Ok(false);
        }
        let has_the_right = self.consul.lacking(&[Right::to_write_the_mesh()]).await?.is_empty();
        if !has_the_right && !self.has_asked_for_the_right {
            self.has_asked_for_the_right = true;
            tracing::info!(
                "Envoy callers cannot fail over from a Service whose last pod is gone; for that, {GRANT_MESH_WRITE}"
            );
        }
        Ok(has_the_right)
    }

    /// Gives `false` while the service has no row to hold the address.
    async fn write(&self, service: &str, address: Ipv4Addr, is_assigned: bool) -> Result<bool, Error> {
        let row = self.consul.virtual_ips(service).await?;
        let Some(manual) = cluster_ip::edited(&row.manual, address, is_assigned) else { return Ok(true) };
        if row.allocated.is_empty() {
            return Ok(false);
        }
        if manual.len() > MAX_MANUAL_VIRTUAL_IPS {
            let full = format!("the service has {MAX_MANUAL_VIRTUAL_IPS} manual virtual IPs already");
            return Err(Error::Local(full));
        }
        let has_row = self.consul.assign_virtual_ips(service, &manual).await?;
        if has_row {
            tracing::info!(service, %address, is_assigned, "changed Consul's table of virtual IPs");
        }
        Ok(has_row)
    }
}
