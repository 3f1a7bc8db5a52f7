//! A mapping through which one store reaches all ranks' parts of a window, and one load sums them.

use std::os::fd::AsFd;
use std::sync::Arc;

use oxccl_bootstrap::{Failure, Team};

use crate::driver::owned::log_if_failed;
use crate::driver::{Address, Device, Physical, Result};
use crate::memory::allocation::{Handle, Range};
use crate::memory::heap::first_complaint;

/// This rank's hold on a multicast object, to which its part of the window is bound.
struct Object {
    device: Arc<dyn Device>,
    handle: Physical,
    bound_bytes: usize,
}

impl Drop for Object {
    fn drop(&mut self) {
        if let (Ok(Some(multicast)), 1..) = (self.device.multicast(), self.bound_bytes) {
            // SAFETY: the binding is this object's own, and its mapping has gone.
            log_if_failed(unsafe { multicast.unbind(self.handle, self.bound_bytes) });
        }
        drop(Handle(&*self.device, self.handle));
    }
}

/// It must outlive every kernel that uses it.
pub struct MulticastWindow {
    /// The multicast address of the window's first byte.
    pub start: Address,
    _range: Range,
    _object: Object,
}

impl MulticastWindow {
    /// With all ranks of `team`, each on a GPU of its own. The inner error says why there can be no such mapping, and
    /// is the same on all of them.
    pub fn new(
        device: &Arc<dyn Device>,
        team: &Team,
        address: Address,
        len: usize,
    ) -> std::result::Result<std::result::Result<Self, String>, Failure> {
        let multicast = device.multicast()?;
        let backing = device.find_physical(address)?.map(|backing| (Handle(&**device, backing.physical), backing));
        let place = backing
            .as_ref()
            .filter(|_| multicast.is_some())
            .map(|(_, at)| ((address - at.start) as usize, len, at.len));
        let places: Option<Vec<_>> = team.all_gather("size a multicast object", &place)?.into_iter().collect();
        let (Some(multicast), Some((memory, _)), Some(places)) = (multicast, backing, places) else {
            return Ok(Err("a rank's GPU has no multicast, or its buffer is not from ncclMemAlloc".into()));
        };
        let offset = places[0].0;
        let shortest = places.iter().map(|place| place.1).min().unwrap_or(len);
        let bytes = (offset + shortest).next_multiple_of(device.info().granularity);
        if places.iter().any(|place| place.0 != offset || place.2 < bytes) {
            return Ok(Err("the ranks' buffers are at different offsets in their allocations".into()));
        }

        macro_rules! on_all {
            ($step:literal, $outcome:expr) => {{
                let outcome: Result<_> = $outcome;
                match first_complaint(team, $step, outcome.as_ref().err().map(ToString::to_string))? {
                    Some(complaint) => return Ok(Err(complaint)),
                    None => outcome?,
                }
            }};
        }
        let hold = |handle| Object { device: device.clone(), handle, bound_bytes: 0 };
        let created = (team.rank() == 0).then(|| multicast.create(team.size(), bytes).map(hold)).transpose();
        let mut object = on_all!("create a multicast object", created);
        // SAFETY: the handle is live.
        let descriptor = object.as_ref().map(|object| unsafe { device.export(object.handle) }).transpose()?;
        team.share_descriptors("share a multicast object", descriptor.as_ref().map(AsFd::as_fd), |_, descriptor| {
            object = Some(hold(device.import(descriptor.as_fd())?));
            Ok(())
        })?;
        let mut object = object.expect("rank 0 has shared it");
        // Binding waits until every device has been added, so a rank that fails to must stop the others first.
        // SAFETY: the handle is live.
        on_all!("join a multicast object", unsafe { multicast.add_device(object.handle) });
        // SAFETY: both handles are live, and of at least that many bytes.
        let bound = unsafe { multicast.bind(object.handle, memory.1, bytes) }.map(|()| object.bound_bytes = bytes);
        on_all!("bind a multicast object", bound);
        let map = |mut range: Range| {
            let handle = std::mem::ManuallyDrop::new(Handle(&**device, object.handle));
            range.map(0, bytes, &handle).map(|()| range)
        };
        let range = on_all!("map a multicast object", Range::reserve(device, bytes).and_then(map));
        Ok(Ok(Self { start: range.start + offset as u64, _range: range, _object: object }))
    }
}
