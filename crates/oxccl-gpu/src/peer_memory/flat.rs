//! Addresses at which the ranks' parts of a window lie one stride apart, where NVIDIA's kernels look for them.
//!
//! A stride is a multiple of 4 GiB, so windows share their reservations, or a few thousand would use up all addresses.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::driver::{Address, Device, Result};
use crate::memory::allocation::Range;

pub const LEAST_STRIDE: usize = 1 << 32;

/// Where all ranks' parts of a window start.
#[derive(Clone, Copy, Debug)]
pub struct Flat {
    /// The first rank's.
    pub base: Address,
    /// The distance to the next rank's, which is a power of two.
    pub stride: usize,
}

/// A reservation of one stride for each rank.
struct Arena {
    reserved: Range,
    device: Arc<dyn Device>,
    ranks: usize,
    stride: usize,
    /// The start and end of each lease within a stride.
    leased: Mutex<BTreeMap<usize, usize>>,
}

static ARENAS: Mutex<Vec<Weak<Arena>>> = Mutex::new(Vec::new());

/// The same offsets in every stride of an arena.
struct Lease(Arc<Arena>, usize);

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.leased.lock().remove(&self.1);
    }
}

impl Arena {
    fn lease(self: Arc<Self>, len: usize) -> Option<Lease> {
        let mut leased = self.leased.lock();
        let (starts, ends) = ([&0].into_iter().chain(leased.values()), leased.keys().chain([&self.stride]));
        let start = *starts.zip(ends).find(|&(start, end)| end - start >= len)?.0;
        leased.insert(start, start + len);
        Some(Lease(self.clone(), start))
    }
}

/// A range with room for `len` bytes, a multiple of the granularity, at each of `ranks` strides; and that stride.
pub(crate) fn reserve(device: &Arc<dyn Device>, ranks: usize, len: usize) -> Result<(Range, usize)> {
    // An arena may end here, and the driver is not called under the lock.
    let arenas: Vec<_> = ARENAS.lock().iter().filter_map(Weak::upgrade).collect();
    let mut fitting = arenas.into_iter().filter(|arena| Arc::ptr_eq(&arena.device, device) && arena.ranks == ranks);
    let lease = match fitting.find_map(|arena| arena.lease(len)) {
        Some(lease) => lease,
        None => {
            let stride = len.next_power_of_two().max(LEAST_STRIDE);
            let (reserved, leased) = (Range::reserve(device, ranks * stride)?, BTreeMap::from([(0, len)]).into());
            let arena = Arc::new(Arena { reserved, device: device.clone(), ranks, stride, leased });
            let mut arenas = ARENAS.lock();
            arenas.retain(|arena| arena.strong_count() > 0);
            arenas.push(Arc::downgrade(&arena));
            Lease(arena, 0)
        }
    };
    let (start, stride) = (lease.0.reserved.start + lease.1 as u64, lease.0.stride);
    Ok((Range::leased(device, start, (ranks - 1) * stride + len, Box::new(lease)), stride))
}

#[cfg(all(test, feature = "host-driver"))]
mod tests {
    use super::*;

    #[test]
    fn windows_share_a_reservation_until_it_is_full() {
        const GIB: usize = 1 << 30;
        let device = crate::driver::host::load(Default::default()).device(0).unwrap();
        let take = |len| reserve(&device, 3, len).unwrap();
        let [first, second, third] = [GIB, 2 * GIB, GIB].map(|len| take(len).0);
        assert_eq!([second.start, third.start], [1, 3].map(|gib| first.start + gib * GIB as u64));
        assert!(take(GIB).0.start.abs_diff(first.start) >= 3 * LEAST_STRIDE as u64);
        drop(second);
        assert_eq!(take(GIB).0.start, first.start + GIB as u64);
        assert_eq!(take(5 * GIB).1, 8 * GIB);
    }
}
