//! The checks that a link carries a kernel's writes, before anything relies on it.

use oxccl_bootstrap::{Failure, LocalComm};
use oxccl_plan::RankSet;

use crate::driver::owned::OwnStream;
use crate::driver::{Address, Device, Kernel, Launch, Result};
use crate::layout::{self, CONTROL_BYTES, CONTROL_MARKS, ProbeArgs};
use crate::memory::first_complaint;

/// One rank's means to check. Every method is for all ranks together.
pub(super) struct Probe<'a> {
    pub device: &'a dyn Device,
    pub local: &'a LocalComm,
    pub stream: &'a OwnStream,
    pub kernel: Kernel,
}

impl Probe<'_> {
    fn launch(&self, arguments: ProbeArgs) -> std::result::Result<(), Failure> {
        let (threads, argument) = (self.device.info().block_threads, bytemuck::bytes_of(&arguments));
        let (kernel, stream) = (self.kernel, self.stream.handle);
        let launch = Launch { kernel, blocks: 1, threads, argument, stream, overlaps: false, padding_bytes: 0 };
        // SAFETY: the kernel writes only to the heaps, and ends before they can be dropped.
        unsafe { self.device.launch(&launch) }?;
        self.stream.synchronize()?;
        self.local.barrier("write to every link")
    }

    fn read(&self, address: Address) -> Result<u64> {
        let mut word = 0u64;
        // SAFETY: the callers' addresses are in mapped heaps.
        unsafe { self.stream.copy(&raw mut word as Address, address, 8) }.map(|()| word)
    }

    /// Writes to each of `peers`, which do the same, and reads that back. Gives the peers for which both worked, and what
    /// went wrong with the others.
    pub fn links(
        &self,
        shape: layout::KernelComm,
        peers: RankSet,
        heap_of: impl Fn(usize) -> Address,
    ) -> std::result::Result<(RankSet, Option<String>), Failure> {
        self.launch(ProbeArgs { comm: shape, peers: peers.words(), multicast: 0, sums: 0 })?;
        let (local, rank, mut lost) = (self.local, self.local.rank(), [RankSet::default(); 2]);
        for peer in peers.iter() {
            for ((at, of), lost) in [(rank, peer), (peer, rank)].into_iter().zip(&mut lost) {
                let mark = self.read(heap_of(at) + (CONTROL_MARKS + 8 * of) as u64)?;
                lost.0 |= u128::from(mark != of as u64 + 1) << peer;
            }
        }
        let own = local.name_ranks([rank]);
        let complaint = match lost.map(|lost| (!lost.is_empty()).then(|| local.name_ranks(lost.iter()))) {
            [Some(peers), _] => Some(format!("writes from {peers} to {own} are lost")),
            [None, peers] => peers.map(|peers| format!("{own} cannot read back what it wrote to {peers}")),
        };
        Ok((RankSet(peers.0 & !(lost[0].0 | lost[1].0)), complaint))
    }

    /// Stores to the heaps' `multicast` address, and with `sums` has the switch sum there. Says what went wrong, the
    /// same on all ranks.
    pub fn multicast(
        &self,
        shape: layout::KernelComm,
        own_heap: Address,
        multicast: Address,
        sums: bool,
    ) -> std::result::Result<Option<String>, Failure> {
        let (rank, ranks) = (self.local.rank(), self.local.size());
        let holds = |slot: usize, number: usize| {
            let word = self.read(own_heap + (CONTROL_BYTES + shape.staging_offset as usize + 16 * slot) as u64)?;
            Ok::<_, Failure>(word as u32 == (number as f32).to_bits())
        };
        self.launch(ProbeArgs { comm: shape, peers: [0; 2], multicast, sums: 0 })?;
        let mut fault = None;
        for peer in 0..ranks {
            if !holds(peer, peer + 1)? {
                fault = Some(format!("a multicast store from {} is lost", self.local.name_ranks([peer])));
            }
        }
        let lost = first_complaint(self.local, "check multicast", fault)?;
        if lost.is_some() || !sums {
            return Ok(lost);
        }
        self.launch(ProbeArgs { comm: shape, peers: [0; 2], multicast, sums: 1 })?;
        let is_wrong = !holds(ranks + rank, ranks * (rank + 1))?;
        first_complaint(self.local, "check sums in the switch", is_wrong.then(|| "a sum in the switch is wrong".into()))
    }
}
