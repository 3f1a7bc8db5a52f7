//! Ends the calls of a communicator that has failed. Nothing can withdraw their copies, so they run, and what they leave
//! is overwritten.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Weak};
use std::time::Duration;

use oxccl_gpu::driver::{self, Device};
use oxccl_gpu::{DeviceStatus, Engine};

use super::Pending;
use crate::exec::check::Span;

const NAP: Duration = Duration::from_micros(100);
/// A fill can be queued behind the very stream that it must precede, so the last barrier waits no longer for it.
const POISON_PATIENCE: Duration = Duration::from_secs(2);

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
        if self.can_poison {
            let (device, outputs, (done, outcome)) = (self.device.clone(), call.outputs.clone(), mpsc::channel());
            // The driver may block a thread until the stream moves on.
            let filler = std::thread::Builder::new().spawn(move || done.send(poison(&*device, &outputs)));
            self.can_poison = filler.is_ok() && outcome.recv_timeout(POISON_PATIENCE) == Ok(Ok(()));
        }
        self.device_status.open_barriers(last_barrier);
    }
}

fn poison(device: &dyn Device, outputs: &[Span]) -> driver::Result<()> {
    let stream = device.create_stream()?;
    // SAFETY: this stream is owned here, and the outputs' call is held at its last barrier. Only a fill that the driver
    // delays beyond `POISON_PATIENCE` lands behind the call, in the windows of a communicator that has failed.
    unsafe {
        let filled =
            outputs.iter().try_for_each(|output| device.fill(output.address as u64, 0xff, output.bytes, stream));
        filled.and(device.synchronize(stream)).and(device.destroy_stream(stream))
    }
}
