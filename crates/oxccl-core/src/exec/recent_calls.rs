//! What follows from the arguments of recent collectives on one host's memory. Working that out takes a third of the
//! instructions of a small call, and programs tend to repeat a few calls.

use oxccl_cpu::Collective;
use oxccl_plan::{Call, Collective as Kind, DataType, Fingerprint, Path, Plan};

use crate::Result;
use crate::exec::Request;
use crate::exec::check::Checker;
use crate::exec::cpu_arguments::{host_buffer, scale_bits, without_buffers};
use crate::memory::windows::Windows;

const INDEX_BITS: u32 = 6;

/// A checked and planned call, with the bytes of its input and its output.
type Entry = (Collective, [usize; 2]);

/// Each call has one place, where it replaces any other.
pub struct RecentCalls(Box<[Entry; 1 << INDEX_BITS]>);

impl Default for RecentCalls {
    fn default() -> Self {
        let any = Call::new(Kind::Barrier, 0, DataType::U8);
        let unused = without_buffers(any, Fingerprint(0), Plan::of(&any, 1));
        Self(Box::new([(unused, [0; 2]); 1 << INDEX_BITS]))
    }
}

impl RecentCalls {
    /// Checks a collective, and gives it as the engine takes it.
    ///
    /// # Safety
    /// A scalar that is given by address must be readable.
    #[inline(always)]
    pub unsafe fn check(&mut self, checker: &Checker<'_>, request: &Request, windows: &Windows) -> Result<&Collective> {
        let call = request.call;
        // A fingerprint holds all of a call that passes this.
        checker.shape(&call, "root")?;
        let key = call.fingerprint();
        let entry = &mut self.0[(key.0.wrapping_mul(Fingerprint::ROUND_FACTOR) >> (64 - INDEX_BITS)) as usize];
        if entry.0.fingerprint != key {
            replace(entry, checker, call)?;
        }
        let (work, bytes) = entry;
        let [input, output] = checker.buffers(request, *bytes)?;
        (work.input.address, work.output.address) = (input.address as *mut u8, output.address as *mut u8);
        if work.plan.zero_copy {
            (work.input, work.output) = (host_buffer(input, windows, true), host_buffer(output, windows, true));
        }
        // SAFETY: the caller's promise is the same.
        work.scale = unsafe { scale_bits(request.scale, call.data_type) };
        Ok(work)
    }
}

#[inline(never)]
fn replace(entry: &mut Entry, checker: &Checker<'_>, call: Call) -> Result<()> {
    let bytes = checker.buffer_bytes(&call)?;
    let Path::Kernel(plan) = checker.selector.usual_path(&call) else { unreachable!("the ranks are on one host") };
    *entry = (without_buffers(call, call.fingerprint(), plan), bytes);
    Ok(())
}
