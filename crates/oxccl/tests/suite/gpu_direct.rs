//! Connections that use GPU memory. Sockets reach the test driver's, so they stand in for a NIC.

use std::io;
use std::sync::Arc;

use oxccl::Communicator;
use oxccl_core::raw;
use oxccl_os::Alarm;
use oxccl_transport::tcp::Tcp;
use oxccl_transport::{Connection, Error, Header, Memory, NicRoute, Progress, Registration, Stream, Target, Transport};

use crate::case::Case;
use crate::harness::{Ending, HOST, Job};
use crate::hosts::run_cases;
use crate::rank::{Rank, Setup};

pub fn jobs() -> Vec<Job> {
    let job = |name, scenario| Job::on_hosts(name, HOST, &[0, 1, 0, 2], scenario);
    vec![
        job("gpu_direct", |setup| assert!(uses_gpu_memory(setup, false))),
        job("gpu_direct_forbidden", |setup| assert!(!uses_gpu_memory(setup, false))).with("NCCL_NET_GDR_LEVEL", "loc"),
        job("gpu_direct_without_dma_buf", |setup| assert!(uses_gpu_memory(setup, false)))
            .with("NCCL_DMABUF_ENABLE", "0"),
        job("gpu_direct_loses_writes", |setup| assert!(!uses_gpu_memory(setup, setup.rank != 0)))
            .judged_by(warned_once),
    ]
}

fn warned_once(ending: &Ending) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(
        ending.output.matches("failed on rank 0: a test message was lost or damaged; all ranks stage").count(),
        1
    );
}

/// Checks some calls, and says whether their net buffer is in GPU memory.
fn uses_gpu_memory(setup: &Setup, loses_writes: bool) -> bool {
    let nic = Arc::new(Nic { loses_writes, gpu_regions: Arc::default() });
    let config = raw::with_transport(setup.config(), nic.clone());
    let comm = Communicator::new(&setup.id, setup.rank, setup.job.ranks, config).unwrap();
    let (rank, mut random) = (Rank::without_window(comm, 8 << 20), setup.random());
    run_cases(&rank, (0..12).map(|_| Case::random(&mut random, setup.job.ranks, 256 << 10)));
    Arc::strong_count(&nic.gpu_regions) > 1
}

struct Nic {
    loses_writes: bool,
    /// Held by each registration of GPU memory.
    gpu_regions: Arc<()>,
}

/// Drops the data of its first message, which is the trial's.
struct Lossy(Box<dyn Connection>, bool);

impl Transport for Nic {
    fn open(&self, stream: Stream, route: NicRoute) -> io::Result<Box<dyn Connection>> {
        let is_trial = Arc::strong_count(&self.gpu_regions) > 1;
        Ok(Box::new(Lossy(Tcp::new(0).open(stream, route)?, self.loses_writes && is_trial)))
    }

    fn register(&self, _: u64, memory: Memory<'_>) -> io::Result<Registration> {
        if let Memory::Gpu(_, dma_buf) = memory {
            assert_eq!(dma_buf.is_none(), std::env::var_os("NCCL_DMABUF_ENABLE").is_some());
        }
        Ok(Box::new(matches!(memory, Memory::Gpu(..)).then(|| self.gpu_regions.clone())))
    }

    fn gpu_obstacle(&self) -> Option<&str> {
        None
    }
}

impl Connection for Lossy {
    unsafe fn send(&mut self, header: Header, source: usize) {
        let bytes = if std::mem::take(&mut self.1) { 0 } else { header.bytes };
        // SAFETY: passed on from the caller.
        unsafe { self.0.send(Header { bytes, ..header }, source) }
    }

    fn poll(&mut self, target: &mut dyn Target, may_be_readable: bool) -> Result<Progress, Error> {
        self.0.poll(target, may_be_readable)
    }

    fn alarms(&mut self, add: &mut dyn FnMut(Alarm<'_>)) {
        self.0.alarms(add);
    }

    fn is_delivered(&self) -> bool {
        self.0.is_delivered()
    }
}
