//! The wait for a pod's dependencies.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, bail, ensure};
use moorline_consul::{
    Client, Credentials, Error, Reply, Request, Settings,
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
    time::{Instant, interval_at, sleep, timeout},
};

/// A wait says this often that it goes on, so that the pod's log never looks stuck.
const REMINDER: Duration = Duration::from_secs(10);
/// An address has no blocking query, so it is tried this often.
const PROBE_PERIOD: Duration = Duration::from_millis(250);
/// This outlasts two lost SYNs, which Linux sends again after 1 s and 3 s.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// This is longer than a sidecar tries before it resets a connection.
const SIDECAR_GIVES_UP: Duration = Duration::from_secs(15);

struct Progress<'a> {
    dependency: &'a Dependency,
    started: Instant,
    /// This is `None` once the dependency is met.
    lack: RefCell<Option<Lack>>,
}

impl Progress<'_> {
    fn lacks(&self, lack: Lack) {
        if self.lack.replace(Some(lack.clone())) != Some(lack) {
            self.log();
        }
    }

    fn log(&self) {
        let dependency = self.dependency;
        let seconds = self.started.elapsed().as_secs();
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
    let clients = Clients {
        anonymous: Client::new(Settings { credentials: Credentials::None, ..settings.clone() })?,
        own: Client::new(settings)?,
    };
    let started = Instant::now();
    let mut all = Vec::new();
    for dependency in &wanted.all {
        all.push(Progress { dependency, started, lack: Some(Lack::NotAskedYet).into() });
    }

    let met =
        futures::future::join_all(all.iter().map(|progress| await_dependency(progress, &clients, is_behind_sidecar)));
    let is_stopped = tokio::select! {
        _ = timeout(Duration::from_secs(wanted.timeout_seconds.into()), met) => false,
        () = remind(&all) => false,
        () = termination => true,
    };
    clients.own.log_out().await;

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
struct Clients {
    own: Client,
    anonymous: Client,
}

async fn remind(all: &[Progress<'_>]) {
    let mut ticks = interval_at(Instant::now() + REMINDER, REMINDER);
    loop {
        ticks.tick().await;
        for progress in all.iter().filter(|progress| progress.lack.borrow().is_some()) {
            progress.log();
        }
    }
}

async fn await_dependency(progress: &Progress<'_>, clients: &Clients, is_behind_sidecar: bool) {
    if let Dependency::Service { name, instances } = progress.dependency {
        await_service(name, (*instances).into(), clients, progress).await;
    } else {
        while let Err(error) = probe(progress.dependency, is_behind_sidecar).await {
            progress.lacks(Lack::NoAnswer(format!("{error:#}")));
            sleep(PROBE_PERIOD).await;
        }
    }
    progress.lack.take();
    progress.log();
}

async fn await_service(name: &str, instances: usize, clients: &Clients, progress: &Progress<'_>) {
    let mut consul = &clients.own;
    let mut watch = consul.watch(Health::of_service(name, ""));
    let mut why_hidden = String::from("this pod's token lacks read on it or its nodes");
    loop {
        // The right to see a service can be given at any time, and that does not wake the query.
        watch.set_wait(REMINDER);
        let lack = match watch.next().await.and_then(|reply| Count::of(&reply)) {
            Ok(count) if count.passing >= instances => return,
            Ok(Count { passing, registered, is_whole }) => {
                if !is_whole || (registered == 0 && is_hidden(consul, name).await) {
                    Lack::NotAllowed(why_hidden.clone())
                } else {
                    Lack::Instances { passing, registered }
                }
            }
            Err(error) if error.is_refused_login() => {
                why_hidden = error.to_string();
                consul = &clients.anonymous;
                watch = consul.watch(Health::of_service(name, ""));
                continue;
            }
            Err(error) if error.is_forbidden() => Lack::NotAllowed(error.to_string()),
            Err(error) => Lack::ConsulAway(error.to_string()),
        };
        progress.lacks(lack);
    }
}

/// The instances of a service that Consul shows.
struct Count {
    passing: usize,
    registered: usize,
    /// Whether ACLs have hidden none, as far as Consul tells.
    is_whole: bool,
}

impl Count {
    fn of(reply: &Reply) -> Result<Self, Error> {
        let listed: Vec<Health> = catalog::list(reply)?;
        let passing = listed.iter().filter(|health| health.status() == Status::Passing).count();
        Ok(Self { passing, registered: listed.len(), is_whole: reply.whole().is_ok() })
    }
}

/// Older servers answer for a hidden service as for an absent one. They do refuse its settings, and list the name of
/// one whose nodes alone are hidden.
async fn is_hidden(consul: &Client, name: &str) -> bool {
    let settings = consul.send(&Request::get("config/service-defaults").segment(name)).await;
    if settings.is_err_and(|error| error.is_forbidden()) {
        return true;
    }
    is_listed_without_instances(consul, name).await.unwrap_or(false)
}

/// The instances are read after the name, as the first one may have come meanwhile.
async fn is_listed_without_instances(consul: &Client, name: &str) -> Result<bool, Error> {
    let names: Names = consul.send(&catalog::names()).await?.json()?;
    if !names.contains_key(name) {
        return Ok(false);
    }
    Ok(Count::of(&consul.send(&Health::of_service(name, "")).await?)?.registered == 0)
}

async fn probe(dependency: &Dependency, is_behind_sidecar: bool) -> anyhow::Result<()> {
    let (Dependency::Tcp { host, port } | Dependency::Http { host, port, .. }) = dependency else {
        bail!("no address")
    };
    let connect = TcpStream::connect((host.trim_matches(['[', ']']), *port));
    let mut stream = timeout(PROBE_TIMEOUT, connect).await.ok().context("no answer")??;
    if let Dependency::Http { path, .. } = dependency {
        let authority = if *port == 80 { host.clone() } else { format!("{host}:{port}") };
        get(&mut stream, &authority, path).await?;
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

/// Succeeds on a status of 2xx or 3xx, as the kubelet's probes do.
async fn get(stream: &mut TcpStream, authority: &str, path: &str) -> anyhow::Result<()> {
    let request = format!("GET {path} HTTP/1.1\r\nhost: {authority}\r\nconnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).await?;

    let mut start = [0; "HTTP/1.1 200".len()];
    timeout(PROBE_TIMEOUT, stream.read_exact(&mut start)).await.ok().context("no answer")?.context("no answer")?;
    let (version, status) = start.split_at("HTTP/1.1 ".len());
    ensure!(version.starts_with(b"HTTP/1."), "it does not speak HTTP");
    ensure!(matches!(status[0], b'2' | b'3'), "it answers {}", status.escape_ascii());
    Ok(())
}
