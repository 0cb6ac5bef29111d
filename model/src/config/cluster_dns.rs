//! The cluster's own DNS settings, which a pod needs in order to ask consul-dataplane first.

use serde_json::{Value, json};

/// What the kubelet gives a pod with the default DNS policy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterDns {
    servers: Vec<String>,
    /// The search domains without the first, which names the pod's own namespace.
    searches: Vec<String>,
}

impl ClusterDns {
    /// Reads the `resolv.conf` of a pod with the default DNS policy, and gives `None` for any other.
    pub fn read(text: &str) -> Option<Self> {
        let mut servers = values_of("nameserver", text);
        // A pod may have three servers, and consul-dataplane takes one of those places.
        servers.truncate(2);
        let searches: Vec<String> = values_of("search", text).into_iter().skip(1).collect();
        if servers.is_empty() || !searches.first()?.starts_with("svc.") {
            return None;
        }
        Some(Self { servers, searches })
    }

    /// A `dnsConfig` that asks consul-dataplane first. It refuses what is not Consul's, and the next server is asked.
    pub fn behind_dataplane(&self, namespace: &str) -> Value {
        let mut servers = self.servers.clone();
        servers.insert(0, "127.0.0.1".into());
        let mut searches = self.searches.clone();
        if let Some(services_domain) = self.searches.first() {
            searches.insert(0, format!("{namespace}.{services_domain}"));
        }
        json!({"nameservers": servers, "searches": searches, "options": [{"name": "ndots", "value": "5"}]})
    }
}

fn values_of(keyword: &str, resolv_conf: &str) -> Vec<String> {
    let lines = resolv_conf.lines().filter_map(|line| line.strip_prefix(keyword));
    lines.flat_map(str::split_whitespace).map(String::from).collect()
}
