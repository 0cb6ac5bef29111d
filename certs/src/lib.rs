//! The webhook's CA and serving certificate. The replicas share the CA through a Secret, and each signs a
//! certificate for a key that only it holds.

mod authority;
mod keeper;
mod owner;
mod provided;
mod rotation;
mod serving;

pub use keeper::{Keeper, Names};
pub use serving::Serving;
