//! What calls cost on several hosts, by a program or over GIN.

mod cost;
mod gin;
mod network;
mod traffic;

pub use cost::{Cluster, HostCosts, Limit, Prediction, ProgramPlan};
pub use gin::{GIN_BLOCKS, GIN_BOX_BYTES, GIN_COLLECTIVES, GIN_RANKS, GIN_SHARE_BYTES, GinBackEnd, GinResources};
pub use network::NetworkCosts;
