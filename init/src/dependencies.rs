//! The wait for a pod's dependencies.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, bail, ensure};
use moorline_consul::{
    Client, Credentials, Error, Request, Settings,
    catalog::{self, Health, Names},
};
use moorline_model::{
    annotations::dependencies::{self, Dependencies, Dependency, Lack},
    consul::catalog::Status,
    contract::injected_pod::env as names,
};
use moorline_process::env;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, interval, sleep, timeout},
};

const REMINDER: Duration = Duration::from_secs(10);
/// An address has no blocking query.
const PROBE_PERIOD: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than a sidecar tries before it resets a connection.
const SIDECAR_GIVES_UP: Duration = Duration::from_secs(15);

struct Progress<'a> {
    dependency: &'a Dependency,
    started: Instant,
    /// `None` once it is met.
    lack: RefCell<Option<Lack>>,
}

impl Progress<'_> {
    fn lacks(&self, lack: Lack) {
        if self.lack.replace(Some(lack.clone())) != Some(lack) {
            self.log();
        }
    }

    fn log(&self) {
        let (dependency, seconds) = (self.dependency, self.started.elapsed().as_secs());
        match &*self.lack.borrow() {
            Some(lack) => tracing::info!("waiting for {dependency}, {seconds} s so far: {lack}"),
            None => tracing::info!("{dependency} is ready, after {seconds} s"),
        }
    }
}

/// Gives the termination message of a pod that may not start.
pub async fn run() -> anyhow::Result<Option<String>> {
    let termination = moorline_process::termination()?;
    moorline_process::start_logging_from_env()?;
    let wanted: Dependencies =
        env::json(names::DEPENDENCIES)?.with_context(|| format!("{} is not set", names::DEPENDENCIES))?;
    let is_behind_sidecar = env::parsed(names::BEHIND_SIDECAR)?.unwrap_or(false);
    let settings = Settings::from_env()?;
    let anonymous = Client::new(Settings { credentials: Credentials::None, ..settings.clone() })?;
    let (consul, started) = (Client::new(settings)?, Instant::now());
    let all: Vec<_> = wanted
        .all
        .iter()
        .map(|dependency| Progress { dependency, started, lack: Some(Lack::NotAskedYet).into() })
        .collect();

    let met = futures::future::join_all(all.iter().map(async |progress| {
        match progress.dependency {
            Dependency::Service { name, instances } => {
                await_service(name, (*instances).into(), [&consul, &anonymous], progress).await
            }
            address => {
                while let Err(error) = probe(address, is_behind_sidecar).await {
                    progress.lacks(Lack::NoAnswer(format!("{error:#}")));
                    sleep(PROBE_PERIOD).await;
                }
            }
        }
        progress.lack.take();
        progress.log();
    }));
    let remind = async {
        let mut ticks = interval(REMINDER);
        ticks.tick().await;
        loop {
            ticks.tick().await;
            all.iter().filter(|progress| progress.lack.borrow().is_some()).for_each(Progress::log);
        }
    };
    let is_stopped = tokio::select! {
        _ = timeout(Duration::from_secs(wanted.timeout_seconds.into()), met) => false,
        () = remind => false,
        () = termination => true,
    };
    consul.log_out().await;

    let lacks: Vec<_> = all.iter().filter_map(|progress| Some((progress.dependency, progress.lack.take()?))).collect();
    let finding = dependencies::still_missing(&lacks, started.elapsed().as_secs());
    if lacks.is_empty() {
        Ok(None)
    } else if wanted.starts_anyway && !is_stopped {
        tracing::warn!(code = finding.code.as_str(), "starting anyway: {}", finding.message);
        Ok(None)
    } else {
        tracing::error!(code = finding.code.as_str(), "\n{finding}");
        Ok(Some(format!("{finding}\n")))
    }
}

/// A pod that may not log in still sees what anyone may.
async fn await_service(name: &str, instances: usize, [mut consul, anonymous]: [&Client; 2], progress: &Progress<'_>) {
    let (mut watch, mut refusal) = (consul.watch(Health::of_service(name, "")), None);
    loop {
        // Leave to see can be given at any time, and does not wake the query.
        watch.set_wait(REMINDER);
        let lack =
            match watch.next().await.and_then(|reply| Ok((catalog::list::<Health>(&reply)?, reply.whole().is_ok()))) {
                Ok((listed, is_whole)) => {
                    let passing = listed.iter().filter(|health| health.status() == Status::Passing).count();
                    if passing >= instances {
                        return;
                    } else if !is_whole || listed.is_empty() && is_hidden(consul, name).await {
                        Lack::NotAllowed(
                            refusal.clone().unwrap_or_else(|| "this pod's token lacks read on it or its nodes".into()),
                        )
                    } else {
                        Lack::Instances { passing, registered: listed.len() }
                    }
                }
                Err(error) if error.is_refused_login() => {
                    (consul, refusal) = (anonymous, Some(error.to_string()));
                    watch = consul.watch(Health::of_service(name, ""));
                    continue;
                }
                Err(error) if error.is_forbidden() => Lack::NotAllowed(error.to_string()),
                Err(error) => Lack::ConsulAway(error.to_string()),
            };
        progress.lacks(lack);
    }
}

/// Older servers answer for a hidden service as for an absent one. They do refuse its settings, and list the name of
/// one whose nodes alone are hidden.
async fn is_hidden(consul: &Client, name: &str) -> bool {
    let is_listed = async || Ok::<_, Error>(consul.send(&catalog::names()).await?.json::<Names>()?.contains_key(name));
    let is_empty = async || {
        Ok::<_, Error>(catalog::list::<Health>(&consul.send(&Health::of_service(name, "")).await?)?.is_empty())
    };
    consul.send(&Request::get("config/service-defaults").segment(name)).await.is_err_and(|error| error.is_forbidden())
        || is_listed().await.unwrap_or(false) && is_empty().await.unwrap_or(false)
}

async fn probe(dependency: &Dependency, is_behind_sidecar: bool) -> anyhow::Result<()> {
    let (Dependency::Tcp { host, port } | Dependency::Http { host, port, .. }) = dependency else {
        bail!("no address")
    };
    let connect = TcpStream::connect((host.trim_matches(['[', ']']), *port));
    let mut stream = timeout(PROBE_TIMEOUT, connect).await.ok().context("no answer")??;
    if let Dependency::Http { path, .. } = dependency {
        let (host, mut line) = (if *port == 80 { host.clone() } else { format!("{host}:{port}") }, [0; 12]);
        stream
            .write_all(format!("GET {path} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n\r\n").as_bytes())
            .await?;
        timeout(PROBE_TIMEOUT, stream.read_exact(&mut line)).await.ok().context("no answer")?.context("no answer")?;
        ensure!(line.starts_with(b"HTTP/1."), "it does not speak HTTP");
        ensure!(matches!(line[9], b'2' | b'3'), "it answers {}", line[9..].escape_ascii());
    } else if is_behind_sidecar {
        // The sidecar takes every connection, and resets one that it cannot carry. A server speaks, closes or waits.
        stream.shutdown().await.context("the sidecar cannot reach it")?;
        timeout(SIDECAR_GIVES_UP, stream.read(&mut [0]))
            .await
            .unwrap_or(Ok(0))
            .context("the sidecar cannot reach it")?;
    }
    Ok(())
}
