//! Why a plan stopped before its end.

use crate::{ExpertFault, Fingerprint};

/// What a rank met while it ran a plan, on the CPU or the GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The ranks' calls differ.
    Mismatch {
        /// How many collectives this rank had run, this one included.
        number: u64,
        /// Each rank's call, where it was seen.
        calls: Vec<Option<Fingerprint>>,
    },
    /// A send and its receive differ in size or type.
    TransferMismatch {
        /// How many messages this rank had received from `sender`, this one included.
        number: u64,
        /// The sending rank.
        sender: usize,
        /// What it sent.
        sent: Fingerprint,
        /// What this rank asked for.
        expected: Fingerprint,
    },
    /// A rank that the call needs has left.
    PeerLeft {
        /// The rank that left.
        peer: usize,
        /// The call that needs it.
        call: Fingerprint,
    },
    /// As [`Self::TransferMismatch`], with a sender on another host, which is numbered among all ranks.
    #[allow(missing_docs)]
    RemoteTransferMismatch { number: u64, sender: usize, sent: Fingerprint, expected: Fingerprint },
    /// As [`Self::PeerLeft`], likewise.
    #[allow(missing_docs)]
    RemotePeerLeft { peer: usize, call: Fingerprint },
    /// This rank puts into a window that `peer` has deregistered.
    #[allow(missing_docs)]
    LatePut { peer: usize },
    /// This rank's dispatch or combine has met bad data.
    Experts(ExpertFault),
    /// The communicator had already failed, for a cause recorded elsewhere.
    Aborted,
}
