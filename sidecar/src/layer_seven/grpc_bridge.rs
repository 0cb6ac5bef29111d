//! Serves a gRPC call to an HTTP/1.1 caller, as Envoy's bridge does. gRPC's trailers are unannounced, and would be lost.

use bytes::Bytes;
use http::{StatusCode, Version, header::CONTENT_LENGTH, request, response};
use http_body_util::BodyExt;
use tokio::sync::Semaphore;

use super::{
    message,
    refusal::{Reason, Refusal},
    response_body::ResponseBody,
};

/// The status comes last and must be sent first, so the whole answer is held meanwhile.
const MAX_ANSWER: usize = 1 << 20;
/// All unfinished answers together may have this many bytes.
static ROOM: Semaphore = Semaphore::const_new(8 << 20);

pub(super) fn is_needed_by(request: &request::Parts) -> bool {
    request.version != Version::HTTP_2 && message::is_grpc(&request.headers)
}

/// Gives the whole body, and moves its trailers into `head`. A call that has failed gets the status 503.
pub(super) async fn gather(head: &mut response::Parts, mut body: ResponseBody) -> Result<Bytes, Refusal> {
    let mut whole = Vec::new();
    let mut room = ROOM.try_acquire_many(0).map_err(|_| too_large())?;
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| Refusal::new(Reason::Reset, "the answer has broken off"))?;
        if let Some(data) = frame.data_ref() {
            let taken =
                ROOM.try_acquire_many(data.len() as u32).ok().filter(|_| whole.len() + data.len() <= MAX_ANSWER);
            room.merge(taken.ok_or_else(too_large)?);
            whole.extend_from_slice(data);
        }
        for name in ["grpc-status", "grpc-message"] {
            if let Some(value) = frame.trailers_ref().and_then(|trailers| trailers.get(name)) {
                head.headers.insert(name, value.clone());
            }
        }
    }

    if message::grpc_status(&head.headers).is_some_and(|status| status != 0) {
        head.status = StatusCode::SERVICE_UNAVAILABLE;
    }
    head.headers.remove(CONTENT_LENGTH);
    Ok(whole.into())
}

fn too_large() -> Refusal {
    Refusal::new(Reason::Limit, "a gRPC answer of this size needs a caller that speaks HTTP/2")
}
