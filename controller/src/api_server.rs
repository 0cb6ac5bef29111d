//! Writes to the API server.

pub(crate) mod events;

use moorline_process::calls;

/// Makes one write to the API server. Gives `false` if the object has gone, changed or been replaced meanwhile, or if its
/// namespace is being deleted. A watch tells of all those, so they are no errors.
pub(crate) async fn try_write<T>(write: impl Future<Output = kube::Result<T>>) -> anyhow::Result<bool> {
    calls::kubernetes(async {
        match write.await {
            Ok(_) => Ok(true),
            Err(error) if is_overtaken(&error) => Ok(false),
            Err(error) => Err(error),
        }
    })
    .await
}

pub(crate) fn is_overtaken(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else { return false };
    matches!(status.code, 404 | 409)
        || status.message.contains("metadata.uid")
        || status.message.contains("being terminated")
}

pub(crate) fn log_failure<T>(what: &str, outcome: anyhow::Result<T>) -> Option<T> {
    match outcome {
        Ok(value) => Some(value),
        Err(error) => {
            tracing::warn!(error = moorline_process::describe(&*error), "cannot {what}");
            None
        }
    }
}
