//! Text and JSON: the grammars of simple values, and safe ways to show what users wrote.

pub mod json;
pub mod quantity;
pub mod quoting;
pub mod value;
