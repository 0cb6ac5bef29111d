//! Requests to Consul's HTTP API, and its replies.

pub(crate) mod item;
pub(crate) mod reply;
pub(crate) mod request;
