//! The one gRPC call, and its two messages.
//!
//! These are a stored format, as a sidecar may be a year older than its server, or newer after a rollback. Keys and
//! answers are JSON inside the messages, because chains, config entries and listings are JSON already. A field may be
//! added to either, and a reader ignores those that it does not know.

use bytes::Bytes;

pub const METHOD: &str = "/moorline.discovery.v1.Discovery/Subscribe";
/// The request's header with the UID of the sidecar's pod. It serves only to tell which pods have a stream.
pub const POD_UID_HEADER: &str = "moorline-pod-uid";

/// A server ends a stream that has more subscriptions than this at once.
pub const MAX_SUBSCRIPTIONS: usize = 8192;
/// A key holds a few names, and at most a subset's filter.
pub const MAX_REQUEST: usize = 16 << 10;
/// This is room for a service with about 50,000 instances.
pub const MAX_UPDATE: usize = 16 << 20;

/// What a sidecar sends.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Subscription {
    /// The sidecar chooses this, and each [`Update`] repeats it.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// A [`crate::key::Key`] as JSON. An empty one ends the subscription.
    #[prost(bytes = "bytes", tag = "2")]
    pub key: Bytes,
    /// Whether the sidecar has an answer from earlier, so that no call waits for this one.
    #[prost(bool, tag = "3")]
    pub is_resumed: bool,
}

/// What a replica sends. It sends nothing for a key whose answer it does not know yet.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Update {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// The whole answer as JSON, which replaces any earlier one.
    #[prost(bytes = "bytes", tag = "2")]
    pub answer: Bytes,
    /// Why this replica does not keep the answer current. The sidecar then reads Consul itself, until an update comes
    /// without a refusal. An answer beside a refusal is the last one that the replica had.
    #[prost(string, tag = "3")]
    pub refusal: String,
}

/// A key or an answer as it goes into a message.
pub fn to_json(value: &impl serde::Serialize) -> Bytes {
    // Writing these types to memory cannot fail.
    serde_json::to_vec(value).unwrap_or_default().into()
}
