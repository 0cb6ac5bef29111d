//! The cluster's own DNS settings, which a pod needs in order to ask consul-dataplane first.

use serde_json::{Value, json};

/// What the kubelet gives a pod with the default DNS policy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterDns {
    servers: Vec<String>,
    /// Without the first, which is the pod's own namespace under the second.
    searches: Vec<String>,
}

impl ClusterDns {
    /// From the `resolv.conf` of such a pod; `None` for any other.
    pub fn read(text: &str) -> Option<Self> {
        let values = |key| {
            text.lines()
                .filter_map(move |line| line.strip_prefix(key))
                .flat_map(str::split_whitespace)
                .map(String::from)
        };
        let (servers, searches): (Vec<_>, Vec<_>) =
            (values("nameserver").take(2).collect(), values("search").skip(1).collect());
        (!servers.is_empty() && searches.first()?.starts_with("svc.")).then_some(Self { servers, searches })
    }

    /// A `dnsConfig` that asks consul-dataplane first. It refuses what is not Consul's, and the next server is asked.
    pub fn behind_dataplane(&self, namespace: &str) -> Value {
        let own = self.searches.first().map(|services| format!("{namespace}.{services}"));
        json!({
            "nameservers": Vec::from_iter(["127.0.0.1".into()].into_iter().chain(self.servers.clone())),
            "searches": Vec::from_iter(own.into_iter().chain(self.searches.clone())),
            "options": [{"name": "ndots", "value": "5"}],
        })
    }
}
