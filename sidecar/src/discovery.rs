//! The instances of an upstream.

use std::{sync::Arc, time::Duration};

use moorline_consul::{
    Client,
    catalog::{self, Health, QueryAnswer},
};
use moorline_model::{
    catalog::{Check, Status},
    mesh,
    upstream::{DestinationType, Upstream},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::proxy::Tasks;

/// Instances that vanish while passing were most likely lost by Consul, and their controller will put them back.
const VANISHED_GRACE: Duration = Duration::from_secs(10);
/// A prepared query cannot block.
const QUERY_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub host: String,
    pub port: u16,
    /// With `datacenter`, the identity that it must prove. Empty is our own datacenter.
    pub service: String,
    pub datacenter: String,
}

/// `None` until Consul has answered.
pub type Instances = watch::Receiver<Option<Arc<[Endpoint]>>>;
type Sender = watch::Sender<Option<Arc<[Endpoint]>>>;

pub fn follow(consul: &Client, upstream: &Upstream, tasks: &mut Tasks) -> Instances {
    let (sender, instances) = watch::channel(None);
    let (consul, upstream) = (consul.clone(), upstream.clone());
    if let Some(feature) = upstream.beyond_layer_four() {
        tracing::error!(
            upstream = upstream.destination_name,
            "[needs-dataplane] refusing this upstream's connections: it needs {feature}"
        );
        sender.send_replace(Some(Arc::default()));
    } else if upstream.destination_type == DestinationType::PreparedQuery {
        tasks.spawn(poll_query(consul, upstream.destination_name, sender));
    } else {
        tasks.spawn(watch_service(consul, upstream.destination_name, upstream.datacenter, sender));
    }
    instances
}

pub async fn first_answer(instances: &mut Instances) -> Arc<[Endpoint]> {
    instances.wait_for(Option::is_some).await.ok().and_then(|known| known.clone()).unwrap_or_default()
}

/// Lower is better; `None` gets no traffic.
fn rank(health: &Health) -> Option<Status> {
    let is_bearable = |check: &Check| check.status != Status::Critical || mesh::blames_only_the_node(check);
    health.checks.iter().all(is_bearable).then(|| health.status())
}

/// The passing instances; failing those, the ones with a warning; and last, those whose node has gone silent.
fn usable(listed: &[Health], service: &str, datacenter: &str) -> Arc<[Endpoint]> {
    let best = listed.iter().filter_map(rank).min();
    let endpoint = |health: &Health| Endpoint {
        host: health.host().into(),
        port: health.service.port,
        service: service.into(),
        datacenter: datacenter.into(),
    };
    listed.iter().filter(|health| best.is_some() && rank(health) == best).map(endpoint).collect()
}

async fn watch_service(consul: Client, service: String, datacenter: String, sender: Sender) {
    let mut watch = consul.watch(Health::of_proxies(&service, &datacenter));
    let what = format!("the instances of {service}");
    loop {
        let mut listed: Vec<Health> = watch.next_good(&what, catalog::list).await;
        if listed.is_empty() && sender.borrow().as_ref().is_some_and(|known| !known.is_empty()) {
            let comeback = async {
                while listed.is_empty() {
                    listed = watch.next_good(&what, catalog::list).await;
                }
            };
            let _ = timeout(VANISHED_GRACE, comeback).await;
        }
        sender.send_replace(Some(usable(&listed, &service, &datacenter)));
    }
}

async fn poll_query(consul: Client, name: String, sender: Sender) {
    let mut watch = consul.watch(QueryAnswer::request(&name));
    watch.set_wait(QUERY_PERIOD);
    let what = format!("the prepared query {name}");
    loop {
        let answer: QueryAnswer = watch.next_good(&what, |reply| reply.json()).await;
        sender.send_replace(Some(usable(&answer.nodes, &answer.service, &answer.datacenter)));
        sleep(QUERY_PERIOD).await;
    }
}
