//! Renewal on a paused clock, against a Consul in memory that does nothing but issue certificates.

use std::{
    cell::Cell,
    sync::{Arc, Mutex, MutexGuard},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::HeaderValue;
use moorline_consul::{Response, Settings, Transport, connect::Root, grpc};
use serde_json::json;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
/// This is Consul's default for a leaf certificate.
const LIFETIME: Duration = Duration::from_secs(72 * 3600);

thread_local! {
    /// Each test has its own thread, and so its own clock.
    static STARTED: Instant = Instant::now();
    static TIME_SUSPENDED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

fn wall_clock() -> SystemTime {
    let at_start = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000);
    at_start + STARTED.with(Instant::elapsed) + TIME_SUSPENDED.get()
}

#[derive(Clone, PartialEq, prost::Message)]
struct SignResponse {
    #[prost(string, tag = "2")]
    cert_pem: String,
}

#[derive(Default)]
struct State {
    /// When each certificate was issued.
    issued: Vec<Instant>,
    is_away: bool,
    failed_requests: usize,
    /// How far Consul's clock is behind the sidecar's.
    clock_lag: Duration,
}

#[derive(Clone, Default)]
struct Consul(Arc<Mutex<State>>);

impl Consul {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn issued(&self) -> Vec<Instant> {
        self.state().issued.clone()
    }

    /// Renewal looks only at a certificate's name and its dates, so any key will do.
    fn issue(&self) -> String {
        let mut state = self.state();
        state.issued.push(Instant::now());
        let not_before = wall_clock() - state.clock_lag;
        let mut params = CertificateParams::default();
        params.subject_alt_names =
            vec![SanType::URI("spiffe://x.consul/ns/default/dc/dc1/svc/api".try_into().unwrap())];
        params.not_before = not_before.into();
        params.not_after = (not_before + LIFETIME).into();
        params.self_signed(&KeyPair::generate().unwrap()).unwrap().pem()
    }

    async fn answer(&self, request: http::Request<Bytes>) -> Result<Response, String> {
        let mut response = Response::default();
        let path = request.uri().path();
        if path == "/v1/catalog/service/consul" {
            response.body = json!([{"Datacenter": "dc1", "ServiceMeta": {"version": "1.16.1"}}]).to_string().into();
        } else if self.state().is_away {
            self.state().failed_requests += 1;
            return Err("connection refused".into());
        } else {
            response.body = grpc::frame(&SignResponse { cert_pem: self.issue() });
            response.trailers.insert("grpc-status", HeaderValue::from_static("0"));
        }
        Ok(response)
    }
}

impl Transport for Consul {
    fn send(&self, request: http::Request<Bytes>) -> BoxFuture<'_, Result<Response, String>> {
        Box::pin(self.answer(request))
    }
}

/// The last of `names` is the active root.
fn roots(names: &[&str]) -> Roots {
    let roots = names.iter().map(|name| Root { root_cert: name.to_string() }).collect();
    Roots { active: names[names.len() - 1].into(), trust_domain: "x.consul".into(), roots }
}

fn renewal(consul: impl Transport + 'static) -> Renewal {
    let mut settings = Settings::default();
    settings.set_address("consul.test:8500").unwrap();
    let consul = Client::with_transport(settings, consul).unwrap();
    Renewal { consul, service: "api".into(), wall_clock, sender: watch::channel(None).0 }
}

