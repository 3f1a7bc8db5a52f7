//! An engine's wires, by peer and strand.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use foldhash::HashMap;
use oxccl_bootstrap::ControlPlane;
use oxccl_bootstrap::wire::{Crew, Lasting, Signals, Span, Tag, Transport, Wire, WireError};
use rustix::event::PollFlags;

use crate::strands;

/// A connected wire.
struct Open {
    peer: usize,
    strand: usize,
    wire: Box<dyn Wire>,
    /// The puts and expected messages so far, and how many of them are complete.
    started: Signals,
    finished: Signals,
}

/// One put or expected message.
#[derive(Clone, Copy)]
pub struct Ticket {
    wire: usize,
    number: u64,
    is_put: bool,
}

/// Whether the staging memory has been prepared for wires. That can pin it, so an engine that is never used skips it.
pub enum Adoption {
    Due(Arc<dyn Transport>, Span),
    Done(#[expect(dead_code, reason = "it is there to be dropped")] Box<dyn Send + Sync>),
}

pub struct Wires {
    control_plane: Arc<ControlPlane>,
    on_gpu: bool,
    crew: Crew,
    numbers: HashMap<(usize, usize), usize>,
    wires: Vec<Open>,
    /// The wires with unfinished messages.
    busy: Vec<usize>,
    pub adoption: Adoption,
}

impl Wires {
    pub fn new(control_plane: Arc<ControlPlane>, on_gpu: bool, crew: Crew) -> Self {
        Self {
            control_plane,
            on_gpu,
            crew,
            numbers: HashMap::default(),
            wires: Vec::new(),
            busy: Vec::new(),
            adoption: Adoption::Done(Box::new(())),
        }
    }

    /// The number of a wire, once it is connected. The first call asks for that.
    pub fn find(&mut self, peer: usize, strand: usize) -> Option<usize> {
        if let Some(&number) = self.numbers.get(&(peer, strand)) {
            return Some(number);
        }
        if let Adoption::Due(transport, span) = &self.adoption {
            let adopted = transport.adopt(Lasting::Host(*span));
            let adopted = adopted.inspect_err(|error| tracing::warn!("messages between hosts will be slower: {error}"));
            self.adoption = Adoption::Done(Box::new(adopted.ok()));
        }
        let wire = self.crew.assist(self.control_plane.wire(peer, strands::purpose(strand, self.on_gpu), strand)?);
        self.numbers.insert((peer, strand), self.wires.len());
        self.wires.push(Open { peer, strand, wire, started: Signals::default(), finished: Signals::default() });
        Some(self.wires.len() - 1)
    }

    /// Starts a put, or expects a message.
    ///
    /// # Safety
    /// As for [`Wire::put`] or [`Wire::expect`].
    pub unsafe fn start(&mut self, number: usize, is_put: bool, tag: Tag, spans: &[Span]) -> Ticket {
        let open = &mut self.wires[number];
        if open.is_idle() {
            self.busy.push(number);
        }
        // SAFETY: passed on from the caller.
        unsafe { if is_put { open.wire.put(tag, spans) } else { open.wire.expect(tag, spans) } };
        let count = if is_put { &mut open.started.sent } else { &mut open.started.received };
        *count += 1;
        Ticket { wire: number, number: *count, is_put }
    }

    /// The peer for which a message is still waiting.
    pub fn holds_up(&self, ticket: Ticket) -> Option<usize> {
        let Open { peer, finished, .. } = &self.wires[ticket.wire];
        (ticket.number > if ticket.is_put { finished.sent } else { finished.received }).then_some(*peer)
    }

    /// Says whether anything moved, or which peer and strand failed.
    pub fn poll(&mut self) -> Result<bool, (usize, usize, WireError)> {
        let mut moved = false;
        for &number in &self.busy {
            let open = &mut self.wires[number];
            let signals = open.wire.poll().map_err(|error| (open.peer, open.strand, error))?;
            moved |= std::mem::replace(&mut open.finished, signals) != signals;
        }
        if moved {
            self.busy.retain(|&number| !self.wires[number].is_idle());
        }
        Ok(moved)
    }

    /// What to sleep on.
    pub fn alarms(&mut self) -> impl Iterator<Item = (RawFd, PollFlags)> {
        self.wires.iter_mut().filter(|open| !open.is_idle()).map(|open| {
            let (descriptor, events) = open.wire.alarm();
            (descriptor.as_raw_fd(), events)
        })
    }

    /// Ends every wire's use of memory.
    pub fn close(&mut self) {
        self.busy.clear();
        self.numbers.clear();
        self.wires.clear();
    }
}

impl Open {
    fn is_idle(&self) -> bool {
        (self.started.sent, self.started.received) == (self.finished.sent, self.finished.received)
    }
}
