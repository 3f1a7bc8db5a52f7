//! Why a request is refused, in the words that users see.

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_transport::OFFSET_BITS;

use crate::descriptor::Descriptor;

/// Why a range of a window cannot be used.
#[allow(missing_docs)]
pub enum Miss {
    Unregistered,
    Unshared,
    Overrun { offset: u64, bytes: u64, room: usize },
    Misaligned { offset: u64 },
}

impl Miss {
    /// `owner` has the window, and `culprit` made the request.
    pub fn blame(&self, culprit: usize, what: &str, owner: usize) -> Failure {
        let why = match *self {
            Self::Unregistered => format!("rank {owner} has no such window"),
            Self::Unshared => format!("rank {owner}'s window is not mapped, since it is not from ncclMemAlloc"),
            Self::Overrun { offset, .. } if offset >> (OFFSET_BITS - 1) == 1 => {
                "its index or offset is out of range".into()
            }
            Self::Overrun { offset, bytes, room } => {
                format!("{bytes} bytes at offset {offset} overrun the {room} of rank {owner}'s window")
            }
            Self::Misaligned { offset } => {
                format!("offset {offset} of rank {owner}'s window is not aligned to 8 bytes")
            }
        };
        Failure::new(FailureKind::InvalidArgument, vec![culprit], format!("{what} of rank {culprit} is refused: {why}"))
    }
}

/// The peer that a kernel of `rank` has named, if it is one of the `ranks`.
pub fn peer_of(request: &Descriptor, rank: usize, ranks: usize) -> Result<usize, Failure> {
    if (request.peer as usize) < ranks {
        return Ok(request.peer as usize);
    }
    let (peer, last) = (request.peer as i32, ranks - 1);
    let message = format!("a kernel of rank {rank} names peer {peer}, but the ranks are 0 to {last}");
    Err(Failure::new(FailureKind::InvalidArgument, vec![rank], message))
}

/// For a kernel that was compiled without the code for the back end of this `name`.
pub fn lack_of_queues(rank: usize, name: &str) -> Failure {
    let message = format!("a kernel of rank {rank} uses {name}, but lacks -DOXCCL_GIN_KERNEL_QUEUES=1");
    Failure::new(FailureKind::InvalidUsage, vec![rank], message)
}
