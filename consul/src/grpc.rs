//! gRPC's framing, and the one call to Consul: signing a certificate request.

use bytes::Bytes;
use http::StatusCode;
use moorline_process::calls;
use prost::Message;

use crate::{client::Client, error::Error, transport::Response};

const SIGN: &str = "/hashicorp.consul.connectca.ConnectCAService/Sign";
/// A frame begins with a byte that says "not compressed", and four bytes of length.
const FRAME_HEAD: usize = 5;

pub fn frame(message: &impl Message) -> Bytes {
    let mut frame = vec![0];
    frame.extend((message.encoded_len() as u32).to_be_bytes());
    frame.extend(message.encode_to_vec());
    frame.into()
}

pub fn unframe<T: Message + Default>(body: &[u8]) -> Result<T, prost::DecodeError> {
    T::decode(body.get(FRAME_HEAD..).unwrap_or_default())
}

#[derive(Clone, PartialEq, Message)]
struct SignRequest {
    #[prost(string, tag = "1")]
    csr: String,
}

#[derive(Clone, PartialEq, Message)]
struct SignResponse {
    #[prost(string, tag = "2")]
    cert_pem: String,
}

impl Client {
    /// Has Consul sign a request for a key that never leaves this process. Gives the chain, in PEM.
    pub async fn sign(&self, request_pem: &str) -> Result<String, Error> {
        let token = self.token().await?;
        let outcome = self.on_any_server(|server| self.sign_on(server, request_pem, token.as_deref())).await;
        match &outcome {
            Ok(_) => self.note_success(),
            // The caller tries again, and then has a new token.
            Err(error) if error.is_unknown_token() => {
                self.replace_token(token.as_deref()).await;
            }
            Err(_) => {}
        }
        outcome.inspect_err(|_| calls::count_error(calls::CONSUL))
    }

    /// Whether a server that signs certificates answers on the gRPC port. It refuses an empty request before it looks
    /// at the token or signs anything, so this costs it nothing.
    pub(crate) async fn probe_grpc(&self) -> Result<(), Error> {
        let probe = async |server: usize| match self.sign_on(server, "", None).await {
            Ok(_) | Err(Error::Status { status: StatusCode::BAD_REQUEST | StatusCode::TOO_MANY_REQUESTS, .. }) => {
                Ok(())
            }
            Err(error) => Err(error),
        };
        // All servers are asked at once, as a port whose packets are dropped costs a whole timeout on each server.
        let probes = (0..self.shared.settings.servers.len()).map(|server| Box::pin(probe(server)));
        futures::future::select_ok(probes).await?;
        Ok(())
    }

    async fn sign_on(&self, server: usize, request_pem: &str, token: Option<&str>) -> Result<String, Error> {
        let settings = &self.shared.settings;
        let uri = &settings.servers[server];
        let origin = format!(
            "{}://{}:{}",
            uri.scheme_str().unwrap_or("https"),
            uri.host().unwrap_or_default(),
            settings.grpc_port
        );
        let head = http::Request::post(format!("{origin}{SIGN}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        let request = frame(&SignRequest { csr: request_pem.into() });
        let Response { headers, body, trailers, .. } =
            self.round_trip(&origin, head, token, request, calls::TIMEOUT).await?;

        // An error that comes with no message body has its status in the headers.
        let field = |name| trailers.get(name).or(headers.get(name)).and_then(|value| value.to_str().ok());
        if field("grpc-status") == Some(code::OK) {
            let reply: SignResponse = unframe(&body).map_err(|error| Error::Decode(error.to_string()))?;
            return Ok(reply.cert_pem);
        }
        let status = http_status_for(field("grpc-status"));
        let said = percent_encoding::percent_decode_str(field("grpc-message").unwrap_or("no gRPC answer"));
        Err(Error::Status { status, body: said.decode_utf8_lossy().into() })
    }
}

/// gRPC's status codes, as they stand in `grpc-status`.
mod code {
    pub const OK: &str = "0";
    pub const INVALID_ARGUMENT: &str = "3";
    pub const PERMISSION_DENIED: &str = "7";
    pub const RESOURCE_EXHAUSTED: &str = "8";
    pub const UNIMPLEMENTED: &str = "12";
    pub const INTERNAL: &str = "13";
    pub const UNAVAILABLE: &str = "14";
    pub const UNAUTHENTICATED: &str = "16";
}

/// With the HTTP status that means the same, callers can treat the errors of both APIs alike.
fn http_status_for(grpc_status: Option<&str>) -> StatusCode {
    match grpc_status {
        Some(code::INVALID_ARGUMENT) => StatusCode::BAD_REQUEST,
        Some(code::PERMISSION_DENIED | code::UNAUTHENTICATED) => StatusCode::FORBIDDEN,
        Some(code::RESOURCE_EXHAUSTED) => StatusCode::TOO_MANY_REQUESTS,
        Some(code::UNIMPLEMENTED) | None => StatusCode::NOT_IMPLEMENTED,
        // Consul says only "internal" while its CA starts, or its leader changes.
        Some(code::INTERNAL | code::UNAVAILABLE) => StatusCode::SERVICE_UNAVAILABLE,
        Some(_) => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
