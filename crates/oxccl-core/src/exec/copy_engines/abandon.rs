//! Ends the calls of a communicator that has failed. Nothing can withdraw their copies, so they run, and what they leave
//! is overwritten.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Weak};
use std::time::Duration;

use oxccl_gpu::driver::{self, Device, Reaped};
use oxccl_gpu::{Allocation, DeviceStatus, Engine};

use super::Pending;
use crate::exec::check::Span;
use crate::exec::nan_byte;

const NAP: Duration = Duration::from_micros(100);
/// A stream that has not run by then is queued behind the very one that it must precede.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Abandoner {
    device_status: Arc<DeviceStatus>,
    device: Arc<dyn Device>,
    /// Dead once the engine knows that its streams run nothing more.
    engine: Weak<()>,
    can_poison: bool,
}

impl Abandoner {
    pub fn new(engine: &Engine) -> Self {
        let alive = Arc::new(());
        let weak = Arc::downgrade(&alive);
        engine.keep_for_graphs(Box::new(alive));
        Self {
            device_status: engine.device_status().clone(),
            device: engine.device().clone(),
            engine: weak,
            can_poison: true,
        }
    }

    /// Abandons a call and all that follow it. That waits for their streams and may outlast the rank, so it has a thread.
    pub(super) fn start(mut self, first: Pending, later: Receiver<Pending>) {
        let (device_status, barrier_before) = (self.device_status.clone(), first.barrier_before);
        device_status.give_up();
        let abandon_all = move || [first].into_iter().chain(later).for_each(|call| self.abandon(&call));
        if oxccl_os::spawn("oxccl-abandon", abandon_all).is_err() {
            // The outputs then stay as the copies leave them, but no stream is held for good.
            device_status.open_barriers(barrier_before.wrapping_add(i32::MAX as u32));
        }
    }

    fn abandon(&mut self, call: &Pending) {
        let last_barrier = call.barrier_before.wrapping_add(call.barriers);
        self.device_status.open_barriers(last_barrier.wrapping_sub(1));
        while !self.device_status.is_at_barrier(last_barrier) {
            if self.engine.strong_count() == 0 {
                return;
            }
            std::thread::sleep(NAP);
        }
        self.can_poison = self.can_poison && self.poison(call);
        self.device_status.open_barriers(last_barrier);
    }

    /// Fills the call's outputs before it returns, or never: past the last barrier they are the program's again.
    fn poison(&self, call: &Pending) -> bool {
        let (device, outputs) = (self.device.clone(), call.outputs.clone());
        let byte = call.call.call().map_or(0xff, |call| nan_byte(&*device, call.data_type));
        let (is_decided, (done, outcome)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
        let may_fill = {
            let is_decided = is_decided.clone();
            move || !is_decided.swap(true, AcqRel)
        };
        // The driver may block a thread until the held stream moves on.
        let fill = move || drop(done.send(fill_if_prompt(&device, may_fill, &outputs, byte)));
        oxccl_os::spawn("oxccl-fill", fill).is_ok()
            && match outcome.recv_timeout(PATIENCE) {
                Err(_) if is_decided.swap(true, AcqRel) => outcome.recv() == Ok(Ok(())),
                outcome => outcome == Ok(Ok(())),
            }
    }
}

/// A fill cannot be withdrawn, so a harmless one first shows that its stream runs.
fn fill_if_prompt(
    device: &Arc<dyn Device>,
    may_fill: impl FnOnce() -> bool,
    outputs: &[Span],
    byte: u8,
) -> driver::Result<()> {
    let scratch = Allocation::new(device, 1)?;
    // Freeing may wait for the held stream.
    let (address, _scratch, stream) = (scratch.address(), Reaped::new(scratch), device.create_stream()?);
    // SAFETY: this stream is owned here, and if `may_fill` says so the outputs' call is held until this returns.
    unsafe {
        let mut filled = device.fill(address, byte, 1, stream).and(device.synchronize(stream));
        if filled.is_ok() && may_fill() {
            filled =
                outputs.iter().try_for_each(|output| device.fill(output.address as u64, byte, output.bytes, stream));
        }
        filled.and(device.synchronize(stream)).and(device.destroy_stream(stream))
    }
}
