//! Signing over gRPC, played for a Consul that is too old for it. A front lists the servers as Consul 1.16 did, and a
//! stand-in signs with the real server's CA, whose key the test chose.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use moorline_tests::*;
use rcgen::{CertificateSigningRequestParams, ExtendedKeyUsagePurpose, Issuer, KeyPair};
use serde_json::json;
use tokio::{net::TcpListener, runtime::Runtime};

/// Signs until the runtime is dropped.
fn sign_on(port: u16, issuer: Issuer<'static, KeyPair>) -> Runtime {
    let runtime = Runtime::new().unwrap();
    let issuer = Arc::new(issuer);
    let service = service_fn(move |request| sign(request, issuer.clone()));
    let listener = runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let server = http2::Builder::new(TokioExecutor::new());
            tokio::spawn(server.serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
    runtime
}

/// Answers `Sign`. The messages are read and written by hand, so that the test shares no code with the client.
///
/// A gRPC frame has one byte that says "not compressed", four for the length, and the message. The request is one string
/// in field 1, and the answer one in field 2. Such a field has one byte for its tag and, at this size, two for its length.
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
    assert_eq!(body[0], 0);
    assert_eq!(u32::from_be_bytes(body[1..5].try_into().unwrap()) as usize, body.len() - 5);
    assert_eq!(body[5], 0x0a);
    let mut request = CertificateSigningRequestParams::from_pem(std::str::from_utf8(&body[8..]).unwrap()).unwrap();
    assert_eq!(request.public_key.algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256, "Envoy takes no other curve");
    request.params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
    let pem = request.signed_by(&issuer).unwrap().pem();
    let tag_and_length = [0x12, pem.len() as u8 | 0x80, (pem.len() >> 7) as u8];
    let frame = [&[0][..], &(pem.len() as u32 + 3).to_be_bytes(), &tag_and_length, pem.as_bytes()].concat();
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), "0".parse().unwrap())]);
    Ok(Response::new(Full::new(Bytes::from(frame)).with_trailers(async { Some(Ok(trailers)) })))
}

#[test]
#[ignore = "needs the lab: make test"]
fn with_a_modern_server_the_key_stays_in_the_pod_even_while_grpc_is_shut() {
    let consul = Consul::start();
    let http = free_port();
    let grpc = free_port();
    let key = KeyPair::generate().unwrap();
    let mut settings = consul.get("connect/ca/configuration")["Config"].clone();
    settings["PrivateKey"] = key.serialize_pem().into();
    consul.put("connect/ca/configuration", &json!({"Provider": "consul", "Config": settings}));
    let roots = consul.get("connect/ca/roots");
    let root = items(&roots["Roots"]).iter().find(|root| root["Active"] == true).unwrap();
    let recording = Recording::of("1.16.1");
    let front = Front::answering(&consul, http, move |asked| {
        (asked.target == "/v1/catalog/service/consul").then(|| recording.reply("servers"))
    });

    let api = Sidecar::spawn(&consul, "api", json!({"LocalServicePort": echo("api")}), |command| {
        command.env("CONSUL_HTTP_ADDR", format!("http://127.0.0.1:{http}")).env("CONSUL_GRPC_PORT", grpc.to_string());
        command.env("CONSUL_HTTP_TOKEN", "secret").env("MOORLINE_LOG_LEVEL", "trace");
    });
    api.process.await_log("did not sign this service's certificate over gRPC");
    assert_has(&api.process.log(), &["set the chart value consul.grpcPort="]);
    let _signer = sign_on(grpc, Issuer::from_ca_cert_pem(text(&root["RootCert"]), key).unwrap());
    api.process.await_log("listeners are up");

    assert_eq!(call(Sidecar::calling(&consul, "web", "api").local_port, "hi"), "api:hi");
    assert_eq!(front.count("/agent/connect/ca/"), 0);
    assert!(!api.process.log().contains("secret"));
}
