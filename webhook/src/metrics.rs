//! The webhook's Prometheus metrics.

use std::time::Duration;

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

#[derive(Clone)]
pub struct Metrics {
    reviews: Family<[(&'static str, &'static str); 2], Counter>,
    duration: Histogram,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        // The buckets reach from 0.1 ms to 6.5 s, which is most of the 10 s that the API server waits.
        let duration = Histogram::new(exponential_buckets(0.0001, 4.0, 9));
        let metrics = Self { reviews: Family::default(), duration };
        registry.register("admission_reviews", "Reviews answered", metrics.reviews.clone());
        registry.register("admission_duration_seconds", "Time to answer a review", metrics.duration.clone());
        metrics
    }

    pub(crate) fn record(&self, hook: &'static str, outcome: &'static str, took: Duration) {
        self.reviews.get_or_create(&[("hook", hook), ("outcome", outcome)]).inc();
        self.duration.observe(took.as_secs_f64());
    }
}
