//! Keeps a discovery stream open, to whichever replica takes it.

use std::{
    sync::{Arc, LazyLock, Mutex, PoisonError},
    time::Duration,
};

use moorline_identity::Current;
use moorline_process::Backoff;
use moorline_stream::{
    client::{self, Open, Updates},
    wire::Subscription,
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};

use super::subscriptions::Subscriptions;
use crate::{config::StreamSettings, metrics::METRICS};

/// When a replica is killed, its sidecars come back at random over this time. A stopping pod serves on for longer.
const SPREAD: Duration = Duration::from_secs(2);
/// While no replica answers, the pause between tries grows to this, and with jitter to twice that.
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// A call that waits for an answer cuts a pause short, but not to less than this.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// A try that takes longer than this is not waited for before Consul is read, so that a call can still be in time.
const PATIENCE: Duration = Duration::from_millis(1000);
/// A stream that ends sooner than this counts as a failed try.
const LASTING: Duration = Duration::from_secs(1);

static WHY_NONE: LazyLock<Mutex<Option<String>>> = LazyLock::new(|| Some("it has not been opened yet".into()).into());

/// Gives `None` while the stream is up.
pub fn why_there_is_no_stream() -> Option<String> {
    WHY_NONE.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

fn show_state(why_none: Option<&str>) {
    METRICS.has_stream.set(why_none.is_none().into());
    *WHY_NONE.lock().unwrap_or_else(PoisonError::into_inner) = why_none.map(String::from);
}

pub(super) async fn keep_open(settings: StreamSettings, identity: Current, subscriptions: Arc<Subscriptions>) {
    if settings.addresses.is_empty() {
        let cause = "this pod was given no address for one";
        tracing::warn!(cause, "no discovery stream; reading Consul instead");
        show_state(Some(cause));
        subscriptions.set_falling_back(true);
        return std::future::pending().await;
    }
    let mut backoff = Backoff::up_to(LONGEST_PAUSE);
    let mut has_reported = false;
    loop {
        let newest_id = subscriptions.newest_id();
        let stream = match open_or_fall_back(&settings, &identity, &subscriptions).await {
            Ok(stream) => stream,
            Err(cause) => {
                show_state(Some(&cause));
                if !has_reported {
                    has_reported = true;
                    tracing::warn!(cause, "no discovery stream; reading Consul instead, and trying again");
                }
                pause(backoff.delay(), &subscriptions, newest_id).await;
                continue;
            }
        };

        tracing::info!("the discovery stream is up");
        has_reported = false;
        let opened_at = Instant::now();
        subscriptions.set_falling_back(false);
        show_state(None);
        let outcome = follow(stream, &subscriptions).await;
        show_state(Some("it has just ended"));
        subscriptions.rewind();

        if let Err(error) = &outcome {
            tracing::warn!(cause = format!("{error:#}"), "lost the discovery stream; keeping what is known");
        }
        if opened_at.elapsed() < LASTING {
            subscriptions.set_falling_back(true);
            backoff.wait().await;
            continue;
        }
        backoff.reset();
        // A replica that stops in good order has spread its sidecars out already.
        if outcome.is_err() && !subscriptions.newest_is_unanswered() {
            pause(SPREAD.mul_f64(fastrand::f64()), &subscriptions, subscriptions.newest_id()).await;
        }
    }
}

/// The error says what each address did.
async fn open_or_fall_back(
    settings: &StreamSettings,
    identity: &Current,
    subscriptions: &Subscriptions,
) -> Result<Open, String> {
    let mut opening = Box::pin(open(settings, identity));
    let outcome = match tokio::time::timeout(PATIENCE, &mut opening).await {
        Ok(outcome) => outcome,
        Err(_) => {
            subscriptions.set_falling_back(true);
            opening.await
        }
    };
    outcome.inspect_err(|_| subscriptions.set_falling_back(true))
}

async fn open(settings: &StreamSettings, identity: &Current) -> Result<Open, String> {
    let mut causes = Vec::new();
    for address in &settings.addresses {
        match client::open(address, identity, &settings.pod_uid).await {
            Ok(open) => return Ok(open),
            Err(error) => causes.push(format!("{address}: {error:#}")),
        }
    }
    Err(causes.join("; "))
}

/// Returns when the stream has ended. That is an error unless the replica has ended it in good order.
async fn follow(Open { requests, mut updates }: Open, subscriptions: &Subscriptions) -> anyhow::Result<()> {
    tokio::select! {
        outcome = take_updates(&mut updates, subscriptions) => outcome,
        () = send_requests(&requests, subscriptions) => Ok(()),
    }
}

/// Sends every subscription so far, and then each change. It never returns, as the updates say why a stream has ended.
async fn send_requests(requests: &mpsc::Sender<Subscription>, subscriptions: &Subscriptions) {
    let mut work = subscriptions.work();
    loop {
        while let Some(subscription) = subscriptions.next_for_stream() {
            let _ = requests.send(subscription).await;
        }
        let _ = work.changed().await;
    }
}

async fn take_updates(updates: &mut Updates, subscriptions: &Subscriptions) -> anyhow::Result<()> {
    let mut has_reported = false;
    while let Some(update) = updates.next().await? {
        if update.refusal.is_empty() {
            subscriptions.put_from_stream(update.id, &update.answer);
            continue;
        }
        if !has_reported {
            has_reported = true;
            tracing::warn!(cause = update.refusal, "the replica refused a subscription; reading it from Consul");
        }
        subscriptions.note_refusal(update.id, &update.answer);
    }
    Ok(())
}

/// Waits for `length`, or until there is a subscription after `newest_id`, as a call then waits for its answer.
async fn pause(length: Duration, subscriptions: &Subscriptions, newest_id: u64) {
    let end = Instant::now() + length;
    sleep(length.min(SHORTEST_PAUSE)).await;
    let mut work = subscriptions.work();
    tokio::select! {
        () = sleep_until(end) => {}
        _ = work.wait_for(|()| subscriptions.newest_id() > newest_id) => {}
    }
}
