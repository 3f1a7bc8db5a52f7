//! A mapping through which one store reaches all ranks' parts of a window, and one load sums them.

use std::sync::Arc;

use oxccl_bootstrap::{Failure, LocalComm};

use crate::driver::owned::log_if_failed;
use crate::driver::{Address, Device, DriverError, Physical, Result};
use crate::memory::allocation::{Handle, Range};
use crate::memory::export::Export;
use crate::memory::first_complaint;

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
    range: Range,
    object: Option<Object>,
    len: usize,
}

/// The inner error says why there can be no such mapping, and is the same on all ranks.
type Outcome<T> = std::result::Result<std::result::Result<T, String>, Failure>;

/// Leaves the function with the first complaint of any rank.
macro_rules! on_all {
    ($local:expr, $step:literal, $outcome:expr) => {{
        let outcome: Result<_> = $outcome;
        match first_complaint($local, $step, outcome.as_ref().err().map(ToString::to_string))? {
            Some(complaint) => return Ok(Err(complaint)),
            None => outcome?,
        }
    }};
}

impl MulticastWindow {
    /// With all ranks of `local`, each on a GPU of its own.
    pub fn new(device: &Arc<dyn Device>, local: &LocalComm, address: Address, len: usize) -> Outcome<Self> {
        let (object, offset) = match Object::bind(device, local, address, len)? {
            Ok(bound) => bound,
            Err(reason) => return Ok(Err(reason)),
        };
        let map = |mut range: Range| object.map_in(&mut range).map(|()| range);
        let range = on_all!(local, "map a multicast object", Range::reserve(device, object.bound_bytes).and_then(map));
        Ok(Ok(Self { start: range.start + offset as u64, range, object: Some(object), len }))
    }

    /// Lets go of the memory, and keeps the address.
    pub(crate) fn unbind(&mut self) {
        self.range.unmap_all();
        self.object = None;
    }

    /// With all ranks: makes the address stand for new memory of the same shape.
    pub(crate) fn bind_again(&mut self, device: &Arc<dyn Device>, local: &LocalComm, address: Address) -> Outcome<()> {
        let object = match Object::bind(device, local, address, self.len)? {
            Ok((object, _)) => self.object.insert(object),
            Err(reason) => return Ok(Err(reason)),
        };
        on_all!(local, "map a multicast object", object.map_in(&mut self.range));
        Ok(Ok(()))
    }
}

impl Object {
    fn map_in(&self, range: &mut Range) -> Result<()> {
        range.map(0, self.bound_bytes, &std::mem::ManuallyDrop::new(Handle(&*self.device, self.handle)))
    }

    /// With all ranks. Gives the offset of `address` in the object too.
    fn bind(device: &Arc<dyn Device>, local: &LocalComm, address: Address, len: usize) -> Outcome<(Self, usize)> {
        let multicast = device.multicast()?;
        let backing = device.find_physical(address)?.map(|backing| (Handle(&**device, backing.physical), backing));
        let place = backing
            .as_ref()
            .filter(|_| multicast.is_some())
            .map(|(_, at)| ((address - at.start) as usize, len, at.len));
        let places: Option<Vec<_>> = local.all_gather("size a multicast object", &place)?.into_iter().collect();
        let (Some(multicast), Some((memory, _)), Some(places)) = (multicast, backing, places) else {
            return Ok(Err("a rank's GPU has no multicast, or its buffer is not from ncclMemAlloc".into()));
        };
        let offset = places[0].0;
        let shortest = places.iter().map(|place| place.1).min().unwrap_or(len);
        let bytes = (offset + shortest).next_multiple_of(device.info().granularity);
        if places.iter().any(|place| place.0 != offset || place.2 < bytes) {
            return Ok(Err("the ranks' buffers are at different offsets in their allocations".into()));
        }

        let hold = |handle| Object { device: device.clone(), handle, bound_bytes: 0 };
        let created =
            (local.rank() == 0).then(|| multicast.create(local.size(), bytes, local.is_rack()).map(hold)).transpose();
        let object = on_all!(local, "create a multicast object", created);
        // SAFETY: the handle is live.
        let export = object.as_ref().map(|object| unsafe { Export::new(&**device, local, object.handle) }).transpose();
        let export = on_all!(local, "export a multicast object", export);
        let mut object = object.ok_or_else(|| DriverError("rank 0 has shared no multicast object".into()));
        Export::share(local, "share a multicast object", export.as_ref(), |_, export| {
            object = export.import(&**device).map(hold);
        })?;
        let mut object = on_all!(local, "import a multicast object", object);
        // Binding waits until every device has been added, so a rank that fails to must stop the others first.
        // SAFETY: the handle is live.
        on_all!(local, "join a multicast object", unsafe { multicast.add_device(object.handle) });
        // SAFETY: both handles are live, and of at least that many bytes.
        let bound = unsafe { multicast.bind(object.handle, memory.1, bytes) }.map(|()| object.bound_bytes = bytes);
        on_all!(local, "bind a multicast object", bound);
        Ok(Ok((object, offset)))
    }
}
