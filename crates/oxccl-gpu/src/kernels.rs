//! The built-in kernels' source, and their loading.

use std::sync::LazyLock;

use oxccl_plan::MAX_RANKS;

use crate::driver::{Device, Kernel, Program, Result};
use crate::layout;

macro_rules! embed {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

static HEADERS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let written = embed!(
        "accumulator.h",
        "backlog.h",
        "bulk_collective.h",
        "channel.h",
        "combine.h",
        "copy.h",
        "dispatch.h",
        "expert_block.h",
        "failure.h",
        "fold_rows.h",
        "formats.h",
        "fused_norm.h",
        "group.h",
        "helpers.h",
        "joined.h",
        "moves.h",
        "multicast.h",
        "norm.h",
        "one_sided.h",
        "ll_collective.h",
        "ll.h",
        "parts.h",
        "platform.h",
        "platform_device_api.h",
        "quantize.h",
        "reduce_copy.h",
        "remote_transfers.h",
        "rows.h",
        "shares.h",
        "staged.h",
        "step.h",
        "transfers.h",
        "units.h",
        "zero_copy.h"
    );
    // NVRTC knows a header only by the name that it is given, whichever file includes it.
    let queue = include_str!("../kernels/device/queue.h").replace("../", "");
    written.into_iter().chain([("layout.h", &*layout::header().leak()), ("device/queue.h", &*queue.leak())]).collect()
});

/// What one program is made from.
struct Source {
    text: &'static str,
    define: Option<&'static str>,
    names: &'static [&'static str],
}

/// The kernels' names in the file are these with `oxccl_` in front.
macro_rules! source {
    ($file:literal $($define:literal)?: $($kernel:ident),*) => {
        Source {
            text: include_str!(concat!("../kernels/", $file)),
            define: [$(Some($define),)? None][0],
            names: &[$(concat!("oxccl_", stringify!($kernel))),*],
        }
    };
}

/// Declares each program's kernels once.
macro_rules! programs {
    ($($file:literal $($define:literal)?: $($kernel:ident),*;)*) => {
        const SOURCES: &[Source] = &[$(source!($file $($define)?: $($kernel),*)),*];

        /// All that a communicator ever launches. They are loaded together, since a later load would wait for running
        /// kernels.
        #[derive(Clone, Copy, Debug)]
        pub(crate) struct Kernels {
            $($(pub $kernel: Kernel,)*)*
            /// How many blocks of any of them the device holds at once.
            pub resident_blocks: usize,
        }

        impl Kernels {
            fn new(loaded: Vec<Kernel>, resident_blocks: usize) -> Self {
                let mut loaded = loaded.into_iter();
                Self { $($($kernel: loaded.next().expect("a kernel for each name"),)*)* resident_blocks }
            }
        }
    };
}

programs! {
    "ll.cu": concatenate_2, concatenate_8, reduce_2, reduce_8, two_shot_8, any_ll;
    "ragged_ll.cu": ragged_concatenate_2, ragged_concatenate_8, ragged_reduce_2, ragged_reduce_8, ragged_two_shot_8;
    "bulk.cu" "OXCCL_SUMMED=2": bulk_sum_2;
    "bulk.cu" "OXCCL_SUMMED=4": bulk_sum_4;
    "bulk.cu" "OXCCL_SUMMED=8": bulk_sum_8;
    "bulk.cu" "OXCCL_ELEMENT_BYTES=1": bulk_8_bits;
    "bulk.cu" "OXCCL_ELEMENT_BYTES=2": bulk_16_bits;
    "bulk.cu" "OXCCL_ELEMENT_BYTES=4": bulk_32_bits;
    "bulk.cu" "OXCCL_ELEMENT_BYTES=8": bulk_64_bits;
    "executor.cu": group;
    "parts.cu": parts;
    "small_parts.cu": small_parts_2, small_parts_8;
    "norm.cu": norm_2, norm_8, local_norm;
    "any_norm.cu": any_norm_2, any_norm_8, any_local_norm;
    "fp8_norm.cu": fp8_norm_2, fp8_norm_8, fp8_local_norm;
    "bias.cu": fold_bias;
    "transfers.cu": few_transfers, many_transfers, put, wait, probe;
}

/// The programs that hold the built-in kernels, each with its kernels' names, for blocks of up to `threads` threads.
pub fn programs(threads: usize) -> Vec<(Program<'static>, &'static [&'static str])> {
    SOURCES.iter().chain([&SLOTS, &EXPERTS]).map(|source| program(source, threads)).collect()
}

/// Only communicators that use the copy engines load it.
const SLOTS: Source = source!("slots.cu": reduce_slots);

pub(crate) fn slots_program(threads: usize) -> (Program<'static>, &'static [&'static str]) {
    program(&SLOTS, threads)
}

/// It is compiled when a program makes its first expert buffer.
const EXPERTS: Source = source!("experts.cu": dispatch, combine);

pub(crate) fn experts_program(threads: usize) -> (Program<'static>, &'static [&'static str]) {
    program(&EXPERTS, threads)
}

/// The executor needs twice the registers that other kernels do, so its blocks have half of their threads. It still has
/// one for each p2p channel.
pub(crate) fn executor_threads(threads: usize) -> usize {
    (threads / 2).max(threads.min((2 * MAX_RANKS).next_multiple_of(64)))
}

/// Whole waves with a thread for each rank.
pub(crate) const RANK_THREADS: usize = MAX_RANKS.next_multiple_of(64);

fn threads_of(name: &str, threads: usize) -> usize {
    if name == "oxccl_group" { executor_threads(threads) } else { threads }
}

fn program(&Source { text, define, names }: &Source, threads: usize) -> (Program<'static>, &'static [&'static str]) {
    let threads = format!("OXCCL_THREADS={}", threads_of(names[0], threads));
    let mut defines = vec![threads, "OXCCL_BUILT_IN=1".into()];
    defines.extend(define.into_iter().flat_map(|define| [define.into(), format!("OXCCL_NAME={}", names[0])]));
    (Program { source: text, headers: &HEADERS, defines }, names)
}

impl Kernels {
    /// With a cold cache, the programs compile side by side.
    pub fn load(device: &dyn Device) -> Result<Self> {
        let (info, log) = (device.info(), &tracing::dispatcher::get_default(Clone::clone));
        let loaded = std::thread::scope(|scope| {
            let start = |(program, names)| {
                scope.spawn(move || tracing::dispatcher::with_default(log, || device.load(&program, names)))
            };
            let threads: Vec<_> = SOURCES.iter().map(|source| program(source, info.block_threads)).map(start).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect::<Result<Vec<_>>>()
        })?
        .concat();
        let mut resident_blocks = usize::MAX;
        for (&kernel, name) in loaded.iter().zip(SOURCES.iter().flat_map(|source| source.names)) {
            resident_blocks = resident_blocks
                .min(device.resident_blocks(kernel, threads_of(name, info.block_threads))? * info.multiprocessors);
        }
        Ok(Self::new(loaded, resident_blocks))
    }
}
