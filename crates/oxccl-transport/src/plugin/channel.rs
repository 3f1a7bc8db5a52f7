//! One of a plugin's one-way connections, and the memory that is registered with it.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;

use super::abi::{Device, Function, Object, Table};
use super::library::Plugin;
use crate::Span;
use crate::decoder::HEADER_BYTES;
use crate::pages::Pages;

/// How many requests a channel has at most. Every version allows that many.
pub const DEPTH: usize = 8;
/// The most data that goes in a cell, beside its header.
pub const SMALL_BYTES: usize = 32 << 10;
pub const CELL_BYTES: usize = SMALL_BYTES + HEADER_BYTES.next_multiple_of(4096);
/// The most data in one request of the second channel, and how many such pieces its bounce buffer holds.
pub const PIECE_BYTES: usize = 512 << 10;
pub const BOUNCES: usize = 2;
/// In a header's kind: its data comes on the second channel.
pub const IS_APART: u64 = 1 << 63;

pub struct Region {
    pub span: Span,
    pub on_gpu: bool,
    pub dma_buf: Option<(OwnedFd, u64)>,
}

/// What a rank's connections share.
pub struct Context {
    pub plugin: Arc<Plugin>,
    pub regions: Mutex<BTreeMap<u64, Arc<Region>>>,
}

/// Memory that the plugin knows.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub span: Span,
    pub handle: *mut c_void,
    pub on_gpu: bool,
}

impl Buffer {
    pub fn part(self, offset: usize, bytes: usize) -> Self {
        Self { span: Span { address: self.span.address + offset, bytes }, ..self }
    }
}

/// A listener or a connection, which is closed when it is dropped.
pub struct Channel {
    pub object: Object,
    close: Function,
    device: Device,
    /// Each region is registered at its first use. One without a handle goes through the bounce buffer.
    regions: Vec<(Arc<Region>, Option<*mut c_void>)>,
    own: Option<(Pages, *mut c_void)>,
    pub context: Arc<Context>,
}

impl Channel {
    /// # Safety
    /// `object` is new, and `close` closes it.
    pub unsafe fn new(context: &Arc<Context>, device: &Device, object: Object, close: Function) -> Self {
        Self { object, close, device: device.clone(), regions: Vec::new(), own: None, context: context.clone() }
    }

    pub fn table(&self) -> &Table {
        &self.context.plugin.table
    }

    /// The `index`-th of `count` buffers of `bytes` that the channel has to itself. They are made at the first call.
    pub fn own(&mut self, index: usize, count: usize, bytes: usize) -> io::Result<Buffer> {
        let (pages, handle) = match &mut self.own {
            Some(own) => own,
            none => {
                let pages = Pages::new(count * bytes)?;
                // SAFETY: the pages outlive the registration.
                let handle = unsafe { self.context.plugin.table.register(self.object, pages.span, false) }?;
                none.insert((pages, handle))
            }
        };
        Ok(Buffer { span: Span { address: pages.at(index % count * bytes), bytes }, handle: *handle, on_gpu: false })
    }

    /// The whole of a region, unless it must go through the bounce buffer.
    pub fn region(&mut self, region: &Arc<Region>) -> io::Result<Option<Buffer>> {
        let (table, Region { span, on_gpu, dma_buf }) = (self.table(), &**region);
        let dma_buf = dma_buf.as_ref().map(|(file, offset)| (file.as_fd(), *offset));
        let handle = match self.regions.iter().find(|(known, _)| Arc::ptr_eq(known, region)) {
            Some(&(_, handle)) => handle,
            None => {
                // SAFETY: a region lasts as long as the connections that use it.
                let handle = unsafe {
                    match on_gpu {
                        true if !self.device.takes_gpu_memory() => None,
                        true => Some(table.register_gpu(&self.device, self.object, *span, dma_buf)?),
                        false => (table.register(self.object, *span, false))
                            .inspect_err(|error| tracing::warn!("messages between hosts will be slower: {error}"))
                            .ok(),
                    }
                };
                self.regions.push((region.clone(), handle));
                handle
            }
        };
        Ok(handle.map(|handle| Buffer { span: *span, handle, on_gpu: *on_gpu }))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let handles = self.regions.iter().filter_map(|(_, handle)| *handle).chain(self.own.iter().map(|own| own.1));
        // SAFETY: they are this channel's, and are not used again. The plugin has logged any error.
        unsafe {
            handles.for_each(|handle| _ = self.table().deregister(self.object, handle));
            let _ = self.table().close(self.close, self.object);
        }
    }
}
