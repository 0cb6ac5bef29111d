//! Clients and servers that know nothing of the sidecar: curl, a WebSocket library and a gRPC library.

use std::{convert::Infallible, process::Command};

use futures::{StreamExt, channel::mpsc, stream::BoxStream};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use tonic::{Code, Status, Streaming};
use tonic_prost::ProstCodec;
use tungstenite::Message;

use super::*;

#[test]
#[ignore = "needs the lab: make test"]
fn curl_uploads_in_every_version() {
    let mesh = Mesh::start();
    let _api = mesh.instance("api");
    let web = mesh.caller();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, vec![b'x'; 3_000_000]).unwrap();
    for version in ["--http1.0", "--http1.1", "--http2-prior-knowledge"] {
        let mut curl = Command::new("curl");
        curl.args(["-fsS", "--noproxy", "*", version, &format!("http://127.0.0.1:{}/up", web.local_port()), "-T"]);
        assert_has(&run(curl.arg(file.path())), &[r#""length":3000000"#, "x-forwarded-client-cert"]);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_websocket_outlasts_its_routes_timeout() {
    let listener = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let mesh = Mesh::start();
    let route = json!({"Match": {"HTTP": {"PathPrefix": "/"}}, "Destination": {"RequestTimeout": "2s"}});
    mesh.consul.configure("service-router", "api", json!({"Routes": [route]}));
    let _api = mesh.callee(listener.local_addr().unwrap().port());
    let web = mesh.caller();
    std::thread::spawn(move || {
        // A sidecar may first open a connection on which it only listens.
        let mut socket = listener.incoming().find_map(|stream| tungstenite::accept(stream.unwrap()).ok()).unwrap();
        while let Ok(message) = socket.read() {
            let _ = socket.send(message);
        }
        drop(listener);
    });

    let (mut socket, _) = tungstenite::client("ws://api/chat", connect(web.local_port()).unwrap()).unwrap();
    // Nobody accepts this later request, so its end shows that the timeout has passed.
    assert_eq!(web.http_1().get("/").status, 504);
    for message in [Message::text("hello"), Message::binary(vec![7; 1 << 20])] {
        socket.send(message.clone()).unwrap();
        assert!(socket.read().unwrap() == message);
    }
}

/// Answers each message as it comes, and ends with a status of its own.
async fn shout(request: http::Request<Incoming>) -> Result<Response<tonic::body::Body>, Infallible> {
    let method = tower::service_fn(|request: tonic::Request<Streaming<String>>| async {
        let answers = request.into_inner().map(|message| Ok(message?.to_uppercase()));
        let answers: BoxStream<'static, _> =
            answers.chain(futures::stream::iter([Err(Status::aborted("enough"))])).boxed();
        Ok::<_, Status>(tonic::Response::new(answers))
    });
    Ok(tonic::server::Grpc::new(ProstCodec::<String, String>::default()).streaming(method, request).await)
}

#[test]
#[ignore = "needs the lab: make test"]
fn grpc_streams_both_ways_and_keeps_its_status_and_a_denial_is_one_too() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind(("127.0.0.1", free_port()))).unwrap();
    // Consul says `http` here, as it does for the gRPC services of many meshes.
    let mesh = Mesh::start();
    mesh.intend(json!({"Permissions": [{"Action": "deny", "HTTP": {"PathExact": "/test.Voice/Whisper"}}]}));
    let api = mesh.callee(listener.local_addr().unwrap().port());
    let web = mesh.caller();
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service_fn(shout)),
            );
        }
    });

    runtime.block_on(async {
        let channel = Client::builder(TokioExecutor::new()).http2_only(true).build_http();
        let origin = format!("http://127.0.0.1:{}", web.local_port()).parse().unwrap();
        let mut client = tonic::client::Grpc::with_origin(channel, origin);
        let mut start = async |method: &str| {
            let (sender, messages) = mpsc::unbounded::<String>();
            let codec = ProstCodec::<String, String>::default();
            (sender, client.streaming(tonic::Request::new(messages), method.parse().unwrap(), codec).await)
        };

        let (sender, answers) = start("/test.Voice/Shout").await;
        let mut answers = answers.unwrap().into_inner();
        for word in ["one".to_owned(), "two".repeat(500_000)] {
            sender.unbounded_send(word.clone()).unwrap();
            assert!(answers.message().await.unwrap() == Some(word.to_uppercase()));
        }
        drop(sender);
        assert_eq!(answers.message().await.unwrap_err().code(), Code::Aborted);

        let denied = start("/test.Voice/Whisper").await.1.unwrap_err();
        assert_eq!(denied.code(), Code::PermissionDenied);
        assert_has(denied.message(), &["a permission of its intention denies it"]);
    });
    api.await_metric(r#"requests_total{direction="inbound",peer="web",target="",code="200",grpc_status="10"} 1"#);

    // This is one gRPC frame, with a string of two letters.
    let message = |word: &str| format!("\0\0\0\0\x04\n\x02{word}");
    mesh.consul.configure("service-defaults", "api", json!({"Protocol": "grpc"}));
    let bridged = until("an HTTP/1.1 caller is answered", || {
        let headers = [("content-type", "application/grpc"), ("te", "trailers")];
        let answer = web.http_1().send("POST", "/test.Voice/Shout", &headers, message("hi").into()).ok()?;
        (answer.body == message("HI")).then_some(answer)
    });
    assert_eq!((bridged.status, bridged.header("grpc-status"), bridged.header("grpc-message")), (503, "10", "enough"));
}
