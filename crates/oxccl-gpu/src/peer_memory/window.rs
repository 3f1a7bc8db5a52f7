//! Windows: memory of which every rank has a part and maps all the others, so that calls on it need no staging.

use oxccl_bootstrap::{Failure, LocalComm};

use super::flat::{self, Flat};
use crate::driver::{self, Address, Backing, Device};
use crate::launch::Engine;
use crate::memory::allocation::{Handle, Range};
use crate::memory::first_complaint;

/// This rank's mappings of its peers' parts of a window. It must outlive every call on any of them.
pub struct PeerWindow {
    /// Where each peer's part starts.
    pub starts: Vec<Address>,
    /// The same with this rank's own part, if they lie as NVIDIA's kernels need them.
    pub flat: Option<Flat>,
    _range: Range,
}

impl Engine {
    /// With all ranks: shares `len` bytes at `address` as window `slot`. The inner error says why the window cannot
    /// be shared, and is the same on all ranks.
    pub fn share_window(
        &mut self,
        local: &LocalComm,
        slot: usize,
        address: Address,
        len: usize,
    ) -> Result<Result<PeerWindow, String>, Failure> {
        if self.through_host {
            return Ok(Err("the GPUs do not map one another's memory".into()));
        }
        let device = self.device.clone();
        let buffer = format!("the buffer of rank {}", local.world_rank(local.rank()));
        let exported = match find_backing(&*device, address, len)? {
            Some((own, backing)) => match own.export_to(local) {
                Ok(export) => Ok((own, backing, export)),
                Err(error) => Err(format!("{buffer} cannot be exported: {error}")),
            },
            None => Err(format!("{buffer} is not within one allocation from ncclMemAlloc")),
        };
        let place = exported.as_ref().map(|(_, at, _)| (at.len, address - at.start)).map_err(Clone::clone);
        let places: Result<(Vec<_>, Vec<_>), _> = local.all_gather("size a window", &place)?.into_iter().collect();
        let ((lens, offsets), (own, backing, export)) = match places.and_then(|places| Ok((places, exported?))) {
            Ok(found) => found,
            Err(reason) => return Ok(Err(reason)),
        };

        let (longest, offset) = (lens.iter().copied().max().unwrap_or_default(), offsets[local.rank()]);
        // AMD's GPUs run no kernel of NVIDIA's, and some releases of ROCm refuse unlike mappings in one reservation.
        let is_amd = device.info().architecture.starts_with("gfx");
        let needs_arena = local.size() > 1 && !is_amd && offsets.iter().all(|&other| other == offset);
        let flat = needs_arena.then(|| flat::reserve(&device, local.size(), longest)).and_then(|reserved| {
            let with_own = reserved.and_then(|(mut range, stride)| {
                range.map(local.rank() * stride, backing.len, &own).map(|()| (range, stride))
            });
            with_own.inspect_err(|error| tracing::info!("NVIDIA's kernels cannot reach a window's peers: {error}")).ok()
        });
        let (flat, mut range, stride) = match flat {
            Some((range, stride)) => (Some(Flat { base: range.start + offset, stride }), range, stride),
            None => {
                let alone = (local.size() == 1).then_some(Flat { base: address, stride: flat::LEAST_STRIDE });
                (alone, Range::reserve(&device, longest * local.size())?, longest)
            }
        };
        let complaint = range.map_peers(local, &export, &lens, stride)?.err().map(|error| error.0);
        if let Some(complaint) = first_complaint(local, "map a window", complaint)? {
            return Ok(Err(complaint));
        }
        let starts: Vec<_> = (0..local.size()).map(|peer| range.at(peer * stride) + offsets[peer]).collect();
        let views = local.all_gather("locate a window", &starts)?.iter().map(|starts| starts[local.rank()]).collect();
        self.write_views(slot, views)?;
        self.stream.synchronize()?;
        Ok(Ok(PeerWindow { starts, flat, _range: range }))
    }

    /// Enqueues the write of a slot's row in the engine's stream.
    pub(crate) fn write_views(&mut self, slot: usize, views: Vec<Address>) -> driver::Result<()> {
        assert!(self.geometry.views_offset(slot + 1) <= self.geometry.state_bytes(), "slot {slot} has no row");
        self.views.resize(self.views.len().max(slot + 1), Vec::new());
        self.views[slot] = views;
        let (row, views) = (self.geometry.0.state + self.geometry.views_offset(slot) as u64, &self.views[slot][..]);
        // SAFETY: the row has a word for each rank and no call uses it. A pageable source is read before this returns.
        unsafe { self.device.copy(row, views.as_ptr() as Address, size_of_val(views), self.stream.handle) }
    }
}

/// The exportable allocation that holds all of `len` bytes at `address`, if one does.
pub(crate) fn find_backing(
    device: &dyn Device,
    address: Address,
    len: usize,
) -> driver::Result<Option<(Handle<'_>, Backing)>> {
    let backing = device.find_physical(address)?.map(|backing| (Handle(device, backing.physical), backing));
    Ok(backing.filter(|(_, backing)| (address - backing.start) as usize + len <= backing.len))
}
