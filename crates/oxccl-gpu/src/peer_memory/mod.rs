//! Callers' memory that the peers on a host map.

pub mod registered;
pub mod window;
