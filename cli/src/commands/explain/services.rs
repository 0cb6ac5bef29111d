//! Finds the Kubernetes Service that a call is for.

use std::net::IpAddr;

use moorline_model::{
    checks::{
        call::{CalledService, Target},
        cross_workload::is_typo_of,
    },
    kubernetes::{Pod, Service, workload::Kind},
};

use crate::{
    live::{self, Cluster},
    output,
};

/// More names than this are no longer a hint.
const MAX_SIMILAR: usize = 3;

pub struct Services<'a> {
    cluster: &'a Cluster,
    all: Vec<Service>,
}

impl<'a> Services<'a> {
    /// A user who may not list every Service gets those of the namespaces that the host can name.
    pub async fn read(cluster: &'a Cluster, target: &Target) -> anyhow::Result<Self> {
        if let Ok(all) = cluster.list_as(live::SERVICES, None, "").await {
            return Ok(Self { cluster, all });
        }
        let mut all: Vec<Service> = cluster.list_as(live::SERVICES, Some(&cluster.namespace), "").await?;
        for host in target.service_hosts(&cluster.namespace).iter().filter(|host| host.namespace != cluster.namespace) {
            all.extend(cluster.list_as::<Service>(live::SERVICES, Some(host.namespace), "").await.unwrap_or_default());
        }
        Ok(Self { cluster, all })
    }

    pub fn at(&self, address: IpAddr) -> Option<&Service> {
        self.all.iter().find(|service| service.cluster_ips().any(|own| own == address))
    }

    /// The Service, with the host name of the one pod of it that the target picks.
    pub fn named_by<'b>(&self, target: &'b Target, own_namespace: &'b str) -> Option<(&Service, Option<&'b str>)> {
        if let Some(address) = target.address() {
            return Some((self.at(address)?, None));
        }
        for host in target.service_hosts(own_namespace) {
            let is_named =
                |service: &&Service| service.metadata.namespace == host.namespace && service.name() == host.service;
            // An ExternalName is only another name, so the address that it leads to decides.
            if let Some(service) =
                self.all.iter().find(is_named).filter(|service| service.spec.external_name.is_empty())
            {
                return Some((service, host.pod));
            }
        }
        None
    }

    /// The hosts of the Services with the same name elsewhere, and then of those in the namespace with nearly that name.
    pub fn similar_to(&self, target: &Target, own_namespace: &str) -> Vec<String> {
        let name = target.host.split('.').next().unwrap_or_default();
        let same = self.all.iter().filter(|service| service.name() == name);
        let namespace = target.host.split('.').nth(1).unwrap_or(own_namespace);
        let near = self.all.iter().filter(|service| {
            service.metadata.namespace == namespace && service.name() != name && is_typo_of(service.name(), name)
        });
        same.chain(near)
            .take(MAX_SIMILAR)
            .map(|service| format!("{}.{}", service.name(), service.metadata.namespace))
            .collect()
    }

    /// Gives `None` where its pods may not be listed, so that it is not taken for one without pods.
    pub async fn with_pods(&self, service: &Service) -> Option<CalledService> {
        let mut pods: Vec<Pod> = Vec::new();
        if let Some(selector) = service.selector() {
            let labels: Vec<String> = selector.iter().map(|(key, value)| format!("{key}={value}")).collect();
            let listed =
                self.cluster.list_as(Kind::Pod.api(), Some(&service.metadata.namespace), &labels.join(",")).await;
            pods = listed
                .inspect_err(|error| output::note(&format!("note: the Service is left out, as {error:#}")))
                .ok()?;
            pods.retain(|pod| !pod.has_ended());
        }
        Some(CalledService { service: service.clone(), pods })
    }
}
