//! The part of the interface that oxccl does not offer. Clients bind these symbols when they load, so each exists,
//! and says why it fails.

use crate::boundary::guarded_or;
use crate::error::Error;
use crate::group;
use crate::queries::Team;

pub const NO_CFT: &str = "oxccl does not offer CFT, which needs NVIDIA's newest hardware";

/// Exports functions that read none of their arguments. C's callers remove those, so they need not be declared.
macro_rules! refuse {
    ($($reason:expr => $($name:ident),+;)*) => {$($(
        export!(fn $name() {
            group::perform(|_| Err(Error::usage($reason)))
        });
    )+)*};
}

refuse! {
    NO_CFT => ncclGetCftDeviceLeInfo, ncclGetMultimemDeviceLeInfo, ncclGetPeerDeviceLeInfo;
    "oxccl does not offer the GIN inboxes and outboxes of NCCL's own kernels" =>
        ncclGinInboxA2ACreateRequirement, ncclGinOutboxCreateRequirement;
}

export!(plain fn ncclTeamCft() -> Team {
    guarded_or("ncclTeamCft", Team::default(), || Err(Error::usage(NO_CFT)))
});

export!(plain fn ncclTeamCftMultimem() -> Team {
    guarded_or("ncclTeamCftMultimem", Team::default(), || Err(Error::usage(NO_CFT)))
});
