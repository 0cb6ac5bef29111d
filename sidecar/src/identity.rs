//! This service's TLS identity, as the listeners use it.

use moorline_consul::Client;
pub use moorline_identity::Current;
use moorline_model::config::LeafSource;

use crate::{metrics::METRICS, tasks::BackgroundTasks};

/// Returns once there is a certificate.
pub async fn follow(
    consul: &Client,
    service: &str,
    source: LeafSource,
    tasks: &mut BackgroundTasks,
) -> anyhow::Result<Current> {
    let current = moorline_identity::follow(consul, service, source, tasks).await?;
    tasks.spawn(show_expiry(current.clone()));
    Ok(current)
}

async fn show_expiry(mut current: Current) {
    loop {
        let identity = current.borrow_and_update().clone();
        METRICS.certificate_expires(&identity.id.service, identity.expires);
        if current.changed().await.is_err() {
            return;
        }
    }
}
