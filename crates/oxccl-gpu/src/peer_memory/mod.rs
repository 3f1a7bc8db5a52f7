//! Callers' memory that the peers on a host map.

pub mod flat;
pub mod registered;
pub mod window;
