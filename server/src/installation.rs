//! What the chart's values leave to the surroundings: the way to Consul, and the cluster's id. The commands that act on
//! an installation use this too, so that they agree with its replicas.

use anyhow::Context;
use moorline_consul::Settings;
use moorline_model::{
    config::Config, consul::catalog::ClusterId, contract::injected_pod::env::CONSUL_ADDRESS, kubernetes::Namespace,
};
use moorline_process::env;

/// The `CONSUL_*` variables win over the values. This also gives `config` the CA that injected pods need.
pub fn consul_settings(config: &mut Config) -> anyhow::Result<Settings> {
    let mut settings = Settings::from_env()?;
    if env::optional(CONSUL_ADDRESS).is_none() {
        settings.set_address(&config.consul.address)?;
    }
    settings.grpc_port = config.consul.grpc_port;

    let tls = &mut config.consul.tls;
    if settings.tls.ca_pem.is_empty() {
        settings.tls.ca_pem.clone_from(&tls.ca_pem);
    }
    if settings.tls.server_name.is_none() && !tls.server_name.is_empty() {
        settings.tls.server_name = Some(tls.server_name.clone());
    }
    // The CA goes into every pod's spec, so a key that shares its file must stay behind.
    tls.ca_pem = settings.tls.certificates_only();
    Ok(settings)
}

/// The id in the values, or else the one that follows from the namespace `kube-system`.
pub async fn cluster_id(kubernetes: &kube::Client, config: &Config) -> anyhow::Result<ClusterId> {
    if !config.cluster_id.is_empty() {
        return ClusterId::parse(&config.cluster_id).map_err(anyhow::Error::msg);
    }
    let kube_system = moorline_cluster::get::<Namespace>(kubernetes, None, "kube-system").await?;
    let kube_system = kube_system.context("there is no namespace kube-system")?;
    ClusterId::from_uid(&kube_system.metadata.uid).map_err(anyhow::Error::msg)
}
