//! The routes of the two hooks. Each reads a review within the limits, and has it answered.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::{Body, Bytes, HttpBody},
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::{runtime::Handle, task::block_in_place, time::timeout};

use crate::{
    admission::Admission,
    budget::{self, Budget, Shortage},
    review::Request,
};

/// The API server takes objects of 3 MiB, and an update's review holds two.
const MAX_BODY: usize = 6 << 20;
/// A client has this long for each of its handshake, its first request's head, and any body.
pub(crate) const STALL: Duration = Duration::from_secs(3);

struct Routes {
    admission: Admission,
    budget: Budget,
}

pub(crate) fn all(admission: Admission) -> Router {
    Router::new()
        .route("/mutate", post(async |State(routes), body| review(routes, Hook::Mutate, body).await))
        .route("/warn", post(async |State(routes), body| review(routes, Hook::Warn, body).await))
        .with_state(Arc::new(Routes { admission, budget: Budget::new() }))
}

#[derive(Clone, Copy)]
enum Hook {
    Mutate,
    Warn,
}

impl Hook {
    fn name(self) -> &'static str {
        match self {
            Self::Mutate => "mutate",
            Self::Warn => "warn",
        }
    }
}

/// The answer to a body that is not reviewed. axum turns the pair into a response.
type HttpError = (StatusCode, String);

struct Reply {
    /// The value of the metrics' label `outcome`.
    outcome: &'static str,
    json: Vec<u8>,
}

async fn review(routes: Arc<Routes>, hook: Hook, body: Body) -> Response {
    let started = Instant::now();
    let (outcome, response) = match routes.read_and_answer(hook, body).await {
        Ok(reply) => (reply.outcome, ([(header::CONTENT_TYPE, "application/json")], reply.json).into_response()),
        Err(error @ (StatusCode::SERVICE_UNAVAILABLE, _)) => ("overloaded", error.into_response()),
        Err(error) => ("malformed", error.into_response()),
    };
    routes.admission.metrics.record(hook.name(), outcome, started.elapsed());
    response
}

impl Routes {
    async fn read_and_answer(&self, hook: Hook, body: Body) -> Result<Reply, HttpError> {
        let stated_length = body.size_hint().upper().unwrap_or(MAX_BODY as u64);
        if stated_length > MAX_BODY as u64 {
            return Err(too_large());
        }
        let _for_the_text = self.budget.reserve(stated_length as usize).map_err(no_memory)?;
        let text = read_body(body).await?;
        let for_the_values = self.budget.reserve(budget::parsed_size(&text)).map_err(no_memory)?;

        let answer = self.answer(hook, &text);
        if for_the_values.is_large {
            // Another thread takes over this one's tasks, so that neither other reviews nor the Lease wait.
            block_in_place(|| Handle::current().block_on(answer))
        } else {
            answer.await
        }
    }

    async fn answer(&self, hook: Hook, text: &[u8]) -> Result<Reply, HttpError> {
        let request = Request::parse(text).map_err(|cause| (StatusCode::BAD_REQUEST, cause))?;
        let answer = match hook {
            Hook::Mutate => self.admission.mutate(&request).await,
            Hook::Warn => self.admission.warn(&request).await,
        };
        match request.reply(&answer) {
            Ok(json) => Ok(Reply { outcome: answer.outcome(), json }),
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, format!("cannot write the reply: {error}"))),
        }
    }
}

async fn read_body(body: Body) -> Result<Bytes, HttpError> {
    match timeout(STALL, Limited::new(body, MAX_BODY).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err((StatusCode::BAD_REQUEST, format!("cannot read the review: {error}"))),
        Err(_) => Err((StatusCode::REQUEST_TIMEOUT, format!("the review did not arrive within {} s", STALL.as_secs()))),
    }
}

fn too_large() -> HttpError {
    (StatusCode::PAYLOAD_TOO_LARGE, format!("a review may have {} MiB at most", MAX_BODY >> 20))
}

fn no_memory(shortage: Shortage) -> HttpError {
    match shortage {
        Shortage::ForNow => {
            (StatusCode::SERVICE_UNAVAILABLE, "Moorline has too many large reviews under way; try again".into())
        }
        Shortage::ForGood => {
            (StatusCode::PAYLOAD_TOO_LARGE, "a review may have about 500,000 JSON values at most".into())
        }
    }
}
