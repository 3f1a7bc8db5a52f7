//! Connections through an NCCL net plugin, whose sends and receives match in the order of their posting.
//!
//! - **Headers and small messages go in cells,** for which the receiver always has receives posted.
//! - **Other data goes on a second channel.** The receiver posts a receive for it when it has the header: at its place if
//!   that is in a registered region, and otherwise in a bounce buffer. No plugin can take a receive back, so none is
//!   ever posted on a caller's memory.
//! - **An orderly end leaves no request open,** since some plugins then fail the process's other connections. Each end
//!   fills the other's last cells with empty messages.
//! - **The stream stays open.** It carries the listeners' addresses, and tells of the peer's end.

mod abi;
mod channel;
mod connection;
mod library;
mod log;
mod receiver;
mod sender;

use std::io;
use std::sync::Arc;

pub use abi::Device;
use channel::{Context, Region};
pub use library::{Options, Plugin, files_of_kind, open_library};
pub use log::{Logger, logger};

use crate::{Connection, Memory, NicRoute, Registration, Share, Stream, Transport};

/// The transport of a rank with a plugin.
pub struct PluginTransport {
    context: Arc<Context>,
    share: Share,
    gpu_obstacle: Option<String>,
}

/// Takes a region out of use when it is dropped.
struct Registered(Arc<Context>, u64);

impl PluginTransport {
    /// For a rank with a `share` of the plugin's devices. `gpu_obstacle` is why they should not reach a GPU.
    pub fn new(plugin: Arc<Plugin>, share: Share, gpu_obstacle: Option<String>) -> Self {
        let mut own = share.own.iter().map(|&index| &plugin.devices[index]);
        let host_only = own.find(|device| !device.takes_gpu_memory()).map(|device| {
            format!("the plugin takes no GPU memory on {}; it may need nvidia-peermem or dma-buf", device.name)
        });
        let context = Arc::new(Context { plugin, regions: Default::default() });
        Self { context, share, gpu_obstacle: host_only.or(gpu_obstacle) }
    }

    fn device(&self, route: NicRoute) -> &Device {
        self.share.pick(&self.context.plugin.devices, route)
    }
}

impl Transport for PluginTransport {
    fn open(&self, stream: Stream, route: NicRoute) -> io::Result<Box<dyn Connection>> {
        let device = self.device(route).clone();
        let device = if self.reaches_gpu(route) { device } else { device.for_host_memory() };
        Ok(Box::new(connection::PluginConnection::open(&self.context, &device, stream.into_plain()?)?))
    }

    fn register(&self, key: u64, memory: Memory<'_>) -> io::Result<Registration> {
        let region = match memory {
            Memory::Host(span) => Region { span, on_gpu: false, dma_buf: None },
            Memory::Gpu(span, dma_buf) => {
                let dma_buf = dma_buf.map(|(file, offset)| file.try_clone_to_owned().map(|file| (file, offset)));
                Region { span, on_gpu: true, dma_buf: dma_buf.transpose()? }
            }
        };
        self.context.regions.lock().insert(key, Arc::new(region));
        Ok(Box::new(Registered(self.context.clone(), key)))
    }

    fn reaches_gpu(&self, route: NicRoute) -> bool {
        self.share.reaches_gpu(route)
    }

    fn name(&self) -> String {
        self.context.plugin.name()
    }

    fn describe(&self, route: NicRoute) -> String {
        self.device(route).name.clone()
    }

    fn gpu_obstacle(&self) -> Option<&str> {
        self.gpu_obstacle.as_deref()
    }

    fn nics(&self) -> usize {
        self.share.own.len()
    }

    /// A plugin that takes only host memory is priced as sockets are, since it is usually made of them.
    fn rdma_gigabits(&self) -> Option<f64> {
        let first = self.device(NicRoute::default());
        (first.takes_gpu_memory() && first.megabits > 0).then(|| f64::from(first.megabits) / 1e3)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.0.regions.lock().remove(&self.1);
    }
}
