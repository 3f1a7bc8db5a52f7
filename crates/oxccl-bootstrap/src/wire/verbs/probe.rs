//! Shows that a wire carries data, which no query of a port can.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{io, thread};

use oxccl_os::sleep_on;

use super::Verbs;
use crate::wire::{Span, Transport, Wire, WireError};

/// Longer than the NIC takes to give up, so that its reason is the one that is told.
pub(crate) const PROBE_PATIENCE: Duration = Duration::from_secs(30);
/// Enough for full packets, which a switch with a smaller MTU drops, and for memory to be registered.
const PROBE_BYTES: usize = 256 << 10;

/// Swaps one checked message with the peer, which does the same. The result goes to `tell` before the peer sees an end.
pub(crate) fn exchange<T>(mut wire: Box<dyn Wire>, tell: impl FnOnce(io::Result<()>) -> T) -> T {
    let pattern: [u8; 251] = std::array::from_fn(|index| index as u8);
    let (sent, started) = (pattern.repeat(PROBE_BYTES.div_ceil(pattern.len())), Instant::now());
    let mut received = vec![0; sent.len()];
    // SAFETY: the wire is dropped before either.
    unsafe {
        wire.put([0; 2], &[Span { address: sent.as_ptr() as usize, bytes: sent.len() }]);
        wire.expect([0; 2], &[Span { address: received.as_mut_ptr() as usize, bytes: sent.len() }]);
    }
    let result = loop {
        let (descriptor, events) = wire.alarm();
        let descriptor = descriptor.try_clone_to_owned();
        match wire.poll().map(|signals| (signals.sent, signals.received) == (1, 1)) {
            Ok(true) if received == sent => break Ok(()),
            Ok(true) | Err(WireError::Unexpected { .. }) => break Err(io::Error::other("a test message was damaged")),
            Ok(false) if started.elapsed() > PROBE_PATIENCE => break Err(io::ErrorKind::TimedOut.into()),
            Ok(false) => match descriptor {
                Ok(descriptor) => sleep_on([(descriptor.as_fd(), events)], Some(PROBE_PATIENCE / 30)),
                Err(error) => break Err(error),
            },
            Err(WireError::Closed) => break Err(io::ErrorKind::UnexpectedEof.into()),
            Err(WireError::Broken(error)) => break Err(error),
        };
    };
    let told = tell(result);
    drop(wire);
    told
}

impl Verbs {
    /// Sends a message through each port to itself.
    pub fn try_alone(&self) -> io::Result<()> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        (0..self.rails()).try_for_each(|rail| {
            let (near, far) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
            let end = |stream| exchange(self.open(stream, rail)?, |result| result);
            thread::scope(|scope| {
                let other = scope.spawn(|| end(far));
                match (end(near), other.join().expect("a probe does not panic")) {
                    (Err(error), Err(cause)) if crate::net::socket::is_hang_up(&error) => Err(cause),
                    (first, second) => first.and(second),
                }
            })
        })
    }
}
