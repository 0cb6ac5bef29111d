//! The admission webhook: a review in, a JSON patch or warnings out. It writes nothing.

mod admission;
mod budget;
mod inject;
mod metrics;
mod patch;
mod review;
mod routes;
mod server;
mod warn;

pub use admission::{Admission, StreamAddress};
pub use inject::{ClusterFacts, Injector, Outcome};
pub use metrics::Metrics;

pub use server::serve;
