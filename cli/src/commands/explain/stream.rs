//! Whether a pod's sidecar has its discovery stream. The sidecar itself is asked, as only it knows why not.

use moorline_consul::Client;
use moorline_model::{
    annotations::settings::Settings,
    contract::injected_pod::{DISCOVERY_PORT, STREAM_IS_UP, STREAM_PATH},
    kubernetes::Pod,
    text::quoting::truncate,
};

use super::link::Link;
use crate::live::{Cluster, tunnel};

/// This is room for the failure of each of the stream's addresses.
const MAX_CAUSE: usize = 1024;

/// The link is broken only if the pod's calls suffer, which is when it is redirected and there is no address book.
pub async fn of_pod(cluster: &Cluster, consul: &Client, pod: &Pod, settings: &Settings) -> Link {
    let mut text = if pod.knows_the_stream() {
        match tunnel::get_from_pod(cluster, pod, settings.lifecycle.port, STREAM_PATH).await {
            Ok(answer) if answer == STREAM_IS_UP => return Link::ok("its sidecar has its discovery stream"),
            Ok(cause) => format!(
                "its sidecar has no discovery stream, and reads Consul itself: {}\n\
                 NetworkPolicies must let it reach Moorline's pods on TCP port {DISCOVERY_PORT}",
                truncate(&cause, MAX_CAUSE)
            ),
            Err(error) => return Link::unknown(format!("not read: {error:#}")),
        }
    } else {
        "its sidecar is older than the discovery stream, and reads Consul itself; recreate the pod".into()
    };

    if settings.redirect.is_some()
        && let Ok(cluster_id) = super::cluster_of(pod)
        && let Ok(false) = consul.has_address_book(&cluster_id).await
    {
        text.push_str("\nthere is no address book, so its first calls to pods and Services are refused");
        return Link::broken(text);
    }
    Link::unknown(text)
}
