//! What a replica is told beside the chart's values.

use moorline_certs::Names;
use moorline_model::config::Config;

pub struct Options {
    /// The name of the webhook's Service and of the Lease.
    pub name: String,
    /// The namespace of both.
    pub namespace: String,
    /// Further names or addresses for the serving certificate.
    pub extra_hosts: Vec<String>,
    pub webhook_port: u16,
    pub status_port: u16,
}

impl Options {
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
