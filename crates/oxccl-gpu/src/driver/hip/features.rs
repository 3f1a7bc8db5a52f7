//! What this host's HIP can do, found by trying, for `oxccl doctor`.

use std::os::fd::AsFd;

use super::abi::*;
use super::memory::GRANULARITY;
use super::physical::Memory;
use super::runtime::{Gpu, Runtime, fetch, on_gpu};
use super::{hiprtc, started};
use crate::driver::Result;

/// What a probe that worked has found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Support {
    /// With a description.
    Present(String),
    /// With the reason.
    Absent(String),
}

/// The runtime first, and then, if it has a GPU, each part of it that may be missing or broken.
pub fn features() -> Vec<(&'static str, Result<Support>)> {
    match started() {
        Ok(Ok(runtime)) => of(runtime),
        Ok(Err(reason)) => vec![("HIP runtime", Ok(Support::Absent(reason)))],
        Err(error) => vec![("HIP runtime", Err(error))],
    }
}

pub(super) fn of(runtime: &'static Runtime) -> Vec<(&'static str, Result<Support>)> {
    let on_every_gpu = |probe: fn(Gpu) -> Result<Option<String>>, purpose: &str| {
        let lacks = runtime.gpus()?.map(probe).collect::<Result<Vec<_>>>()?;
        Ok(lacks.into_iter().flatten().next().map_or(Support::Present(purpose.into()), Support::Absent))
    };
    let at = |path: &std::path::Path| Support::Present(format!("{} at {}", runtime.version, path.display()));
    vec![
        ("HIP runtime", Ok(at(&runtime.path))),
        ("hiprtc", hiprtc::open(runtime).map(|(_, path)| at(&path))),
        ("HIP IPC", on_every_gpu(uncached_memory, "processes share uncached memory for flags and staging")),
        ("HIP VMM", on_every_gpu(virtual_memory, "windows are in virtual memory")),
        ("HIP dma-buf", on_every_gpu(dma_buf, "GPU memory can be offered to a NIC")),
    ]
}

fn uncached_memory(gpu: Gpu) -> Result<Option<String>> {
    let memory = Memory::allocate(gpu, GRANULARITY, hipDeviceMallocUncached)?;
    let start = memory.address().unwrap_or_default();
    on_gpu!(relaxed gpu, fetch!(gpu.runtime, hipIpcGetMemHandle(start as _))).map(|_: hipIpcMemHandle_t| None)
}

fn dma_buf(gpu: Gpu) -> Result<Option<String>> {
    if gpu.runtime.export_dma_buf.is_none() {
        return Ok(Some("this ROCm lacks it, so RDMA goes through host memory".into()));
    }
    let memory = Memory::allocate(gpu, GRANULARITY, hipDeviceMallocUncached)?;
    memory.export_dma_buf(memory.address().unwrap_or_default(), GRANULARITY).map(|_| None)
}

fn virtual_memory(gpu: Gpu) -> Result<Option<String>> {
    if let Some(reason) = gpu.lack_of_virtual_memory()? {
        return Ok(Some(format!("{reason}, so windows use IPC handles")));
    }
    let memory = Memory::create_virtual(gpu, GRANULARITY)?;
    Memory::import(gpu, memory.export()?.as_fd()).map(|_| None)
}
