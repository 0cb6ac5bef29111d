//! One replica of Moorline: the webhook, the controller and the discovery stream, in one process. `moorline serve` runs it.

pub mod installation;
mod options;
mod replica;
mod status;

pub use options::Options;
pub use replica::run;
