//! A back end that has never run on its hardware must earn trust: the first communicator on each of its GPUs sums known
//! numbers, through the memory that it will go on to use. Sums never touch second heaps, so there it sends numbers too.

use std::time::{Duration, Instant};

use oxccl_bootstrap::{Failure, FailureKind, LocalComm};
use oxccl_plan::{Call, Collective as Kind, DataType, RankSet};
use parking_lot::Mutex;

use crate::driver::{Address, Device, DriverError, Result};
use crate::launch::Engine;
use crate::launch::collective::{Buffer, Collective, Scale};
use crate::launch::transfers::Transfer;
use crate::memory::allocation::Allocation;
use crate::memory::first_complaint;

/// Sizes for packets and for staging. The third call of each comes to a slot that was used before, and so would meet a
/// stale cache.
const COUNTS: [usize; 6] = [100, 100, 100, MOST, MOST, MOST];
const MOST: usize = 1 << 17;
const PATIENCE: Duration = Duration::from_secs(60);

static PASSED: Mutex<Vec<[u8; 16]>> = Mutex::new(Vec::new());

pub fn is_due(device: &dyn Device) -> bool {
    device.needs_self_check() && !PASSED.lock().contains(&device.info().uuid)
}

/// Small whole numbers, whose sums are exact.
fn term(round: usize, rank: usize, index: usize) -> f32 {
    ((index + 7 * round) * (2 * rank + 1) % 1021) as f32
}

impl Engine {
    /// With all ranks, which all get the same verdict. It leaves the engine as it was after set-up.
    pub(crate) fn check_self(&mut self, local: &LocalComm) -> std::result::Result<(), Failure> {
        let data = Allocation::new(&self.device, 4 * MOST * (1 + self.second_peers(local).len()))?;
        let info = self.device.info().clone();
        for (round, count) in COUNTS.into_iter().enumerate() {
            let fault = self.sum(local, data.address(), round, count).unwrap_or_else(|error| Some(error.0));
            let of_sends = self.swap(local, data.address(), round, count).unwrap_or_else(|error| Some(error.0));
            let place = format!("rank {} ({}, {})", local.rank(), info.name, info.architecture);
            let complaint = (fault.map(|fault| format!("in an all-reduce of {count} floats on {place}, {fault}")))
                .or(of_sends.map(|fault| format!("in sends of {count} floats to {place}, {fault}")));
            if let Some(complaint) = first_complaint(local, "check the first collective", complaint)? {
                // A kernel that is stuck may still use them.
                std::mem::forget((data, self.resources.clone()));
                let message = format!(
                    "oxccl failed its self-check, and must not be used on this GPU: {complaint}. Please report this \
                     with the output of `oxccl doctor`; NCCL_P2P_DISABLE=1 may avoid it"
                );
                return Err(Failure::new(FailureKind::Device, Vec::new(), message));
            }
        }
        // Kernels count calls, and the program's first must be the first.
        self.resources.heaps.lock().clear(local.rank(), &*self.device, &self.stream)?;
        // SAFETY: the state is that long, and no kernel is running.
        unsafe { self.device.fill(self.geometry.0.state, 0, self.geometry.views_offset(0), self.stream.handle) }?;
        self.stream.synchronize()?;
        *self.order.enqueued.eager_blocks.lock() = 0;
        self.device_status().take_waits();
        // Heaps in host memory say nothing of those on the GPUs.
        PASSED.lock().extend((!self.through_host).then_some(info.uuid));
        local.barrier("finish the self-check")
    }

    /// What is wrong with one sum, if anything.
    fn sum(&mut self, local: &LocalComm, address: Address, round: usize, count: usize) -> Result<Option<String>> {
        let mut values: Vec<_> = (0..count).map(|index| term(round, local.rank(), index)).collect();
        let (call, buffer) = (Call::new(Kind::AllReduce, count, DataType::F32), Buffer { address, window: None });
        let work =
            Collective { call, plan: self.domain.plan(&call), input: buffer, output: buffer, scale: Scale::Value(0) };
        // SAFETY: the values and the allocation hold `count` floats, and the stream is live.
        unsafe {
            self.stream.copy(address, values.as_ptr() as Address, 4 * count)?;
            self.enqueue(&work, self.stream.handle)?;
            self.await_own_stream()?;
            self.stream.copy(values.as_mut_ptr() as Address, address, 4 * count)?;
        }
        Ok(values.into_iter().enumerate().find_map(|(index, found)| {
            let expected: f32 = (0..local.size()).map(|rank| term(round, rank, index)).sum();
            (found != expected).then(|| format!("element {index} is {found} and not {expected}"))
        }))
    }

    fn second_peers(&self, local: &LocalComm) -> RankSet {
        if self.through_host { self.mapped_peers.without(local.rank()) } else { RankSet::default() }
    }

    /// What is wrong with one message from each peer with which this rank has second heaps, if anything.
    fn swap(&mut self, local: &LocalComm, address: Address, round: usize, count: usize) -> Result<Option<String>> {
        let peers = self.second_peers(local);
        if peers.is_empty() {
            return Ok(None);
        }
        let transfer = |kind, root, row: usize| Transfer {
            call: Call { root, ..Call::new(kind, count, DataType::F32) },
            buffer: Buffer { address: address + (4 * count * row) as u64, window: None },
        };
        let both_ways = |(peer, row)| [transfer(Kind::Send, peer, 0), transfer(Kind::Recv, peer, row)];
        let transfers = Vec::from_iter(peers.iter().zip(1..).flat_map(both_ways));
        let mut values = Vec::from_iter((0..count).map(|index| term(round, local.rank(), index)));
        values.resize(count * (1 + peers.len()), -1.0);
        // SAFETY: the values and the allocation hold a row for this rank and for each peer, and the stream is live.
        unsafe {
            self.stream.copy(address, values.as_ptr() as Address, 4 * values.len())?;
            self.enqueue_transfers(&transfers, 0, self.stream.handle)?;
            self.await_own_stream()?;
            self.stream.copy(values.as_mut_ptr() as Address, address, 4 * values.len())?;
        }
        Ok(peers.iter().zip(values.chunks(count).skip(1)).find_map(|(peer, row)| {
            let index = (0..count).find(|&index| row[index] != term(round, peer, index))?;
            let (sender, found, expected) = (local.name_ranks([peer]), row[index], term(round, peer, index));
            Some(format!("element {index} of the message from {sender} is {found} and not {expected}"))
        }))
    }

    fn await_own_stream(&self) -> Result<()> {
        let started = Instant::now();
        // SAFETY: the stream is live.
        while !unsafe { self.device.is_idle(self.stream.handle) }? {
            if started.elapsed() > PATIENCE {
                self.device_status().abort();
                return Err(DriverError(format!("the kernel had not ended after {PATIENCE:?}")));
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }
}
