//! What every Moorline binary needs around its job.

pub mod calls;
pub mod env;
mod retry;

use std::str::FromStr;

use anyhow::Context;
use moorline_model::contract::injected_pod;
pub use retry::Backoff;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

/// Runs `work` on this thread alone, which is all that a command or a sidecar needs.
pub fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Sends logs to standard error. Libraries stay at `warn`, as below it they may print headers.
pub fn start_logging(level: &str, json: bool) -> anyhow::Result<()> {
    let level = Level::from_str(level).ok().context("the log level must be trace, debug, info, warn or error")?;
    // kube logs each failed try, where we log an outage once.
    let own = [("moorline", level.into()), ("connect_init", level.into()), ("kube", LevelFilter::OFF)];
    let logs = tracing_subscriber::registry().with(Targets::new().with_default(Level::WARN).with_targets(own));
    let format = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    if json {
        logs.with(format.json().flatten_event(true)).try_init()?
    } else {
        logs.with(format).try_init()?
    }
    Ok(())
}

/// Starts the logs as the webhook has configured this container. Says whether they are JSON.
pub fn start_logging_from_env() -> anyhow::Result<bool> {
    let json = env::parsed(injected_pod::env::LOG_JSON)?.unwrap_or(false);
    start_logging(&env::optional(injected_pod::env::LOG_LEVEL).unwrap_or_else(|| "info".into()), json)?;
    Ok(json)
}

/// Listens from this call on, because a container's first process ignores a signal that has no handler.
pub fn termination() -> anyhow::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate()).context("cannot listen for SIGTERM")?;
    let mut interrupt = signal(SignalKind::interrupt()).context("cannot listen for SIGINT")?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Allows this process as many open files as it may have, where the usual soft limit is 1,024. Gives the new limit.
pub fn raise_descriptor_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// An error with its causes, each once.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}
