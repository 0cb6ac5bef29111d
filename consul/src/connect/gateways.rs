//! Finds the gateways that others run.

use moorline_model::consul::catalog::MESH_GATEWAY_KIND;

use crate::{
    catalog::{self, Health, Names, Summary},
    client::Client,
    connect,
    error::Error,
    message::{reply::Reply, request::Request},
};

/// Mesh gateways may have any name.
pub fn mesh_gateway_names(datacenter: &str) -> Request {
    catalog::names().query("dc", datacenter).query("filter", format!("ServiceKind == \"{MESH_GATEWAY_KIND}\""))
}

pub fn terminating_gateway_entries() -> Request {
    connect::config_entries("terminating-gateway")
}

impl Client {
    /// `names` is the reply to [`mesh_gateway_names`].
    pub async fn mesh_gateways(&self, names: &Reply, datacenter: &str) -> Result<Vec<Health>, Error> {
        let mut names: Vec<String> = names.json::<Names>()?.into_keys().collect();
        // Servers before 1.14 ignore the filter, and so list even themselves.
        if names.iter().any(|name| name == "consul") {
            names = self.mesh_gateway_names_of_old_servers(datacenter).await?;
        }

        let mut gateways = Vec::new();
        for name in names {
            let reply = self.send(&Health::of_service(&name, datacenter).stale()).await?;
            gateways.extend(catalog::list::<Health>(&reply)?);
        }
        gateways.retain(|health| health.service.kind == MESH_GATEWAY_KIND);
        Ok(gateways)
    }

    async fn mesh_gateway_names_of_old_servers(&self, datacenter: &str) -> Result<Vec<String>, Error> {
        let mut summaries: Vec<Summary> =
            catalog::list(&self.send(&Summary::request().query("dc", datacenter)).await?)?;
        summaries.retain(|summary| summary.kind == MESH_GATEWAY_KIND);
        Ok(summaries.into_iter().map(|summary| summary.name).collect())
    }
}