/// Sidecars that have their keys signed. They stop when this is dropped.
struct Sidecars {
    roots: watch::Sender<Roots>,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

/// Returns once each has its first certificate.
async fn start_sidecars(count: usize, consul: &Consul) -> Sidecars {
    fastrand::seed(1);
    let (sender, receiver) = watch::channel(roots(&["old"]));
    let start = |_| AbortOnDropHandle::new(tokio::spawn(renewal(consul.clone()).sign_own_keys(receiver.clone())));
    let tasks = (0..count).map(start).collect();
    sleep(SECOND / 2).await;
    assert_eq!(consul.issued().len(), count);
    Sidecars { roots: sender, _tasks: tasks }
}

#[tokio::test(start_paused = true)]
async fn each_certificate_is_renewed_between_sixty_and_eighty_percent_of_its_life() {
    let consul = Consul::default();
    let _sidecar = start_sidecars(1, &consul).await;

    sleep(30 * 24 * HOUR).await;

    let issued = consul.issued();
    assert!((13..=17).contains(&issued.len()), "{} certificates in 30 days", issued.len());
    for pair in issued.windows(2) {
        let share = (pair[1] - pair[0]).div_duration_f64(LIFETIME);
        assert!((0.599..=0.801).contains(&share), "renewed at {share} of its life");
    }
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_wakes_past_the_renewal_renews_within_a_minute() {
    let consul = Consul::default();
    let _sidecar = start_sidecars(1, &consul).await;
    sleep(HOUR).await;

    TIME_SUSPENDED.set(LIFETIME);
    sleep(60 * SECOND).await;

    assert_eq!(consul.issued().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn certificates_that_are_due_on_arrival_are_asked_for_once_a_second() {
    let consul = Consul::default();
    consul.state().clock_lag = LIFETIME;
    let _sidecar = start_sidecars(1, &consul).await;

    sleep(100 * SECOND).await;

    assert_eq!(consul.issued().len(), 1 + 100);
}

#[tokio::test(start_paused = true)]
async fn an_outage_at_the_renewal_costs_about_one_request_a_second_and_ends_with_a_certificate() {
    let consul = Consul::default();
    let _sidecar = start_sidecars(1, &consul).await;
    consul.state().is_away = true;
    sleep(LIFETIME.mul_f64(RENEW_BY)).await;
    consul.state().failed_requests = 0;

    sleep(600 * SECOND).await;
    let failed_requests = consul.state().failed_requests;
    assert!((375..=750).contains(&failed_requests), "{failed_requests} requests in ten minutes");

    consul.state().is_away = false;
    sleep(2 * SECOND).await;
    assert_eq!(consul.issued().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn after_a_rotation_six_hundred_sidecars_renew_in_thirty_seconds_and_within_consuls_rate() {
    let consul = Consul::default();
    let sidecars = start_sidecars(600, &consul).await;
    consul.state().issued.clear();

    sidecars.roots.send_replace(roots(&["old", "new"]));
    sleep(31 * SECOND).await;

    let issued = consul.issued();
    assert_eq!(issued.len(), 600);
    for fifty_one in issued.windows(51) {
        assert!(fifty_one[50] - fifty_one[0] > SECOND, "over 50 certificates were signed in a second");
    }
}

#[tokio::test(start_paused = true)]
async fn when_the_old_root_is_dropped_every_sidecar_renews_at_once() {
    let consul = Consul::default();
    let sidecars = start_sidecars(20, &consul).await;

    sidecars.roots.send_replace(roots(&["new"]));
    sleep(SECOND / 5).await;

    assert_eq!(consul.issued().len(), 2 * 20);
}

/// A server whose blocking queries return in time, but never with a new certificate.
struct Stuck {
    consul: Consul,
    last_answer: Mutex<Bytes>,
}

impl Transport for Stuck {
    fn send(&self, request: http::Request<Bytes>) -> BoxFuture<'_, Result<Response, String>> {
        Box::pin(async move {
            let is_blocking = request.uri().query().is_some_and(|query| query.contains("index="));
            if is_blocking {
                sleep(CLOCK_CHECK).await;
            } else {
                let leaf = json!({"CertPEM": self.consul.issue(), "PrivateKeyPEM": ""});
                *self.last_answer.lock().unwrap() = leaf.to_string().into();
            }
            let mut response = Response { body: self.last_answer.lock().unwrap().clone(), ..Response::default() };
            response.headers.insert("x-consul-index", HeaderValue::from_static("7"));
            Ok(response)
        })
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_renews_under_the_query_is_asked_afresh_before_the_certificate_ends() {
    let consul = Consul::default();
    let stuck = Stuck { consul: consul.clone(), last_answer: Mutex::default() };
    let _sidecar = AbortOnDropHandle::new(tokio::spawn(renewal(stuck).fetch_from_server()));

    sleep(LIFETIME).await;

    let [first, second] = consul.issued()[..] else { panic!("{} certificates", consul.issued().len()) };
    let share = (second - first).div_duration_f64(LIFETIME);
    assert!((0.919..=0.921).contains(&share), "asked afresh at {share} of its life");
}
