//! Watches on Kubernetes, trimmed to the fields that the rules read, and indexes of what they see.

pub mod addresses;
mod cache;
mod index;
mod name;
mod object;
mod protobuf;
mod watch;

pub use cache::{Cache, View};
pub use index::ServiceIndex;
pub use name::Name;
pub use object::{Object, Trimmed, api, get, is_name, json_api, list};
pub use protobuf::pod_client;
pub use watch::{Change, changes, changes_in, is_served, json_changes, json_changes_in};
