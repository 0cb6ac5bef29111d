//! Works in a pod's network namespace from outside it.

use std::{
    fs::{self, File},
    net::IpAddr,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
    thread,
};

use anyhow::{Context, anyhow, ensure};
use moorline_model::contract::cni_plugin::Rules;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::rules;

pub struct PodNetwork(File);

impl PodNetwork {
    /// Refuses this process's own network, which is the node's.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let (pods, own) = (file.metadata()?, fs::metadata("/proc/self/ns/net")?);
        ensure!((pods.dev(), pods.ino()) != (own.dev(), own.ino()), "{} is the node's own network", path.display());
        Ok(Self(file))
    }

    pub fn write_rules(&self, wanted: &Rules, name_server: Option<IpAddr>) -> anyhow::Result<()> {
        self.inside(|| rules::apply(wanted, name_server, has_ipv6()))
    }

    pub fn has_rules(&self) -> anyhow::Result<bool> {
        self.inside(rules::are_present)
    }

    pub fn remove_rules(&self) -> anyhow::Result<()> {
        self.inside(rules::remove)
    }

    /// A network namespace belongs to a thread, so the rest of the process stays where it is.
    fn inside<T: Send>(&self, work: impl FnOnce() -> anyhow::Result<T> + Send) -> anyhow::Result<T> {
        let enter_and_work = || {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))
                .context("cannot enter the pod's network")?;
            work()
        };
        thread::scope(|scope| scope.spawn(enter_and_work).join())
            .map_err(|_| anyhow!("the work on the rules has failed"))?
    }
}

/// Whether this thread's network has an IPv6 address of global scope. The kernel lists the scope fourth.
fn has_ipv6() -> bool {
    let addresses = fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap_or_default();
    addresses.lines().any(|line| line.split_whitespace().nth(3) == Some("00"))
}
