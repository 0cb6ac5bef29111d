//! What a replica is told beside the chart's values.

use std::net::{IpAddr, SocketAddr};

use moorline_certs::Names;
use moorline_cluster::Name;
use moorline_model::config::Config;
use moorline_webhook::StreamAddress;

pub struct Options {
    /// The name of the webhook's Service and of the Lease.
    pub name: String,
    /// The namespace of both.
    pub namespace: String,
    /// Further names or addresses for the serving certificate.
    pub extra_hosts: Vec<String>,
    pub webhook_port: u16,
    pub status_port: u16,
    /// With `None` it is the usual port, or any free one if another process has that.
    pub discovery_port: Option<u16>,
    /// Where new pods' sidecars ask for their stream, each as a host with a port.
    pub discovery_addresses: Vec<String>,
}

impl Options {
    /// `port` is the one on which the stream is served. A replica with further hosts runs outside its Service.
    pub(crate) fn stream_address(&self, port: u16) -> StreamAddress {
        if !self.discovery_addresses.is_empty() {
            return StreamAddress::Given(self.discovery_addresses.clone());
        }
        if self.extra_hosts.is_empty() {
            return StreamAddress::Service(Name::new(&self.namespace, &self.name));
        }
        let with_port = |host: &String| match host.parse::<IpAddr>() {
            Ok(address) => SocketAddr::new(address, port).to_string(),
            Err(_) => format!("{host}:{port}"),
        };
        StreamAddress::Given(self.extra_hosts.iter().map(with_port).collect())
    }

    pub(crate) fn certificate_names(&self, config: &Config) -> Names {
        let Self { name, namespace, .. } = self;
        let mut hosts = vec![format!("{name}.{namespace}.svc")];
        hosts.extend_from_slice(&self.extra_hosts);

        let users_secret = &config.webhook.tls.secret_name;
        let is_provided = !users_secret.is_empty();
        Names {
            is_provided,
            namespace: namespace.clone(),
            secret: if is_provided { users_secret.clone() } else { format!("{name}-ca") },
            configuration: format!("{name}-{namespace}"),
            hosts,
        }
    }
}
