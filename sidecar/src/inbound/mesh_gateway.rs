//! The requests of cluster peers to an exported HTTP service. Our own mesh gateway has ended their TLS, and names the
//! caller of each in `x-forwarded-client-cert`.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures::future::BoxFuture;
use http::{HeaderValue, Response, request::Parts};
use hyper::body::Incoming;
use moorline_model::{
    consul::catalog::MESH_GATEWAY_KIND,
    routing::{access_log::AccessLog, intentions::Source, protocol::Protocol},
};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Inbound, Origin, requests::Requests};
use crate::{
    layer_seven::{
        detect,
        message::CLIENT_CERTIFICATE,
        pool::Pool,
        refusal::{Reason, Refusal},
        server::{self, Exchange, Handler, Reply},
    },
    metrics::Peer,
    net::{relay::Remote, socket::Socket},
};

/// Past this many callers on one connection, their pools start afresh.
const MAX_POOLS: usize = 256;
/// A change to a config entry reaches a sidecar within this time.
const NEW_EXPORT_WAIT: Duration = Duration::from_secs(5);

/// Each caller's connections to the app, with the task that closes the idle ones.
type Pools = HashMap<String, (Arc<Pool>, AbortOnDropHandle<()>)>;

struct GatewayRequests {
    inbound: Arc<Inbound>,
    origin: Origin,
    pools: Mutex<Pools>,
}

pub(super) async fn serve(inbound: Arc<Inbound>, mut gateway: Socket, origin: Origin) {
    // Only the connections that are refused count as the gateway's. Its requests count as their callers'.
    let source = Source::local(MESH_GATEWAY_KIND);
    let counted = inbound.with_mtls(&source);
    let Some(_slot) = inbound.admit(gateway.socket(), &counted, origin.from) else { return };
    if origin.port.is_some() || inbound.protocol() == Protocol::Tcp {
        let cause = "a mesh gateway names its callers in HTTP, which this pod does not read on this port";
        counted.tally.note_connection();
        return inbound.deny(&gateway, &counted, cause);
    }
    let draining = inbound.connections.draining.clone();
    let Some(version) = draining.run_until_cancelled(detect::only_http(&mut gateway)).await.flatten() else { return };

    let requests = GatewayRequests { inbound, origin, pools: Mutex::default() };
    server::serve(gateway, version, Arc::new(requests), Peer::Caller(MESH_GATEWAY_KIND), &draining).await;
}

impl GatewayRequests {
    async fn caller_of(&self, head: &Parts) -> Option<(Source, HeaderValue)> {
        let lines: Vec<&HeaderValue> = head.headers.get_all(CLIENT_CERTIFICATE).iter().collect();
        let [line] = lines[..] else { return None };
        let header = line.to_str().ok()?;
        // The gateway may follow a new export or route a moment before this sidecar hears of it.
        let mut identity = self.inbound.identity.clone();
        let knows_the_peer = identity.wait_for(|identity| identity.caller_behind_gateway(header).is_some());
        let source = timeout(NEW_EXPORT_WAIT, knows_the_peer).await.ok()?.ok()?.caller_behind_gateway(header)?;
        Some((source, line.clone()))
    }

    fn pool_of(&self, source: &Source) -> Arc<Pool> {
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((pool, _)) = pools.get(source.name()) {
            return pool.clone();
        }
        if pools.len() >= MAX_POOLS {
            pools.clear();
        }
        let pool = Arc::new(Pool::default());
        let tended = pool.clone();
        let task = tokio::spawn(async move { match tended.keep_only_fresh().await {} });
        pools.insert(source.name().into(), (pool.clone(), AbortOnDropHandle::new(task)));
        pool
    }
}

impl Handler for GatewayRequests {
    fn handle(&self, exchange: Exchange) -> BoxFuture<'_, Result<(Response<Incoming>, Reply), Refusal>> {
        Box::pin(async move {
            let Some((source, certificate)) = self.caller_of(&exchange.head).await else {
                let cause = "the mesh gateway names no caller in a peer to which this service is known to be exported";
                return Err(Refusal::new(Reason::Denied, cause));
            };
            let name = source.name().to_owned();
            let requests = Requests {
                inbound: self.inbound.clone(),
                origin: self.origin,
                pool: self.pool_of(&source),
                tally: self.inbound.with_mtls(&source).tally,
                source: source.into(),
                certificate: Some(certificate),
            };
            requests.handle(exchange).await.map_err(|refusal| refusal.on_behalf_of(&name))
        })
    }

    fn access_log(&self) -> Option<(Arc<AccessLog>, IpAddr)> {
        Some((self.inbound.guards.access_log()?, self.origin.from))
    }
}
