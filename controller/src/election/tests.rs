//! The election on a paused clock, against an API server in memory that holds one Lease.

use std::{
    convert::Infallible,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use http::{Method, Request, Response};
use kube::client::Body;
use serde_json::{Value, json};

use super::*;

#[derive(Default)]
struct ApiServer {
    lease: Option<Value>,
    reads: u32,
    writes: u32,
    last_write: Option<Instant>,
}

impl ApiServer {
    fn answer(&mut self, method: &Method, body: &[u8]) -> (u16, Value) {
        let failure = |code: u16, reason: &str| (code, json!({"status": "Failure", "code": code, "reason": reason}));
        if method == Method::GET {
            self.reads += 1;
            return match &self.lease {
                Some(lease) => (200, lease.clone()),
                None => failure(404, "NotFound"),
            };
        }

        let mut lease: Value = serde_json::from_slice(body).unwrap();
        let stored_version = self.lease.as_ref().map_or(&Value::Null, |stored| &stored["metadata"]["resourceVersion"]);
        if lease["metadata"]["resourceVersion"] != *stored_version {
            return failure(409, "Conflict");
        }
        self.writes += 1;
        self.last_write = Some(Instant::now());
        lease["metadata"]["resourceVersion"] = self.writes.to_string().into();
        self.lease = Some(lease.clone());
        (200, lease)
    }
}

struct Replica {
    lease: Lease,
    /// While this is set, the replica's requests get no answer.
    is_cut_off: Arc<AtomicBool>,
}

fn replica(name: &str, api_server: &Arc<Mutex<ApiServer>>) -> Replica {
    let is_cut_off = Arc::new(AtomicBool::new(false));
    let shared = (api_server.clone(), is_cut_off.clone());
    let service = tower::service_fn(move |request: Request<Body>| {
        let (api_server, is_cut_off) = shared.clone();
        async move {
            if is_cut_off.load(Relaxed) {
                std::future::pending::<()>().await;
            }
            let (head, body) = request.into_parts();
            let body = body.collect_bytes().await.unwrap();
            let (status, answer) = api_server.lock().unwrap().answer(&head.method, &body);
            let response = Response::builder().status(status).body(Body::from(answer.to_string().into_bytes()));
            Ok::<_, Infallible>(response.unwrap())
        }
    });
    Replica { lease: Lease::new(Client::new(service, "ns"), "ns", "moorline".into(), name.into()), is_cut_off }
}

#[tokio::test(start_paused = true)]
async fn a_leader_renews_every_two_seconds_while_a_follower_only_reads_twice_a_second() {
    let api_server = Arc::default();
    let mut leader = replica("leader", &api_server);
    let mut follower = replica("follower", &api_server);
    let since = leader.lease.acquire().await;

    tokio::select! {
        () = leader.lease.hold(since) => panic!("the leader has given up"),
        _ = follower.lease.acquire() => panic!("the follower has taken a Lease that was being renewed"),
        () = sleep(Duration::from_millis(600_100)) => {}
    }

    let api_server = api_server.lock().unwrap();
    assert_eq!(api_server.writes, 1 + 300);
    let reads_of_the_follower = api_server.reads - api_server.writes;
    assert_eq!(reads_of_the_follower, 1 + 1200);
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_is_cut_off_stops_four_seconds_before_another_takes_over() {
    let api_server = Arc::default();
    let mut leader = replica("leader", &api_server);
    let mut follower = replica("follower", &api_server);
    let since = leader.lease.acquire().await;
    let last_write = api_server.lock().unwrap().last_write.unwrap();
    leader.is_cut_off.store(true, Relaxed);

    let lead = async {
        leader.lease.hold(since).await;
        Instant::now()
    };
    let (stopped_at, taken_over_at) = tokio::join!(lead, follower.lease.acquire());

    assert_eq!(stopped_at - last_write, Duration::from_secs(8));
    assert_eq!(taken_over_at - last_write, Duration::from_secs(12));
}

#[tokio::test(start_paused = true)]
async fn a_released_lease_is_taken_at_once_and_only_its_holder_can_release_it() {
    let api_server = Arc::default();
    let mut leader = replica("leader", &api_server);
    let mut follower = replica("follower", &api_server);
    leader.lease.acquire().await;

    follower.lease.release().await;
    assert_eq!(follower.lease.claim().await.unwrap(), Holder::Another);

    leader.lease.release().await;
    assert_eq!(follower.lease.claim().await.unwrap(), Holder::ThisReplica);
}
