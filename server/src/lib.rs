//! One replica of Moorline: the webhook and the controller, in one process. `moorline serve` runs it.

pub mod installation;
mod options;
mod replica;
mod status;

pub use options::Options;
pub use replica::run;
