//! The addresses that kernels can use: reservations, which fault until memory is mapped in them, and pinned ranges.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use oxccl_os::SharedMemory;
use rustix::mm::{self, MapFlags, ProtFlags};

use super::GRANULARITY;
use super::physical::Allocation;
use super::traffic::Home;
use crate::driver::{Address, DriverError, Result};

/// Ranges that do not overlap, by their start.
struct Ranges<T>(BTreeMap<Address, (usize, T)>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Ranges<T> {
    /// The last range that overlaps the given one.
    fn overlapping(&self, start: Address, len: usize) -> Option<(Address, usize, &T)> {
        let (&found, (found_len, value)) = self.0.range(..start.saturating_add(len as u64)).next_back()?;
        (found + *found_len as u64 > start).then_some((found, *found_len, value))
    }

    fn has_exactly(&self, start: Address, len: usize) -> bool {
        self.0.get(&start).is_some_and(|range| range.0 == len)
    }
}

pub(super) struct Mapping {
    /// The one device that may use it, unless it has been opened to that one's peers.
    pub device: usize,
    pub is_open: bool,
    /// The handle that it was made with.
    pub id: u64,
    pub allocation: Arc<Allocation>,
}

#[derive(Default)]
pub(super) struct Addresses {
    reserved: Ranges<()>,
    mapped: Ranges<Mapping>,
    pinned: Ranges<()>,
    /// These stay as reserved, so that a plain access faults.
    multicast: Ranges<Vec<SharedMemory>>,
}

fn refusal(verb: &str, start: Address, len: usize, why: impl std::fmt::Display) -> DriverError {
    DriverError(format!("cannot {verb} {len} bytes at {start:#x}: {why}"))
}

const RESERVED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

impl Addresses {
    pub fn reserve(&mut self, len: usize) -> Result<Address> {
        // SAFETY: the mapping is new, and only its own ends are trimmed.
        let start = unsafe {
            let padded =
                mm::mmap_anonymous(ptr::null_mut(), len.saturating_add(GRANULARITY), ProtFlags::empty(), RESERVED)
                    .map_err(|error| DriverError(format!("cannot reserve {len} bytes of addresses: {error}")))?;
            let before = padded.addr().next_multiple_of(GRANULARITY) - padded.addr();
            let _ = mm::munmap(padded, before);
            let _ = mm::munmap(padded.byte_add(before + len), GRANULARITY - before);
            padded.byte_add(before) as Address
        };
        self.reserved.0.insert(start, (len, ()));
        Ok(start)
    }

    /// # Safety
    ///
    /// Nothing uses the range.
    pub unsafe fn unreserve(&mut self, start: Address, len: usize) -> Result<()> {
        if !self.reserved.has_exactly(start, len) || self.mapped.overlapping(start, len).is_some() {
            return Err(refusal(
                "unreserve",
                start,
                len,
                "that is not one whole reservation with nothing mapped in it",
            ));
        }
        self.reserved.0.remove(&start);
        // SAFETY: the range is an empty reservation of ours.
        unsafe { mm::munmap(start as *mut c_void, len) }.map_err(|error| refusal("unreserve", start, len, error))
    }

    /// With `MapFlags::PRIVATE` for `sharing`, writes do not reach the memory.
    pub fn map(&mut self, start: Address, len: usize, mapping: Mapping, sharing: MapFlags) -> Result<()> {
        let refuse = |why: &str| Err(refusal("map", start, len, why));
        let holds =
            |(first, reserved, _): (Address, usize, _)| first <= start && start - first + len as u64 <= reserved as u64;
        if len != mapping.allocation.len {
            return refuse(&format!("the physical memory has {}", mapping.allocation.len));
        }
        if !start.is_multiple_of(GRANULARITY as u64) || !self.reserved.overlapping(start, len).is_some_and(holds) {
            return refuse("that is not an aligned range within one reservation");
        }
        if self.mapped.overlapping(start, len).is_some() {
            return refuse("something is mapped there");
        }
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, sharing | MapFlags::FIXED | MapFlags::NORESERVE);
        // SAFETY: it replaces an empty part of a reservation of ours.
        unsafe { mm::mmap(start as *mut c_void, len, access, flags, &mapping.allocation.file, 0) }
            .map_err(|error| refusal("map", start, len, error))?;
        self.mapped.0.insert(start, (len, mapping));
        Ok(())
    }

    /// # Safety
    ///
    /// Nothing uses the range.
    pub unsafe fn unmap(&mut self, start: Address, len: usize) -> Result<()> {
        if self.multicast.has_exactly(start, len) {
            self.multicast.0.remove(&start);
            return Ok(());
        }
        if !self.mapped.has_exactly(start, len) {
            return Err(refusal("unmap", start, len, "that is not one whole mapping"));
        }
        // SAFETY: the range is a mapping of ours, which the caller no longer uses.
        unsafe { mm::mmap_anonymous(start as *mut c_void, len, ProtFlags::empty(), RESERVED | MapFlags::FIXED) }
            .map_err(|error| refusal("unmap", start, len, error))?;
        self.mapped.0.remove(&start);
        Ok(())
    }

    pub fn map_multicast(&mut self, start: Address, len: usize, copies: Vec<SharedMemory>) {
        self.multicast.0.insert(start, (len, copies));
    }

    /// Where the copies of a multicast address are.
    pub fn copies_of(&self, address: Address) -> Vec<Address> {
        let (start, _, copies) =
            self.multicast.overlapping(address, 1).expect("a kernel's multicast address is mapped");
        copies.iter().map(|copy| copy.as_ptr() as Address + (address - start)).collect()
    }

    pub fn home_of(&self, address: Address) -> Option<Home> {
        let pinned = || self.pinned.overlapping(address, 1).map(|(start, len, ())| Home::Host(len, address - start));
        self.mapping(address).map(|(_, mapping)| Home::Device(mapping.allocation.owner)).or_else(pinned)
    }

    pub fn open(&mut self, start: Address, len: usize) -> Result<()> {
        let mapping = self.mapped.0.get_mut(&start).filter(|(mapped, _)| *mapped == len);
        mapping.ok_or_else(|| refusal("open", start, len, "that is not one whole mapping"))?.1.is_open = true;
        Ok(())
    }

    pub fn pin(&mut self, start: Address, len: usize) -> Result<()> {
        if start == 0 || len == 0 || !(start as usize | len).is_multiple_of(rustix::param::page_size()) {
            return Err(refusal("pin", start, len, "those are not whole pages"));
        }
        if self.pinned.overlapping(start, len).is_some() || self.reserved.overlapping(start, len).is_some() {
            return Err(refusal("pin", start, len, "some are pinned already, or are a device's"));
        }
        self.pinned.0.insert(start, (len, ()));
        Ok(())
    }

    pub fn unpin(&mut self, start: Address) -> Result<()> {
        self.pinned
            .0
            .remove(&start)
            .map(drop)
            .ok_or_else(|| DriverError(format!("no pinned range starts at {start:#x}")))
    }

    /// The start and content of the mapping at an address.
    pub fn mapping(&self, address: Address) -> Option<(Address, &Mapping)> {
        self.mapped.overlapping(address, 1).map(|(start, _, mapping)| (start, mapping))
    }

    pub fn is_pinned(&self, address: Address) -> bool {
        self.pinned.overlapping(address, 1).is_some()
    }

    /// Whether an address is the host's ordinary memory.
    pub fn is_pageable(&self, address: Address) -> bool {
        !self.is_pinned(address) && self.reserved.overlapping(address, 1).is_none()
    }

    /// Refuses a range that reaches into a reservation's unmapped part, or past the end of a pinned range.
    pub fn check_backed(&self, verb: &str, start: Address, len: usize) -> Result<()> {
        let mut next = start;
        while next - start < len as u64 {
            let mapped = self.mapped.overlapping(next, 1).map(|(first, len, _)| first + len as u64);
            let end = mapped.or_else(|| self.pinned.overlapping(next, 1).map(|(first, len, _)| first + len as u64));
            next = end.ok_or_else(|| refusal(verb, start, len, format!("{next:#x} is neither mapped nor pinned")))?;
        }
        Ok(())
    }
}
