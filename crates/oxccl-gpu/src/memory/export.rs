//! How a local communicator's ranks pass device memory to one another: by descriptors on a host, and by fabric handles
//! in a rack.

use std::os::fd::{AsFd, OwnedFd};

use oxccl_bootstrap::{Failure, LocalComm};

use crate::driver::{Device, FabricHandle, Physical, Result};

/// What a peer needs in order to import some memory, or a multicast object.
pub(crate) enum Export {
    Descriptor(OwnedFd),
    Fabric(FabricHandle),
}

impl Export {
    /// # Safety
    /// The handle must be live.
    pub unsafe fn new(device: &dyn Device, local: &LocalComm, physical: Physical) -> Result<Self> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match local.is_rack() {
                true => device.export_to_fabric(physical).map(Self::Fabric),
                false => device.export(physical).map(Self::Descriptor),
            }
        }
    }

    pub fn import(&self, device: &dyn Device) -> Result<Physical> {
        match self {
            Self::Descriptor(descriptor) => device.import(descriptor.as_fd()),
            Self::Fabric(handle) => device.import_from_fabric(handle),
        }
    }

    /// With all ranks: calls `each` for every other rank that gives one. It returns once all ranks have done so.
    pub fn share(
        local: &LocalComm,
        step: &str,
        own: Option<&Self>,
        mut each: impl FnMut(usize, Self),
    ) -> std::result::Result<(), Failure> {
        let (descriptor, handle) = match own {
            Some(Self::Descriptor(descriptor)) => (Some(descriptor.as_fd()), None),
            Some(Self::Fabric(handle)) => (None, Some(*handle)),
            None => (None, None),
        };
        if !local.is_rack() {
            return local.share_descriptors(step, descriptor, |peer, descriptor| {
                each(peer, Self::Descriptor(descriptor));
                Ok(())
            });
        }
        for (peer, handle) in local.all_gather(step, &handle)?.into_iter().enumerate() {
            handle.filter(|_| peer != local.rank()).into_iter().for_each(|handle| each(peer, Self::Fabric(handle)));
        }
        local.barrier(step)
    }
}
