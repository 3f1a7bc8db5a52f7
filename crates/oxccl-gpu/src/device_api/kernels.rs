//! The device headers for users' kernels, and the library's own kernels around the proxy thread.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use oxccl_plan::MAX_RANKS;

use super::Descriptor;
use crate::driver::{Address, Kernel, Launch, Program, Result, Stream};
use crate::kernels::RANK_THREADS;
use crate::launch::Engine;
use crate::layout::KernelComm;

macro_rules! embed {
    ($($name:literal),*) => { [$((concat!("device/", $name), include_str!(concat!("../../kernels/device/", $name)))),*] };
}

/// The built-in kernels' headers, and the device API's.
static HEADERS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let own = embed!(
        "api.h",
        "barrier.h",
        "coop.h",
        "gin.h",
        "gin_back_ends.h",
        "gin_functions.h",
        "kernel_queue.h",
        "ll_a2a.h",
        "lsa_barrier.h",
        "mlx5.h",
        "pointers.h",
        "reduce_copy.h",
        "reduce_copy_forms.h",
        "sdma.h",
        "types.h",
        "wait.h"
    );
    // NVRTC knows a header only by the name that it is given, whichever file includes it.
    let own = own.map(|(name, text)| {
        (name, &*text.replace("#include \"", "#include \"device/").replace("device/../", "").leak())
    });
    let entry = [("nccl_device.h", "#include \"device/api.h\"\n")];
    [built_in(0).headers, &own, &entry].concat()
});

fn built_in(threads: usize) -> Program<'static> {
    crate::kernels::programs(threads).swap_remove(0).0
}

/// A user's source, which may include `nccl_device.h`.
pub fn user_program(source: &str) -> Program<'_> {
    static PUBLIC: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
        let is_public =
            |name: &str| ["device/", "platform", "nccl_device.h"].iter().any(|start| name.starts_with(start));
        HEADERS.iter().copied().filter(|(name, _)| is_public(name)).collect()
    });
    Program { source, headers: &PUBLIC, defines: Vec::new() }
}

/// A source of the library's own that includes both kinds of header.
pub(super) fn built_in_on_device_api(source: &'static str, threads: usize) -> Program<'static> {
    Program { source, headers: &HEADERS, ..built_in(threads) }
}

/// The program of [`ProxyKernels`], for blocks of up to `threads` threads.
pub fn proxy_program(threads: usize) -> Program<'static> {
    built_in_on_device_api(include_str!("../../kernels/proxy.cu"), threads)
}

const BATCH: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RemoteArgs {
    comm: KernelComm,
    queue: [u64; 3],
    count: u64,
    descriptors: [Descriptor; BATCH],
}

/// One-sided calls to other hosts: all puts, or all waits.
#[derive(Clone, Copy, Debug)]
pub struct RemoteCall<'a> {
    /// The queue's counts, its ring and its depth.
    pub queue: [u64; 3],
    /// As `proxy.cu` describes them.
    pub descriptors: &'a [Descriptor],
    /// Where they run.
    pub stream: Stream,
}

/// Only communicators that span hosts or use GIN load these.
#[derive(Clone, Copy, Debug)]
pub struct ProxyKernels {
    remote: Kernel,
    stamp: Kernel,
}

impl ProxyKernels {
    /// It may wait for running kernels.
    pub fn load(engine: &Engine) -> Result<Self> {
        let program = proxy_program(engine.device.info().block_threads);
        let kernels = engine.device.load(&program, &["oxccl_remote", "oxccl_stamp"])?;
        Ok(Self { remote: kernels[0], stamp: kernels[1] })
    }

    /// Enqueues the call.
    ///
    /// # Safety
    /// The stream, the queue and the descriptors' addresses must be valid until it has run.
    pub unsafe fn enqueue(&self, engine: &mut Engine, call: RemoteCall<'_>) -> Result<()> {
        call.descriptors.chunks(BATCH).try_for_each(|batch| {
            let mut descriptors = [Descriptor::default(); BATCH];
            descriptors[..batch.len()].copy_from_slice(batch);
            let argument = |comm| RemoteArgs { comm, queue: call.queue, count: batch.len() as u64, descriptors };
            // SAFETY: the argument is the kernel's; the caller vouches for the rest.
            unsafe { engine.launch(self.remote, [1, 64], call.stream, argument) }
        })
    }

    /// Has a kernel add `stamp` to each of the words, atomically, and waits for it.
    ///
    /// # Safety
    /// The words must be mapped.
    pub unsafe fn stamp(&self, engine: &Engine, words: &[Address], stamp: u64) -> Result<()> {
        let mut argument = [&[stamp, words.len() as u64], words].concat();
        argument.resize(2 + MAX_RANKS, 0);
        let (argument, stream) = (bytemuck::cast_slice(&argument), engine.stream.handle);
        let launch = Launch {
            kernel: self.stamp,
            blocks: 1,
            threads: RANK_THREADS,
            argument,
            stream,
            overlaps: false,
            padding_bytes: 0,
        };
        // SAFETY: the argument is the kernel's, and the caller vouches for the words.
        unsafe { engine.device.launch(&launch) }?;
        engine.stream.synchronize()
    }
}
