//! What both directions need to carry HTTP. A service whose protocol is `tcp` never gets here.
//!
//! [`detect`] finds out whether a connection speaks HTTP, and [`server`] then reads its requests. The caller of `server`
//! decides about each request, and sends it on through a [`pool`] of connections.

pub mod access_log;
mod caller;
pub mod client;
pub mod detect;
mod gathered_writes;
mod grpc_bridge;
pub mod in_flight;
pub mod message;
pub mod pool;
pub mod refusal;
pub mod request_body;
mod response_body;
pub mod server;
mod shared_socket;
pub mod watchdog;

use std::time::Duration;

/// The limits on the head of a request or a response.
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 256;
/// A request's head must be complete this long after its first byte.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
/// hyper keeps 16 KiB of buffers for an HTTP/1 connection. One that has been idle for this long is taken from it, and
/// handed back with its next request.
const IDLE_BUFFERS: Duration = Duration::from_secs(2);

/// An HTTP/2 sender may be this far ahead of its receiver, on one stream and on one connection.
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = 16 << 20;
/// This much of a body waits for a slow receiver before the sender is held back.
const SEND_BUFFER: usize = 64 << 10;

type BodyError = Box<dyn std::error::Error + Send + Sync>;
