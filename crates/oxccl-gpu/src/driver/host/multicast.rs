//! Multicast objects. Each is a file that lists its devices, and for each the process and the descriptor of its copy.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;

use oxccl_os::{READ_WRITE, SharedMemory};

use super::physical::Allocation;

/// In place of the device that owns an allocation.
pub(super) const OWNER: usize = 255;
/// The file opens with the number of devices, in an entry of its own.
type Entry = [u32; 3];
const ADDED: u32 = 1;
const BOUND: u32 = 2;

fn read(object: &Allocation, index: usize) -> io::Result<Entry> {
    let mut entry = Entry::default();
    object.file.read_exact_at(bytemuck::bytes_of_mut(&mut entry), (index * size_of::<Entry>()) as u64).map(|()| entry)
}

fn write(object: &Allocation, index: usize, entry: Entry) -> io::Result<()> {
    object.file.write_all_at(bytemuck::bytes_of(&entry), (index * size_of::<Entry>()) as u64)
}

/// The entries of the devices that have come as far as `stage`, once all have.
fn all_at(object: &Allocation, stage: u32) -> io::Result<Vec<Entry>> {
    let mut entries = (1..=OWNER).map(|index| read(object, index)).collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| entry[0] >= stage);
    match object.owner == OWNER && entries.len() == read(object, 0)?[0] as usize {
        true => Ok(entries),
        false => Err(io::Error::other("it is no multicast object, or lacks a device")),
    }
}

pub(super) fn create(devices: usize, len: usize) -> io::Result<Allocation> {
    if !(2..=oxccl_plan::MAX_RANKS).contains(&devices) {
        return Err(io::Error::other(format!("a multicast object cannot have {devices} devices")));
    }
    let object = Allocation::create(len, OWNER)?;
    (1..=OWNER).try_for_each(|index| write(&object, index, [0; 3]))?;
    write(&object, 0, [devices as u32, 0, 0]).map(|()| object)
}

pub(super) fn add_device(object: &Allocation, device: usize) -> io::Result<()> {
    write(object, device + 1, [ADDED, 0, 0])
}

/// The memory must stay open while others map the object.
pub(super) fn bind(object: &Allocation, memory: &Allocation) -> io::Result<()> {
    all_at(object, ADDED)?;
    write(object, memory.owner + 1, [BOUND, std::process::id(), memory.file.as_raw_fd() as u32])
}

pub(super) fn map_copies(object: &Allocation) -> io::Result<Vec<SharedMemory>> {
    let map = |[_, process, descriptor]: Entry| {
        let file = File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"))?;
        SharedMemory::map(file.as_fd(), READ_WRITE)
    };
    all_at(object, BOUND)?.into_iter().map(map).collect()
}
