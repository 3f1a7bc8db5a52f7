//! Gives each pair of ranks the best link that works: each other's GPU memory, or else host memory.

use std::sync::Arc;

use oxccl_bootstrap::{Failure, FailureKind, LocalComm};
use oxccl_plan::RankSet;

use super::probe::Probe;
use crate::driver::{Device, Offer};
use crate::memory::device_heaps::DeviceHeaps;
use crate::memory::first_complaint;
use crate::memory::geometry::Geometry;
use crate::memory::heap::{Heaps, HostHeaps, SecondHeaps};
use crate::memory::multicast::MulticastWindow;

/// One rank's means to map heaps. Every method is for all ranks together.
pub(super) struct Linker<'a> {
    pub device: &'a Arc<dyn Device>,
    pub probe: Probe<'a>,
    /// What a heap's size must be a multiple of.
    pub granularity: usize,
}

/// Each rank's peers, of which only those count that name it too.
pub(super) fn agree(local: &LocalComm, step: &str, own: RankSet) -> Result<Vec<RankSet>, Failure> {
    let named = local.all_gather(step, &own)?;
    let mutual = |rank: usize| {
        (0..named.len())
            .filter(|&peer| peer == rank || named[rank].contains(peer) && named[peer].contains(rank))
            .collect()
    };
    Ok((0..named.len()).map(mutual).collect())
}

fn is_whole(peers: &[RankSet]) -> bool {
    peers.iter().all(|own| own.len() == peers.len())
}

impl Linker<'_> {
    /// Maps the heaps of `peers`, and takes the pairs whose link fails out of them. `geometry` is told whether all pairs
    /// are left. A rack has no host memory to fall back on, so there the inner error tells of a link that has failed.
    pub fn map(
        &self,
        peers: &mut Vec<RankSet>,
        geometry: impl Fn(bool) -> Geometry,
    ) -> Result<Offer<(Geometry, Heaps)>, Failure> {
        let (local, stream, rank) = (self.probe.local, self.probe.stream, self.probe.local.rank());
        let stride = |geometry: &Geometry| geometry.heap_bytes().next_multiple_of(self.granularity);
        let has_pairs = |peers: &[RankSet]| peers.iter().any(|own| own.len() > 1);
        let mut loss = None;
        if is_whole(peers) && self.device.info().shares_memory {
            let geometry = geometry(true);
            let heaps = self.map_devices(peers, &geometry, stride(&geometry))?;
            if is_whole(peers) {
                return Ok(Ok((geometry, Heaps::Devices(None, heaps))));
            }
            loss = heaps.complaint;
        }
        if local.is_rack() {
            return Ok(Err(loss.unwrap_or_else(|| "the driver rules out peer access between some of the GPUs".into())));
        }
        let geometry = geometry(false);
        let second = has_pairs(peers).then(|| self.map_devices(peers, &geometry, stride(&geometry))).transpose()?;
        let host = HostHeaps::new(self.device, local, stride(&geometry))?;
        let second =
            second.filter(|_| has_pairs(peers)).map(|heaps| SecondHeaps::new(heaps, peers[rank], &host, rank, stream));
        let second = second.transpose()?;
        let heaps = Heaps::Host(host, second);
        let (_, complaint) =
            self.probe.links(heaps.describe(geometry.0), RankSet::all(local.size()), |at| heaps.of(at))?;
        match first_complaint(local, "check every link", complaint)? {
            Some(reason) => {
                Err(Failure::new(FailureKind::Device, Vec::new(), format!("{reason}, even through host memory")))
            }
            None => Ok(Ok((geometry, heaps))),
        }
    }

    fn map_devices(
        &self,
        peers: &mut Vec<RankSet>,
        geometry: &Geometry,
        stride: usize,
    ) -> Result<DeviceHeaps, Failure> {
        let (local, rank) = (self.probe.local, self.probe.local.rank());
        let mut heaps = DeviceHeaps::new(self.device, local, self.probe.stream, stride, peers[rank])?;
        if local.size() == 1 {
            return Ok(heaps);
        }
        let mapped = agree(local, "map heaps", heaps.mapped)?;
        let (working, complaint) = self.probe.links(heaps.describe(geometry.0), mapped[rank], |at| heaps.of(at))?;
        let left = agree(local, "check every link", working)?;
        if left != *peers {
            heaps.complaint = first_complaint(local, "explain lost links", heaps.complaint.take().or(complaint))?;
            let pairs = |peers: &[RankSet]| peers.iter().map(|own| own.len() - 1).sum::<usize>() / 2;
            let (lost, all) = (pairs(peers) - pairs(&left), local.size() * (local.size() - 1) / 2);
            let who =
                if pairs(&left) == 0 { "all ranks".into() } else { format!("{lost} of the {all} pairs of ranks") };
            if let (Some(reason), 0, false) = (&heaps.complaint, rank, local.is_rack()) {
                tracing::warn!("{reason}; {who} stage their data in host memory instead, which is slower");
            }
        }
        *peers = left;
        Ok(heaps)
    }

    /// Gives heaps on the GPUs a multicast address if that works, with `sums` for those too. The result is how much
    /// further than this rank's heap it lies, or zero.
    pub fn add_multicast(&self, heaps: &mut Heaps, geometry: &Geometry, sums: bool) -> Result<u64, Failure> {
        let Heaps::Devices(multicast, heaps) = heaps else { return Ok(0) };
        let (local, own) = (self.probe.local, heaps.of(self.probe.local.rank()));
        let reason = match MulticastWindow::new(self.device, local, own, heaps.stride)? {
            Ok(window) => match self.probe.multicast(heaps.describe(geometry.0), own, window.start, sums)? {
                None => return Ok(multicast.insert(window).start.wrapping_sub(own)),
                Some(reason) => reason,
            },
            Err(reason) => reason,
        };
        match (local.rank(), sums) {
            (0, true) => tracing::warn!("NVLS was asked for, but multicast does not work: {reason}"),
            (0, false) => tracing::info!("multicast is not used: {reason}"),
            _ => {}
        }
        Ok(0)
    }
}
