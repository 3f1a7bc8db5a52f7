//! The GPU as the proxy uses it: streams for copies that kernels wait for, and the watch on them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use oxccl_bootstrap::Failure;
use oxccl_gpu::device_api::PinnedPages;
use oxccl_gpu::driver::{Device, Stream};
use oxccl_proxy::{CopyStream, Gpu, Pinned};

use crate::config::log::logged;
use crate::health::Health;
use crate::health::watchdog::{Cause, Stall, Watch, Watched, Watches};

/// A stream that was given work more recently than this is taken to be busy, and the driver is not asked.
const PATIENCE: Duration = Duration::from_millis(20);

pub struct ProxyGpu {
    pub device: Arc<dyn Device>,
    pub health: Arc<Health>,
}

impl Gpu for ProxyGpu {
    /// If the driver refuses, the next copy says why.
    fn adopt_thread(&self) {
        let _ = self.device.adopt_thread();
    }

    fn pin(&self, bytes: usize) -> Result<Pinned, Failure> {
        let pages = PinnedPages::take(&self.device, bytes)?;
        Ok(Pinned { on_host: pages.words().as_ptr() as u64, on_gpu: pages.address(), keep: Arc::new(pages) })
    }

    fn stream(&self) -> Result<Box<dyn CopyStream>, Failure> {
        Ok(Box::new(WatchedStream::new(&self.device, &self.health.watches)?))
    }

    fn stream_apart(&self) -> Result<Option<Box<dyn CopyStream>>, Failure> {
        let device = self.device.apart().unwrap_or_else(|error| {
            let risk =
                "a kernel that waits for a put or signal will stall if the program loads a module or frees memory";
            logged(|| tracing::warn!("the progress thread shares the program's context, so {risk}: {error}"));
            None
        });
        device.map(|device| Ok(Box::new(WatchedStream::new(&device, &self.health.watches)?) as _)).transpose()
    }
}

struct WatchedStream {
    shared: Arc<Shared>,
    watch: Watch<Progress>,
}

struct Shared {
    device: Arc<dyn Device>,
    stream: Stream,
    /// How many operations the driver has taken, and how many of those are known to have ended.
    enqueued: AtomicU64,
    drained: AtomicU64,
}

/// A stream as the watchdog sees it. The proxy cannot time it, since it may be waiting for it.
struct Progress {
    stream: Arc<Shared>,
    enqueued: u64,
    /// When that count was first seen, unless the stream has been found idle since.
    since: Option<Instant>,
}

impl WatchedStream {
    fn new(device: &Arc<dyn Device>, watches: &Watches) -> Result<Self, Failure> {
        let (stream, [enqueued, drained]) = (device.create_urgent_stream()?, Default::default());
        let shared = Arc::new(Shared { device: device.clone(), stream, enqueued, drained });
        let watch = watches.add(Some(Progress { stream: shared.clone(), enqueued: 0, since: None }));
        Ok(Self { shared, watch })
    }

    fn count(&self, enqueued: oxccl_gpu::driver::Result<()>) -> Result<(), Failure> {
        Ok(enqueued.map(|()| _ = self.shared.enqueued.fetch_add(1, Relaxed))?)
    }
}

impl CopyStream for WatchedStream {
    unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<(), Failure> {
        // SAFETY: the caller vouches for the ranges.
        self.count(unsafe { self.shared.device.copy(to, from, bytes, self.shared.stream) })
    }

    unsafe fn upload(&mut self, to: u64, from: u64, bytes: usize) -> Result<(), Failure> {
        // SAFETY: the caller vouches for the ranges.
        self.count(unsafe { self.shared.device.upload_past_kernels(to, from, bytes, self.shared.stream) })
    }

    unsafe fn write(&mut self, to: u64, value: u64) -> Result<(), Failure> {
        // SAFETY: the caller vouches for the word.
        self.count(unsafe { self.shared.device.write_word(self.shared.stream, to, value) })
    }

    fn drain(&mut self) -> Result<(), Failure> {
        let enqueued = self.shared.enqueued.load(Relaxed);
        if self.shared.drained.load(Relaxed) != enqueued {
            // SAFETY: the stream is owned here.
            unsafe { self.shared.device.synchronize(self.shared.stream) }?;
            self.shared.drained.store(enqueued, Relaxed);
        }
        Ok(())
    }
}

impl Drop for WatchedStream {
    fn drop(&mut self) {
        let _ = self.drain();
        self.watch.lock().take();
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: the stream is owned here.
        let _ = unsafe { self.device.destroy_stream(self.stream) };
    }
}

/// A stream is held up if it has unfinished work and has been given no more.
impl Watched for Progress {
    fn look(&mut self) -> Result<Option<Stall>, Failure> {
        let Shared { device, stream, enqueued, drained } = &*self.stream;
        let enqueued = enqueued.load(Relaxed);
        if std::mem::replace(&mut self.enqueued, enqueued) != enqueued {
            self.since = Some(Instant::now());
        }
        if self.since.is_none_or(|since| drained.load(Relaxed) == enqueued || since.elapsed() < PATIENCE) {
            return Ok(None);
        }
        // SAFETY: the stream lasts for as long as it is held here.
        self.since.take_if(|_| unsafe { device.is_idle(*stream) } != Ok(false));
        Ok(self.since.map(|since| Stall::new(Cause::Copy, since)))
    }
}

#[cfg(test)]
mod tests {
    use oxccl_gpu::driver::host;

    use super::*;
    use crate::{Communicator, Config, ErrorKind, UniqueId, raw};

    #[test]
    fn a_held_stream_times_out_and_an_idle_one_does_not() {
        let timeout = Duration::from_millis(50);
        let mut config = raw::with_driver(Config::new(), host::load(Default::default()));
        raw::settings_of(&mut config).timeout = Some(timeout);
        let comm = Communicator::new(&UniqueId::new().unwrap(), 0, 1, config).unwrap();
        let device = raw::gpu_of(&comm).unwrap();
        let pages = PinnedPages::take(device, 4096).unwrap();
        pages.words()[0].store(0, Relaxed);
        let mut stream = WatchedStream::new(device, &comm.0.health.watches).unwrap();
        // SAFETY: the pages outlive the stream.
        unsafe {
            stream.write(pages.address() + 8, 1).unwrap();
            device.synchronize(stream.shared.stream).unwrap();
        }
        std::thread::sleep(6 * timeout);
        comm.check().unwrap();

        // SAFETY: as above.
        unsafe {
            device.wait_for_count(stream.shared.stream, pages.address(), 1).unwrap();
            stream.write(pages.address() + 8, 2).unwrap();
        }
        let naps = std::iter::repeat_n(timeout, 1000).map(std::thread::sleep);
        let error = naps.filter_map(|()| comm.check().err()).next();
        pages.words()[0].store(1, Relaxed);
        let error = error.expect("the stall is noticed");
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert!(error.to_string().contains("CUDA_DEVICE_MAX_CONNECTIONS"), "{error}");
    }
}
