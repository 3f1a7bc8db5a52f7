//! What this host lacks for GIN's back ends whose kernels drive the queues.

use std::sync::Arc;

use anyhow::Result;
use oxccl_core::raw::driver::Device;
use oxccl_core::raw::{Memory, Settings, find_gda_nic, register_for_gda};

use super::Answer::{self, Absent, Present};

fn present(what: String, settings: &Settings) -> Answer {
    let usage = if settings.has_kernel_queues { "" } else { "; it is used only with OXCCL_GIN_KERNEL_QUEUES=1" };
    Present(format!("{what}{usage}"))
}

pub fn sdma(gpu: &Arc<dyn Device>, settings: &Settings) -> Result<Answer> {
    Ok(match gpu.create_sdma_queue(64, false) {
        Ok(Ok(_)) => present(format!("GPU {} has given a queue for kernels", gpu.info().ordinal), settings),
        Ok(Err(reason)) => Absent(reason),
        Err(refusal) => Absent(refusal.0),
    })
}

pub fn gda(gpu: &Arc<dyn Device>, settings: &Settings) -> Result<Answer> {
    const BYTES: usize = 4096;
    let nic = match find_gda_nic(settings, gpu, 0) {
        Ok(nic) => nic,
        Err(reason) => return Ok(Absent(reason.to_string())),
    };
    let memory = Memory::new(Some(gpu), BYTES)?;
    let lacks = [
        // SAFETY: the registration is dropped at once.
        unsafe { register_for_gda(nic, &**gpu, memory.address().addr(), BYTES) }.err(),
        nic.queue(64).err().map(|it| it.to_string()),
    ];
    Ok(match lacks.into_iter().flatten().collect::<Vec<_>>().join("\n") {
        lacks if lacks.is_empty() => {
            present(format!("{} and GPU {} have mapped each other", nic.port().name, gpu.info().ordinal), settings)
        }
        lacks => Absent(lacks),
    })
}
