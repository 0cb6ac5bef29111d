//! Carries out the pod's `httpGet` lifecycle hooks, for a caller that has the token from the pod's spec.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use http::{StatusCode, request::Parts};
use moorline_model::contract::{
    hook::{self, Hook, Hooks},
    probe::HttpGet,
};
use subtle::ConstantTimeEq;

use super::{
    app_client::{self, AppRequest, BrokenBody, KUBELETS_BODY_LIMIT},
    server::{self, Answer},
};
use crate::{config::Config, net::connections, tasks::BackgroundTasks};

pub fn start(config: &Config, tasks: &mut BackgroundTasks) -> anyhow::Result<()> {
    let Some(hooks) = config.hooks.clone().map(Arc::new) else { return Ok(()) };
    let pod = config.pod_address;
    let listener = connections::listen_publicly(config.bind_address, hook::PORT)?;
    tasks.spawn(server::serve(listener, move |request| answer(request, hooks.clone(), pod)));
    Ok(())
}

/// The kubelet takes any status for a success. So a hook that has not reached the app gets no answer at all.
async fn answer(request: Parts, hooks: Arc<Hooks>, pod: IpAddr) -> Answer {
    let token = request.headers.get(hook::TOKEN_HEADER).map(|token| token.as_bytes()).unwrap_or_default();
    if !bool::from(token.ct_eq(hooks.token.as_bytes())) {
        return Ok((StatusCode::FORBIDDEN, String::new()));
    }
    let index = request.uri.path().trim_start_matches('/').parse::<usize>().ok();
    let Some(hook) = index.and_then(|index| hooks.hooks.get(index)) else { return Ok(server::NOT_FOUND) };

    // The kubelet does not mind a hook's body.
    if let Err(error) = run(hook, pod).await
        && !error.is::<BrokenBody>()
    {
        tracing::warn!(port = hook.port, error = format!("{error:#}"), "a lifecycle hook failed");
        return Err(error);
    }
    Ok((StatusCode::OK, String::new()))
}

async fn run(hook: &Hook, pod: IpAddr) -> anyhow::Result<()> {
    let address = SocketAddr::new(pod, hook.port);
    let request =
        |get| AppRequest { address, get, user_agent: "kube-lifecycle/moorline", body_limit: KUBELETS_BODY_LIMIT };

    // The kubelet tries plain HTTP where the app turns out not to speak TLS, and then keeps credentials back.
    let mut plain = HttpGet { tls: false, ..hook.request.clone() };
    plain.headers.retain(|header| !header.name.eq_ignore_ascii_case("authorization"));
    match request(&hook.request).send().await {
        Err(error) if app_client::is_no_tls(&error) => request(&plain).send().await?,
        outcome => outcome?,
    };
    Ok(())
}
