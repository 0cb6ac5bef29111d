//! The local listener of an upstream that the pod lists.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use moorline_model::{
    consul::upstream::{DestinationType, Upstream},
    routing::chain::Target,
};
use tokio::{net::TcpStream, time::Instant};

use super::{AnyInstance, Link, Outbound};
use crate::{
    discovery::{
        Instances,
        watches::{LOOKUP, Watched},
    },
    net::connections::{self, Connections},
    outbound,
    tasks::BackgroundTasks,
};

struct Listed {
    upstream: Upstream,
    outbound: Arc<Outbound>,
    query: Option<Watched<Arc<Instances>>>,
}

/// Gives the wait for its first instances. That is short: an upstream that Consul cannot answer for, such as one in
/// a lost datacenter, must not keep the app from starting.
pub fn start(
    upstream: &Upstream,
    outbound: &Arc<Outbound>,
    connections: &Arc<Connections>,
    tasks: &mut BackgroundTasks,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let name = &upstream.destination_name;
    let listener = connections::listen(upstream.listen_address()).with_context(|| format!("upstream {name}"))?;
    if let Some(feature) = upstream.beyond_layer_four() {
        tracing::error!(upstream = name, "[needs-dataplane] refusing this upstream's connections: it needs {feature}");
    }
    let query = (upstream.destination_type == DestinationType::PreparedQuery).then(|| outbound.discovery.query(name));
    let listed = Arc::new(Listed { upstream: upstream.clone(), outbound: outbound.clone(), query });
    let discovered = listed.clone().discovered();
    tasks.spawn(outbound::serve(listener, name.clone(), connections.clone(), move |app| listed.clone().carry(app)));
    Ok(discovered)
}

impl Listed {
    async fn discovered(self: Arc<Self>) {
        let (Upstream { destination_name, datacenter, .. }, discovery) = (&self.upstream, &self.outbound.discovery);
        let deadline = Instant::now() + LOOKUP;
        if let Some(mut query) = self.query.clone() {
            query.until(deadline, |_| true).await;
        } else if self.upstream.beyond_layer_four().is_none() {
            let plan = discovery.plan(destination_name, datacenter).until(deadline, |_| true).await.unwrap_or_default();
            for target in plan.branches.iter().filter_map(|(_, targets)| targets.first()) {
                discovery.instances(target).until(deadline, |_| true).await;
            }
        }
    }

    async fn carry(self: Arc<Self>, app: TcpStream) {
        let link = Box::pin(self.dial()).await;
        outbound::carry(app, &self.upstream.destination_name, link).await;
    }

    async fn dial(&self) -> anyhow::Result<Link> {
        let upstream = &self.upstream;
        if let Some(feature) = upstream.beyond_layer_four() {
            return Err(anyhow!("[needs-dataplane] it needs {feature}"));
        }
        let Some(mut query) = self.query.clone() else {
            return self.outbound.by_rules(&upstream.destination_name, &upstream.datacenter, &AnyInstance).await;
        };
        let found =
            query.until(Instant::now() + LOOKUP, |_| true).await.context("Consul has not answered the query yet")?;
        self.outbound.among(&[(&Target::default(), found)], &AnyInstance).await
    }
}
