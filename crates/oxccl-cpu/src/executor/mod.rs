//! Runs a group's programs, and its transfers with other hosts, on the caller's thread.

mod channel;
mod group;
mod memory;
mod remote;

use oxccl_plan::net::NetLayout;
use oxccl_plan::{Fault, Fingerprint, RankSet};
use oxccl_proxy::{Port, Put, Span, Ticket};

use self::channel::Channel;
pub use self::group::{Compiled, Group, GroupCall};
use self::memory::Memory;
use self::remote::RemoteTransfers;
use crate::Transfer;
use crate::kernel::Calculator;
use crate::stepper::Stepper;
use crate::windows::Windows;

/// A rank's net buffer.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Net {
    pub layout: NetLayout,
    pub address: usize,
    /// How puts name its first byte.
    pub place: u64,
    /// This rank's number among all.
    pub rank: usize,
}

impl Net {
    /// The word at `offset`, which a peer's put sets.
    #[inline]
    fn signal(&self, offset: usize) -> u64 {
        use std::sync::atomic::{AtomicU64, Ordering};
        // SAFETY: the offset is one of the layout's, and the buffer outlives the engine.
        unsafe { AtomicU64::from_ptr((self.address + offset) as *mut u64) }.load(Ordering::Acquire)
    }

    /// # Safety
    /// As for [`Port::put`].
    #[inline]
    unsafe fn put(
        &self,
        port: &mut Port<'_>,
        [peer, rail]: [usize; 2],
        source: Span,
        to: usize,
        signal: Option<(usize, u64)>,
    ) -> Ticket {
        let signal = signal.map(|(offset, value)| (self.place + offset as u64, value));
        // SAFETY: passed on from the caller.
        unsafe { port.put(Put { peer, rail, source, remote: self.place + to as u64, signal }) }
    }
}

/// A wait for a rank on another host.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct RemoteWait {
    /// Of a send's or a receive's message.
    pub message: Option<u64>,
    pub call: Fingerprint,
    pub peer: usize,
}

/// What the channels share.
struct Context {
    memory: Memory,
    net: Net,
    /// Of the group that is running across hosts.
    call_number: u64,
    calculator: Calculator,
    sources: Vec<*const u8>,
    targets: Vec<(*mut u8, crate::kernel::Store)>,
}

pub(crate) struct Executor {
    context: Context,
    channels: Vec<Channel>,
    remote: RemoteTransfers,
    /// How many of the first channels may be unfinished.
    running: usize,
}

impl Executor {
    pub fn shared_bytes(ranks: usize, spans_hosts: bool) -> usize {
        Memory::new(std::ptr::null_mut(), 0, ranks, spans_hosts).bytes()
    }

    /// `net` comes with the number of all ranks.
    ///
    /// # Safety
    /// `shared` must have [`Self::shared_bytes`] that were zero, and the net buffer must be as its layout says.
    pub unsafe fn new(shared: *mut u8, rank: usize, ranks: usize, net: Option<(Net, usize)>) -> Self {
        let (memory, (net, all_ranks)) =
            (Memory::new(shared, rank, ranks, net.is_some()), net.unwrap_or((Net::default(), ranks)));
        let channels = (0..memory.channels).map(Channel::new).collect();
        let (calculator, (sources, targets)) = (Calculator::new(all_ranks), Default::default());
        let context = Context { memory, net, call_number: 0, calculator, sources, targets };
        Self { context, channels, remote: RemoteTransfers::default(), running: 0 }
    }

    pub fn start_group(&mut self, group: &Group, call_number: u64) {
        (self.running, self.context.call_number) = (group.compiled.plan.channels(), call_number);
        self.channels[..self.running].iter_mut().for_each(|channel| channel.start(&group.compiled.plan));
    }

    pub fn start_transfers(&mut self, remote: &[Transfer]) {
        self.remote.start(remote, &self.context.net);
    }

    pub fn has_message(&self, peer: usize) -> bool {
        self.remote.has_message(peer, &self.context.net)
    }

    pub fn credits<'a>(&'a self, remote: &'a [Transfer]) -> impl Iterator<Item = (usize, bool, u64)> {
        self.remote.credits(remote, &self.context.net)
    }

    pub fn runs_group(&self) -> bool {
        self.running > 0
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.running > 0 || self.remote.is_busy()
    }

    /// Goes as far as it can without waiting, and says whether anything moved.
    ///
    /// # Safety
    /// The group and the transfers must be those that were started, with valid buffers.
    pub unsafe fn advance(
        &mut self,
        group: Option<&Group>,
        remote: &[Transfer],
        mut port: Option<&mut Port<'_>>,
        (stepper, windows): (&Stepper, &Windows),
    ) -> Result<bool, Fault> {
        let mut moved = false;
        // Steps post puts, the port sends them, and steps take up what has come.
        for is_first_pass in [true, false] {
            if let Some(group) = group {
                for channel in &mut self.channels[..self.running] {
                    // SAFETY: passed on from the caller.
                    moved |=
                        unsafe { channel.advance(group, &mut self.context, port.as_deref_mut(), stepper, windows) }?;
                }
                self.running =
                    self.channels[..self.running].iter().rposition(Channel::is_busy).map_or(0, |last| last + 1);
            }
            let Some(port) = port.as_deref_mut() else { break };
            // SAFETY: passed on from the caller.
            moved |= self.remote.is_busy() && unsafe { self.remote.advance(remote, &self.context.net, port) }?;
            if !(is_first_pass && self.is_busy() && port.poll()) {
                break;
            }
            moved = true;
        }
        Ok(moved)
    }

    /// The ranks of this host that it waits for.
    pub fn awaited(&self) -> RankSet {
        RankSet(self.channels[..self.running].iter().fold(0, |all, channel| all | channel.missing.0))
    }

    pub fn remote_waits<'a>(
        &'a self,
        group: Option<&'a Group>,
        remote: &'a [Transfer],
    ) -> impl Iterator<Item = RemoteWait> {
        let of_group = move |peer| Some(RemoteWait { message: None, call: group?.fingerprint, peer });
        let channels = self.channels[..self.running].iter().filter_map(move |channel| of_group(channel.remote_peer?));
        channels.chain(self.remote.waits(remote))
    }
}
