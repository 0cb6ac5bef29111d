//! What only a current Consul does, played by a front before the real, older one: it says that it is modern, and
//! signs certificate requests over gRPC. Its CA is the real server's, whose key the test chose.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn, service::service_fn};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use moorline_tests::*;
use rcgen::{CertificateSigningRequestParams, ExtendedKeyUsagePurpose, Issuer, KeyPair};
use serde_json::json;
use tokio::{net::TcpListener, runtime::Runtime};

pub struct Front {
    paths: Arc<Mutex<Vec<String>>>,
    runtime: Runtime,
}

impl Front {
    pub fn start(consul: &Consul, port: u16, is_modern: bool) -> Self {
        let this = Self { paths: Arc::default(), runtime: Runtime::new().unwrap() };
        let (paths, url, client) =
            (this.paths.clone(), consul.url.clone(), Client::builder(TokioExecutor::new()).build_http());
        let forward = service_fn(move |mut request: Request<Incoming>| {
            paths.lock().unwrap().push(request.uri().path().into());
            *request.uri_mut() = format!("{url}{}", request.uri()).parse().unwrap();
            let response = client.request(request);
            async move {
                let mut response = response.await?;
                if is_modern {
                    response.headers_mut().insert("x-consul-default-acl-policy", "allow".parse().unwrap());
                }
                anyhow::Ok(response)
            }
        });
        let listener = this.runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        this.runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(conn::http1::Builder::new().serve_connection(TokioIo::new(stream), forward.clone()));
            }
        });
        this
    }

    /// How many requests so far had a path with `part` in it.
    pub fn count(&self, part: &str) -> usize {
        self.paths.lock().unwrap().iter().filter(|path| path.contains(part)).count()
    }

    fn sign_on(&self, port: u16, issuer: Issuer<'static, KeyPair>) {
        let issuer = Arc::new(issuer);
        let service = service_fn(move |request| sign(request, issuer.clone()));
        let listener = self.runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        self.runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(
                    conn::http2::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(stream), service.clone()),
                );
            }
        });
    }
}

/// The request is one string in field 1, and the answer one in field 2. Their lengths take two bytes.
async fn sign(
    request: Request<Incoming>,
    issuer: Arc<Issuer<'static, KeyPair>>,
) -> Result<Response<impl hyper::body::Body<Data = Bytes, Error = Infallible>>, Infallible> {
    assert_eq!(request.uri().path(), "/hashicorp.consul.connectca.ConnectCAService/Sign");
    assert_eq!(
        [&request.headers()["content-type"], &request.headers()["x-consul-token"]],
        ["application/grpc", "secret"]
    );
    let body = request.into_body().collect().await.unwrap().to_bytes();
    assert_eq!(
        (body[0], u32::from_be_bytes(body[1..5].try_into().unwrap()) as usize, body[5]),
        (0, body.len() - 5, 0x0a)
    );
    let mut request = CertificateSigningRequestParams::from_pem(std::str::from_utf8(&body[8..]).unwrap()).unwrap();
    request.params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
    let pem = request.signed_by(&issuer).unwrap().pem();
    let length = [0x12, pem.len() as u8 | 0x80, (pem.len() >> 7) as u8];
    let frame = [&[0][..], &(pem.len() as u32 + 3).to_be_bytes(), &length, pem.as_bytes()].concat();
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), "0".parse().unwrap())]);
    Ok(Response::new(Full::new(Bytes::from(frame)).with_trailers(async { Some(Ok(trailers)) })))
}

#[test]
#[ignore = "needs the lab: make test"]
fn with_a_modern_server_the_key_stays_in_the_pod_even_while_grpc_is_shut() {
    let (consul, http, grpc) = (Consul::start(), free_port(), free_port());
    let key = KeyPair::generate().unwrap();
    let mut settings = consul.get("connect/ca/configuration")["Config"].clone();
    settings["PrivateKey"] = key.serialize_pem().into();
    consul.put("connect/ca/configuration", &json!({"Provider": "consul", "Config": settings}));
    let roots = consul.get("connect/ca/roots");
    let root = items(&roots["Roots"]).iter().find(|root| root["Active"] == true).unwrap();
    let front = Front::start(&consul, http, true);

    let api = Sidecar::spawn(&consul, "api", json!({"LocalServicePort": echo("api")}), |command| {
        command.env("CONSUL_HTTP_ADDR", format!("http://127.0.0.1:{http}")).env("CONSUL_GRPC_PORT", grpc.to_string());
        command.env("CONSUL_HTTP_TOKEN", "secret").env("MOORLINE_LOG_LEVEL", "trace");
    });
    api.process.await_log("did not sign this service's certificate over gRPC");
    front.sign_on(grpc, Issuer::from_ca_cert_pem(text(&root["RootCert"]), key).unwrap());
    api.process.await_log("listeners are up");

    assert_eq!(call(Sidecar::calling(&consul, "web", "api").local_port, "hi"), "api:hi");
    assert!(front.paths.lock().unwrap().iter().all(|path| !path.contains("/leaf/")));
    assert!(!api.process.log().contains("secret"));
}
