//! Wires that use GPU memory. Sockets reach the test driver's, so they stand in for a NIC.

use std::io;
use std::net::TcpStream;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use oxccl::Communicator;
use oxccl_bootstrap::wire::{Lasting, Signals, Span, Tag, Tcp, Transport, Wire, WireError};
use oxccl_core::raw;
use rustix::event::PollFlags;

use crate::case::Case;
use crate::harness::{Ending, HOST, Job};
use crate::hosts::run_cases;
use crate::rank::{Rank, Seat};

pub fn jobs() -> Vec<Job> {
    let job = |name, scenario| Job::on_hosts(name, HOST, &[0, 1, 0, 2], scenario);
    vec![
        job("gpu_direct", |seat| assert!(uses_gpu_memory(seat, false))),
        job("gpu_direct_forbidden", |seat| assert!(!uses_gpu_memory(seat, false))).with("NCCL_NET_GDR_LEVEL", "loc"),
        job("gpu_direct_loses_writes", |seat| assert!(!uses_gpu_memory(seat, seat.rank == 3))).judged_by(warned_once),
    ]
}

fn warned_once(ending: &Ending) {
    assert!(ending.statuses.iter().all(|status| status.success()));
    assert_eq!(ending.output.matches("on rank 3, what rank 0 wrote to GPU memory is lost; all ranks stage").count(), 1);
}

/// Checks some calls, and says whether their messages came into GPU memory.
fn uses_gpu_memory(seat: &Seat, loses_writes: bool) -> bool {
    let nic = Arc::new(Nic { loses_writes, gpu: Arc::default() });
    let config = raw::with_transport(seat.config(), nic.clone());
    let comm = Communicator::new(&seat.id, seat.rank, seat.job.ranks, config).unwrap();
    nic.gpu.lock().unwrap().messages = 0;
    let (rank, mut random) = (Rank::without_window(comm, 8 << 20), seat.random());
    run_cases(&rank, (0..12).map(|_| Case::random(&mut random, seat.job.ranks, 256 << 10)));
    nic.gpu.lock().unwrap().messages > 0
}

#[derive(Default)]
struct GpuMemory {
    span: Span,
    messages: usize,
}

struct Nic {
    loses_writes: bool,
    gpu: Arc<Mutex<GpuMemory>>,
}

struct NicWire {
    wire: Box<dyn Wire>,
    nic: Nic,
    /// Where lost writes go.
    elsewhere: Vec<Vec<u8>>,
}

/// Forgets the GPU memory when it is dropped.
struct Registration(Arc<Mutex<GpuMemory>>);

impl Drop for Registration {
    fn drop(&mut self) {
        self.0.lock().unwrap().span = Span::default();
    }
}

impl Transport for Nic {
    fn describe(&self) -> String {
        "a stand-in".into()
    }

    fn open(&self, stream: TcpStream, rail: usize) -> io::Result<Box<dyn Wire>> {
        let nic = Nic { gpu: self.gpu.clone(), ..*self };
        Ok(Box::new(NicWire { wire: Tcp.open(stream, rail)?, nic, elsewhere: Vec::new() }))
    }

    fn adopt(&self, memory: Lasting<'_>) -> io::Result<Box<dyn Send + Sync>> {
        let Lasting::Gpu(span, _) = memory else { return Tcp.adopt(memory) };
        self.gpu.lock().unwrap().span = span;
        Ok(Box::new(Registration(self.gpu.clone())))
    }
}

impl Wire for NicWire {
    unsafe fn put(&mut self, tag: Tag, spans: &[Span]) {
        // SAFETY: passed on from the caller.
        unsafe { self.wire.put(tag, spans) }
    }

    unsafe fn expect(&mut self, tag: Tag, spans: &[Span]) {
        let (mut gpu, mut spans) = (self.nic.gpu.lock().unwrap(), spans.to_vec());
        let Span { address, bytes } = gpu.span;
        for span in spans.iter_mut().filter(|span| (address..address + bytes).contains(&span.address)) {
            gpu.messages += 1;
            if self.nic.loses_writes {
                self.elsewhere.push(vec![0; span.bytes]);
                span.address = self.elsewhere.last_mut().unwrap().as_mut_ptr().addr();
            }
        }
        // SAFETY: passed on from the caller, and the wire's own memory outlives the inner wire.
        unsafe { self.wire.expect(tag, &spans) }
    }

    fn poll(&mut self) -> Result<Signals, WireError> {
        self.wire.poll()
    }

    fn alarm(&mut self) -> (BorrowedFd<'_>, PollFlags) {
        self.wire.alarm()
    }
}
