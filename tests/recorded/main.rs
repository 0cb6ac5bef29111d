//! Our client against replies that real servers gave, and against faults that no real server gives on demand.

mod entries;
mod faults;
mod replies;

use moorline_consul::{Client, Credentials, Settings};
use moorline_tests::Stub;

/// Runs `story` with a client of the stub. A stub has a runtime of its own, so it is made and dropped outside this one.
fn with_client<T>(stub: &Stub, credentials: Credentials, story: impl AsyncFnOnce(Client) -> T) -> T {
    let mut settings = Settings { grpc_port: stub.port, credentials, ..Settings::default() };
    settings.set_address(&stub.url).expect("an address");
    let runtime = tokio::runtime::Runtime::new().expect("a runtime");
    runtime.block_on(async { story(Client::new(settings).expect("a client")).await })
}

fn login() -> Credentials {
    // Any file will do for a bearer token.
    let bearer_file = moorline_tests::repository().join("rustfmt.toml");
    Credentials::Login { method: "moorline".into(), bearer_file, meta: Default::default() }
}
