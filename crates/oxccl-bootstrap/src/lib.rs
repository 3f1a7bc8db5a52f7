//! Ids, bootstrap and liveness for oxccl's ranks.
//!
//! A [`LocalComm`] is up to [`MAX_RANKS`] threads or processes on one host that joined with the same [`UniqueId`].
//!
//! - **Nothing has a name in a file system.** Memory is `memfd` and sockets are abstract unless the user asks for
//!   files, so a kill leaves nothing.
//! - **Sockets only carry descriptors**, and are closed once they have. All else goes through the [`ControlBlock`], a
//!   region that every rank maps. So a rank keeps one descriptor, and no rank is special after set-up.
//! - **A rank writes only its own part of the control block**, then publishes it with one atomic operation. No rank
//!   takes a lock that another needs, so a rank may die or be stopped at any instruction.
//! - **The kernel reports deaths**, through a robust mutex that each rank's watcher thread holds. There is no
//!   heartbeat, so a slow or stopped rank is never taken for dead.
//!
//! A job on several hosts has a local communicator on each, and a [`ControlPlane`] of all its ranks; [`join()`] makes
//! both. A local communicator numbers its ranks from zero, but a [`Failure`] always names ranks by their numbers in the
//! whole job.

mod control_block;
mod control_plane;
mod failure;
mod id;
mod join;
mod label;
mod local_comm;
mod local_socket;
mod member;
mod net;
mod peer_table;
mod pending;
mod process;
mod secret;
mod set_up;
pub mod status;
mod step;

pub use control_block::{ControlBlock, Wait, Waiting};
pub use control_plane::{Arrivals, ControlPlane, Mismatch};
pub use failure::{Failure, FailureKind, name_ranks};
pub use id::{KeySource, UniqueId};
pub use join::{Parent, join, join_from};
pub use label::Label;
pub use local_comm::LocalComm;
pub use local_comm::export::DescriptorExports;
pub use member::{Alias, Member};
pub use net::Stream;
pub use net::encryption::{is_encrypted, set_encryption};
pub use net::interfaces::Interface;
pub use net::interfaces::{InterfaceFilter, IpFamily};
pub use net::socket::is_stuck;
pub use pending::PendingFile;
pub use set_up::JoinOptions;

/// The most ranks in a host's local communicator: a set of them fits in one word.
pub const MAX_RANKS: usize = 64;
/// The most ranks on all hosts together.
pub const MAX_WORLD: usize = 1 << 15;

/// How long a wait goes without looking for what cannot wake it: a cancel flag, a deadline, a peer's death.
const PATIENCE: std::time::Duration = std::time::Duration::from_millis(20);

/// Encodes one of this crate's own types.
fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}
