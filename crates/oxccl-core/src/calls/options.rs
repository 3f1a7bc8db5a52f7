//! What a single collective may ask for, beyond its communicator's options.

use std::num::NonZeroUsize;
use std::sync::Once;

use oxccl_plan::{Call, Collective, Path};

use crate::communicator::Shared;
use crate::config::log::logged;
use crate::exec::check::Planned;

/// Options for the calls made through `Collectives::with_options`, as NCCL's
/// `ncclCollConfig_t` has them. They concern collectives on a GPU; sends, receives and the fused norm ignore them.
///
/// All ranks must give the same. A difference that would change a call fails the communicator, and the error names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallOptions {
    max_blocks: Option<NonZeroUsize>,
    copy_engines: Option<bool>,
}

impl CallOptions {
    /// The communicator's own options.
    #[inline]
    pub fn new() -> Self {
        Self::default()
    }

    /// Caps the thread blocks of a call's kernel, at one or more, to leave room for compute. A call that would have
    /// taken more then takes at most 64. It has no effect across hosts, over GIN, or on an all-to-all-v. A group's
    /// collectives share one kernel, which takes as many blocks as the least capped of them may.
    pub fn max_blocks(self, blocks: usize) -> Self {
        Self { max_blocks: NonZeroUsize::new(blocks.max(1)), ..self }
    }

    /// Whether a call may take the copy engines. Only a communicator that was made with
    /// [`Config::copy_engines`](crate::Config::copy_engines) has them, and its calls take them unless this says no.
    pub fn copy_engines(self, is_wanted: bool) -> Self {
        Self { copy_engines: Some(is_wanted), ..self }
    }

    /// These options, with `others` for what they leave open.
    #[inline]
    #[doc(hidden)]
    pub fn or(self, others: Self) -> Self {
        Self {
            max_blocks: self.max_blocks.or(others.max_blocks),
            copy_engines: self.copy_engines.or(others.copy_engines),
        }
    }

    pub(crate) fn apply(self, shared: &Shared, work: &mut Planned) {
        let (Some(_), Some(_)) = (&shared.gpu, work.stream) else { return };
        if work.call.collective == Collective::AllReduceRmsNorm {
            return;
        }
        work.may_use_copy_engines = self.copy_engines != Some(false);
        if self.copy_engines == Some(true) && shared.config.settings.copy_engines != Some(true) {
            // Their set-up needs all ranks, and an enqueue waits for none.
            static ONCE: Once = Once::new();
            let reason = "its communicator was not made with the CTA policy ZERO";
            ONCE.call_once(|| {
                logged(|| tracing::info!("{} uses a kernel and not the copy engines: {reason}", work.call))
            });
        }
        let Some(cap) = self.max_blocks.map(NonZeroUsize::get) else { return };
        let channels = match work.usual_path {
            Path::Kernel(plan) => Some(plan.channels),
            _ => shared.selector(true).scheduled(&work.call).map(|plan| plan.channels),
        };
        let Some(channels) = channels else { return };
        work.most_blocks = cap;
        // Only a cap that changes the plan goes in the call, where the ranks compare it.
        if cap < channels {
            work.call.max_blocks = cap.min(Call::MOST_CAPPED_BLOCKS) as u8;
            work.usual_path = shared.selector(true).usual_path(&work.call);
        }
    }
}
