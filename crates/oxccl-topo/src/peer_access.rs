//! Which GPUs should reach one another by loads and stores, and the way that the others take.

use serde::{Deserialize, Serialize};

use crate::discover::GPU_LINKS;
use crate::{Capability, GpuId, Machine, Node, Path, PathKind};

/// How far apart two GPUs may be and still map one another's memory, as in `NCCL_P2P_LEVEL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PeerLevel {
    /// Never, even for ranks that share a GPU.
    Loc,
    /// Over NVLink or xGMI.
    Nvl,
    /// Through one PCI switch too.
    Pix,
    /// Through several.
    Pxb,
    /// Through a CPU.
    Phb,
    /// Between NUMA nodes.
    Sys,
}

impl Machine {
    /// Whether the links between GPUs are known. Of a GPU that no driver shows, discovery sees PCIe alone.
    pub fn knows_gpu_links(&self) -> bool {
        let mut drivers = self.probes.iter().filter(|probe| matches!(probe.name, "NVML" | "KFD" | "ranks"));
        let has_hidden_gpu = self.probes.iter().any(|probe| probe.name == GPU_LINKS);
        self.probes.is_empty() || !has_hidden_gpu && drivers.any(|probe| probe.capability == Capability::Present)
    }

    /// Whether two GPUs may map one another's memory.
    ///
    /// Without a `level` they may not across a host bridge, since many CPUs pass such traffic slowly or lose it. As in
    /// NCCL, a lone pair under AMD's CPUs is exempt. So are GPUs whose links are not known.
    pub fn allows_peer_access(&self, a: GpuId, b: GpuId, level: Option<PeerLevel>) -> bool {
        let needed = match self.path(a, b).kind {
            _ if !self.knows_gpu_links() => PeerLevel::Nvl,
            PathKind::Local | PathKind::Nvlink(_) | PathKind::Xgmi => PeerLevel::Nvl,
            PathKind::Pix => PeerLevel::Pix,
            PathKind::Pxb => PeerLevel::Pxb,
            PathKind::Phb | PathKind::Node => PeerLevel::Phb,
            PathKind::Sys => PeerLevel::Sys,
        };
        let has_amd_cpus = self.cpus.iter().all(|cpu| cpu.vendor.as_deref() == Some("AuthenticAMD"));
        needed <= level.unwrap_or(if has_amd_cpus && self.gpus.len() <= 2 { PeerLevel::Sys } else { PeerLevel::Pxb })
    }

    /// Whether one store can reach all of `gpus`, as it can behind the NVSwitches of Hopper and later.
    pub fn has_multicast(&self, gpus: &[GpuId]) -> bool {
        let is_able = |&gpu: &GpuId| {
            let capability = self.gpus[gpu.0].arch.as_deref().and_then(|arch| arch.strip_prefix("sm")?.parse().ok());
            capability >= Some(90u32) && self.hop(Node::Gpu(gpu), Node::GpuSwitch).is_some()
        };
        gpus.iter().all(is_able)
    }

    /// The route of what `from` writes to the host memory beside `to`, and `to` reads there.
    pub fn host_path(&self, from: GpuId, to: GpuId) -> Path {
        self.path_through_cpus(Node::Gpu(from), Node::Gpu(to))
    }
}
