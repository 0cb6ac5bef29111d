//! A call to an address outside the mesh. It goes through a terminating gateway if it is for one of Consul's
//! destinations, which is known by its IP address, by the server name in the app's own TLS, or by a request's host.

use std::{
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use anyhow::ensure;
use futures::future::BoxFuture;
use http::{Response, header::HOST, request::Parts, uri::Authority};
use hyper::body::Incoming;
use moorline_model::contract::traffic::Ends;
use moorline_model::routing::{
    access_log::AccessLog,
    protocol::{Protocol, ProtocolMode},
    terminating_gateway::Destination,
};

use super::{Outbound, connect, destination::ServiceDestination, requests::Requests};
use crate::{
    discovery::destinations::DestinationIndex,
    layer_seven::{
        detect::{self, FirstWords, Version},
        pool::Pool,
        refusal::Refusal,
        server::{Exchange, Handler, Reply},
        watchdog::Watchdog,
    },
    metrics::traffic::TRAFFIC,
    net::socket::Socket,
};

/// An app may connect ahead of its use, to an address that only a gateway can reach. Envoy waits as long for its first bytes.
const SILENT_APP_PATIENCE: Duration = Duration::from_secs(15);

pub struct OutsideCall {
    outbound: Arc<Outbound>,
    index: DestinationIndex,
    dialled: SocketAddr,
    /// The connections for the requests that are for no destination.
    pool: Arc<Pool>,
}

pub enum Found {
    Destination(ServiceDestination),
    /// Each request is for a destination or for none, as its host says.
    Requests(Version),
    /// The call is for no destination, and this is the connection to the address that was dialled.
    Direct(Socket),
    /// The app has reset the connection.
    Gone,
}

impl OutsideCall {
    pub fn new(outbound: &Arc<Outbound>, index: &DestinationIndex, dialled: SocketAddr) -> Self {
        Self { outbound: outbound.clone(), index: index.clone(), dialled, pool: Arc::default() }
    }

    /// The app's bytes are looked at only on a port on which a destination has a host name.
    pub async fn find(&self, app: &mut Socket) -> anyhow::Result<Found> {
        let mut destinations = self.index.on_port(self.dialled.port()).await;
        let at_address = destinations.iter().filter(|one| one.ip_address() == Some(self.dialled.ip())).collect();
        if let Some(destination) = self.index.first_allowed(at_address).await {
            return Ok(Found::Destination(self.behind_gateway(destination)));
        }
        destinations.retain(|destination| destination.ip_address().is_none());
        if destinations.is_empty() {
            return Ok(Found::Direct(self.dial_directly().await?));
        }

        let mut dial = pin!(self.dial_directly());
        let FirstWords { opening, server } = detect::read_first_words(app, dial.as_mut(), SILENT_APP_PATIENCE).await;
        match opening {
            Err(_) => return Ok(Found::Gone),
            Ok(Some(version)) => {
                let of_http = destinations.iter().filter(|one| speaks_http(one)).collect();
                if self.outbound.mode != ProtocolMode::Tcp && self.index.first_allowed(of_http).await.is_some() {
                    return Ok(Found::Requests(version));
                }
            }
            Ok(None) => {
                let host = detect::server_name(app).await.unwrap_or_default();
                let named = destinations.iter().filter(|one| !speaks_http(one) && one.has_host_name(&host)).collect();
                if let Some(destination) = self.index.first_allowed(named).await {
                    return Ok(Found::Destination(self.behind_gateway(destination)));
                }
            }
        }
        match server {
            Some(dialled) => Ok(Found::Direct(dialled?)),
            None => Ok(Found::Direct(dial.await?)),
        }
    }

    /// The destination that a call for `host` would be for, if its TLS or its requests name that host.
    pub async fn destination_of(&self, host: &str) -> Option<ServiceDestination> {
        let destinations = self.index.on_port(self.dialled.port()).await;
        let is_meant = |one: &&Destination| one.ip_address() == Some(self.dialled.ip()) || one.has_host_name(host);
        let destination = self.index.first_allowed(destinations.iter().filter(is_meant).collect()).await?;
        Some(self.behind_gateway(destination))
    }

    fn behind_gateway(&self, destination: &Destination) -> ServiceDestination {
        let sni = destination.sni(&self.outbound.identity.borrow().id);
        ServiceDestination::BehindGateway { name: destination.name.clone(), sni, protocol: destination.protocol() }
    }

    async fn dial_directly(&self) -> anyhow::Result<Socket> {
        ensure!(
            self.outbound.may_call_outside(),
            "it is outside the mesh, and this pod may call only mesh destinations"
        );
        connect::outside_the_mesh(self.dialled).await
    }

    async fn forward(&self, exchange: Exchange) -> Result<(Response<Incoming>, Reply), Refusal> {
        let destinations = self.index.on_port(self.dialled.port()).await;
        let host = host_of(&exchange.head).unwrap_or_default();
        let named = destinations.iter().filter(|one| speaks_http(one) && one.has_host_name(&host)).collect();
        if let Some(destination) = self.index.first_allowed(named).await {
            let service = self.behind_gateway(destination);
            let requests = Requests { outbound: self.outbound.clone(), service, protocol: destination.protocol() };
            return requests.forward(exchange).await;
        }

        exchange.in_flight.count_in(TRAFFIC.of(Ends::ToAddress(self.dialled)));
        let (response, lease) =
            self.pool.deliver(&exchange, Protocol::Http, || self.dial_directly(), "the server").await?;
        Ok((response, Reply { lease, watchdog: Watchdog::default(), _permits: None }))
    }
}

impl Handler for OutsideCall {
    fn handle(&self, exchange: Exchange) -> BoxFuture<'_, Result<(Response<Incoming>, Reply), Refusal>> {
        Box::pin(self.forward(exchange))
    }

    fn access_log(&self) -> Option<(Arc<AccessLog>, IpAddr)> {
        Some((self.outbound.guards.access_log()?, self.outbound.pod_address))
    }
}

fn speaks_http(destination: &Destination) -> bool {
    destination.protocol() != Protocol::Tcp
}

fn host_of(head: &Parts) -> Option<String> {
    if let Some(host) = head.uri.host() {
        return Some(host.into());
    }
    Some(Authority::try_from(head.headers.get(HOST)?.as_bytes()).ok()?.host().into())
}
