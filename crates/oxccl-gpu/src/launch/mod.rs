//! Turns calls into launches, keeps them in order, and waits for them.

pub mod budget;
pub mod collective;
pub mod drain;
pub mod group;
pub mod norm;
pub mod one_sided;
pub mod order;
mod parts;
pub mod port;
pub mod template;
pub mod transfers;
