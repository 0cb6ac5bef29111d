//! A service's certificate and the mesh's roots, kept current as one pair of TLS configurations.

mod certificate;
pub mod ciphers;
mod follow;
mod forwarded;
mod leaf;
mod sessions;
mod tls;
mod trust_bundle;
mod unchecked;

pub use follow::{Current, follow, until_distrusted};
pub use forwarded::{caller_uri, forwarded_client_certificate};
pub use sessions::Instance;
pub use tls::{Caller, TlsIdentity, other_ends_uri, server_in_peer};
pub use trust_bundle::TrustBundle;
pub use unchecked::unchecked_client;
