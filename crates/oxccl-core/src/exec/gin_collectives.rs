//! Alltoall and allreduce over GIN, where `NCCL_ALGO` names it or the selector finds it cheaper.
//!
//! - **The call alone decides**, so all ranks take the same path wherever their buffers are.
//! - **A call of one element goes first**, by the usual path and with the real call's fingerprint. So a mismatch, a
//!   late rank or one that has left is found and named as always, before any peer's buffer is touched.

use std::sync::Arc;

use oxccl_bootstrap::{Failure, FailureKind, name_ranks};
use oxccl_gpu::device_api::GinLauncher;
use oxccl_gpu::driver::{self, Stream};
use oxccl_gpu::{Buffer, Engine};
use oxccl_plan::cluster::GIN_COLLECTIVES;
use oxccl_plan::{Call, Collective, GinWish, Selector};

use crate::access::Access;
use crate::config::settings::Settings;
use crate::exec::check::{Planned, Span};
use crate::exec::network::filter;
use crate::health::watchdog::{Hops, Watch};
use crate::memory::windows::Windows;

/// Whether a rank forces GIN for allreduce, and for alltoall.
pub type Wishes = [bool; 2];

pub fn wishes(settings: &Settings) -> Wishes {
    let filter = filter(settings);
    GIN_COLLECTIVES.map(|collective| filter.gin(collective) == GinWish::Forced)
}

pub fn compare_wishes(all: &[Wishes]) -> Result<(), Failure> {
    let unlike: Vec<_> = (0..all.len()).filter(|&rank| all[rank] != all[0]).collect();
    let message = || format!("NCCL_ALGO names GIN for other collectives on {} than on rank 0", name_ranks(&unlike));
    if unlike.is_empty() { Ok(()) } else { Err(Failure::new(FailureKind::InvalidUsage, unlike.clone(), message())) }
}

/// One rank's way to run collectives over GIN.
pub struct GinCollectives {
    pub launcher: GinLauncher,
    pub selector: Arc<Selector>,
    pub ranks: usize,
    pub _hops: Watch<Hops>,
}

impl GinCollectives {
    /// The call of one element that must go before `work`.
    pub fn first_call(&self, work: &Planned) -> Planned {
        let segments = if work.call.collective == Collective::AllToAll { self.ranks } else { 1 };
        let (call, bytes) = (Call { count: 1, max_blocks: 0, ..work.call }, segments * work.call.data_type.size());
        let [input, output] = self.launcher.spare_rows().map(|address| Span { address: address as usize, bytes });
        Planned { call, usual_path: self.selector.usual_path(&call), input, output, most_blocks: usize::MAX, ..*work }
    }

    /// # Safety
    /// The call must be checked, its buffers valid until it has run, and its first call the engine's last launch.
    pub unsafe fn enqueue(
        &self,
        engine: &mut Engine,
        windows: &Windows,
        access: &Access,
        work: &Planned,
        stream: Stream,
    ) -> driver::Result<()> {
        let is_reachable = |&(slot, _): &(usize, usize)| {
            let window = windows.registered.iter().find(|window| window.id.slot == slot).expect("it has been located");
            access.registry.as_ref().is_none_or(|registry| registry.obstacle(window.id.key()).is_none())
        };
        let buffer = |span: Span| Buffer {
            address: span.address as u64,
            window: windows.locate(span.address, span.bytes, true).filter(is_reachable),
        };
        // SAFETY: the caller's promises are the same.
        unsafe { self.launcher.enqueue(engine, &work.call, [work.input, work.output].map(buffer), stream) }
    }
}
