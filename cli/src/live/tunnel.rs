//! Reaches Consul and pods from outside the cluster.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use http::{Request, StatusCode, Uri, header::HOST};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use moorline_consul::{Client, Settings};
use moorline_model::{
    config::Config,
    contract::injected_pod::env::CONSUL_ADDRESS,
    kubernetes::{EndpointSlice, Pod, Service},
};
use moorline_process::env;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
};

use super::{Cluster, ENDPOINT_SLICES, SECRETS, SERVICES, TIMEOUT, explain_error};

/// The longest answer that is asked of a pod is a replica's list of the pods that it serves.
const MAX_ANSWER: usize = 4 << 20;

/// The user's token goes only where the user or the chart says, never to an address from a pod's spec.
pub async fn reach_consul(cluster: &Cluster, config: Option<&Config>) -> anyhow::Result<Client> {
    let mut settings = Settings::from_env()?;
    if env::optional(CONSUL_ADDRESS).is_some() {
        return Client::new(settings);
    }
    let consul = &config.context("its address is in the chart's values; set CONSUL_HTTP_ADDR or pass --values")?.consul;
    settings.set_address(&consul.address)?;
    if settings.tls.ca_pem.is_empty() && consul.uses_tls() {
        settings.tls.ca_pem = ca_certificate(cluster, consul).await?;
    }
    let server = settings.servers[0].clone();
    if settings.tls.server_name.is_none() && !consul.tls.server_name.is_empty() {
        settings.tls.server_name = Some(consul.tls.server_name.clone());
    }
    if let Some(address) = locate(cluster, &server).await? {
        // The certificate is for the name in the chart, and not for the address that leads there.
        if settings.tls.server_name.is_none() {
            settings.tls.server_name = server.host().map(String::from);
        }
        settings.set_address(&format!("{}://{address}", server.scheme_str().unwrap_or("http")))?;
    }
    Client::new(settings)
}

async fn ca_certificate(cluster: &Cluster, consul: &moorline_model::config::Consul) -> anyhow::Result<String> {
    let reference = &consul.tls.ca_cert;
    if !consul.tls.ca_pem.is_empty() || reference.secret_name.is_empty() {
        return Ok(consul.tls.ca_pem.clone());
    }
    anyhow::ensure!(
        !reference.namespace.is_empty(),
        "values do not tell in which namespace the Secret {} is; set CONSUL_CACERT to a file with Consul's CA",
        reference.secret_name
    );
    let secret =
        cluster.get(SECRETS, Some(&reference.namespace), &reference.secret_name).await.context("set CONSUL_CACERT")?;
    let encoded = secret.unwrap_or_default()["data"][&reference.secret_key].clone();
    let Ok(k8s_openapi::ByteString(pem)) = serde_json::from_value(encoded) else {
        anyhow::bail!("the Secret with Consul's CA is missing; set CONSUL_CACERT");
    };
    Ok(String::from_utf8(pem)?)
}

/// An address that works from here, if `server` names a Service of the cluster.
async fn locate(cluster: &Cluster, server: &Uri) -> anyhow::Result<Option<SocketAddr>> {
    let labels: Vec<&str> = server.host().unwrap_or_default().split('.').collect();
    let ([name, namespace] | [name, namespace, "svc", ..] | [_, name, namespace, "svc", ..]) = labels[..] else {
        return Ok(None);
    };
    let Some(service) = cluster.get(SERVICES, Some(namespace), name).await? else { return Ok(None) };
    let service: Service = super::parse(&service)?;
    let port = server.port_u16().unwrap_or(if server.scheme_str() == Some("https") { 443 } else { 80 });
    let port_name = service.spec.ports.iter().find(|known| known.port == port).map(|known| known.name.as_str());

    let selector = format!("kubernetes.io/service-name={name}");
    for slice in cluster.list(ENDPOINT_SLICES, Some(namespace), &selector).await? {
        let slice: EndpointSlice = super::parse(&slice)?;
        let Some(endpoint) = slice.endpoints.iter().find(|endpoint| endpoint.conditions.ready != Some(false)) else {
            continue;
        };
        let target = slice.ports.iter().find(|target| Some(target.name.as_str()) == port_name && target.port != 0);
        let port = target.map_or(port, |target| target.port);
        let pod = &endpoint.target_ref.name;
        if !pod.is_empty() {
            return Ok(Some(forward(cluster, namespace, pod, port).await?));
        }
        // The Service only points at a server outside the cluster.
        let address = endpoint.addresses.first().map_or("", String::as_str).parse()?;
        return Ok(Some(SocketAddr::new(address, port)));
    }
    anyhow::bail!("Service {namespace}/{name} has no ready endpoint")
}

/// The status and the text that a pod answers over HTTP. The port may be one on the pod's loopback.
pub async fn ask_pod(
    cluster: &Cluster,
    pod: &Pod,
    port: u16,
    path: &str,
    patience: Duration,
) -> anyhow::Result<(StatusCode, String)> {
    let ask = async {
        let stream = open(&cluster.client, &pod.metadata.namespace, &pod.metadata.name, port).await?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request = Request::get(path).header(HOST, "localhost").body(Empty::<Bytes>::new())?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_ANSWER).collect().await.map_err(anyhow::Error::msg)?;
        Ok((head.status, String::from_utf8_lossy(&body.to_bytes()).into_owned()))
    };
    tokio::time::timeout(patience, ask).await.unwrap_or_else(|_| Err(anyhow::anyhow!("it does not answer")))
}

/// The text of a successful answer to [`ask_pod`].
pub async fn get_from_pod(cluster: &Cluster, pod: &Pod, port: u16, path: &str) -> anyhow::Result<String> {
    let cannot_ask = || format!("pod {} cannot be asked", pod.metadata.path());
    let (status, text) = ask_pod(cluster, pod, port, path, TIMEOUT).await.with_context(cannot_ask)?;
    anyhow::ensure!(status.is_success(), "{}: it answers {status}", cannot_ask());
    Ok(text)
}

async fn open(
    client: &kube::Client,
    namespace: &str,
    pod: &str,
    port: u16,
) -> anyhow::Result<impl AsyncRead + AsyncWrite + Unpin + use<>> {
    let pods = kube::Api::<k8s_openapi::api::core::v1::Pod>::namespaced(client.clone(), namespace);
    let tunnel = pods.portforward(pod, &[port]).await;
    let mut tunnel =
        tunnel.map_err(|error| explain_error(error, "get and create", "pods/portforward", Some(namespace)))?;
    tunnel.take_stream(port).context("the port-forward has no stream")
}

/// A port on loopback that leads to the pod's, for as long as this process runs.
async fn forward(cluster: &Cluster, namespace: &str, pod: &str, port: u16) -> anyhow::Result<SocketAddr> {
    let (client, namespace, pod) = (cluster.client.clone(), namespace.to_owned(), pod.to_owned());
    // The first is opened here, so that a refusal reaches the user.
    let mut spare = Some(open(&client, &namespace, &pod, port).await?);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((mut local, _)) = listener.accept().await {
            let remote =
                if let Some(spare) = spare.take() { Ok(spare) } else { open(&client, &namespace, &pod, port).await };
            if let Ok(mut remote) = remote {
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut local, &mut remote).await });
            }
        }
    });
    Ok(address)
}
