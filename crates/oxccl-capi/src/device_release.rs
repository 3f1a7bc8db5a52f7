//! The headers that a caller of the device API was built with, and the `ncclDevComm` that those declare.

use std::mem::offset_of;

use bytemuck::{Zeroable, bytes_of};
use oxccl_core::raw::DevComm;
use oxccl_core::raw::device_abi::{LAYOUT_VERSION, MAGIC, WindowHead};

use crate::error::{Error, Result};
use crate::pointer::In;
use crate::versioned::{API_MAGIC, NCCL_VERSION};

/// NVIDIA's part of an `ncclDevComm`, since 2.31.
pub const NVIDIA_BYTES: usize = offset_of!(DevComm, resources);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Release {
    Ours,
    /// With its version code.
    Nvidia(u32),
}

impl Release {
    /// The last of those whose structs carry no version.
    pub const UNMARKED: Self = Self::Nvidia(22809);

    /// None if there is no mark. NVIDIA changes layouts even in patches, so a release that is not known is refused.
    pub fn marked(magic: u32, version: u32) -> Option<Result<Self>> {
        Some(match (magic, version) {
            (MAGIC, LAYOUT_VERSION) => Ok(Self::Ours),
            (MAGIC, _) => Err(Error::usage(format!(
                "the caller was built for layout {version} of oxccl's device API, but this library has layout \
                 {LAYOUT_VERSION}: compile it again, against this library's nccl_device.h"
            ))),
            (API_MAGIC, 22902..=22907 | 23000..=23004 | 23007 | 23100..=23102 | 23200..=NCCL_VERSION) => {
                Ok(Self::Nvidia(version))
            }
            (API_MAGIC, _) => {
                Err(unknown(&format!("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100)))
            }
            _ => return None,
        })
    }

    /// Whether oxccl has GIN for its kernels.
    pub fn has_gin(self) -> bool {
        !matches!(self, Self::Nvidia(..23000))
    }

    /// `comm` as this release has it.
    pub fn encode(self, comm: DevComm) -> Vec<u8> {
        let Self::Nvidia(version) = self else { return bytes_of(&comm).into() };
        let comm = DevComm { magic: API_MAGIC, version, ..comm };
        let newest = &bytes_of(&comm)[..NVIDIA_BYTES];
        macro_rules! between {
            ($first:ident, $end:ident) => {
                &newest[offset_of!(DevComm, $first)..offset_of!(DevComm, $end)]
            };
        }
        // Up to 2.30, it holds a copy of the start of the resources' window.
        let (flat, lsa_rank, world_rank) = (comm.flat_resources, comm.lsa_rank, comm.rank);
        let (flat_base, stride_4g, multimem_4k) = (flat.base, flat.stride_4g, flat.multimem_4k);
        let window = WindowHead { flat_base, lsa_rank, world_rank, stride_4g, multimem_4k, ..WindowHead::zeroed() };
        let window = &bytes_of(&window)[..64];
        let (ranks, lsa) = (between!(rank, flat_resources), between!(hybrid_dense_barrier, connections));
        let parts: &[&[u8]] = match version {
            ..22905 => &[ranks, window, lsa, &[0; 64]],
            22905..23000 => &[ranks, window, lsa, &[0; 80], bytes_of(&comm.abort_flag)],
            23000..23100 => &[
                between!(magic, flat_resources),
                window,
                lsa,
                &[comm.connections, comm.connection_types[0], 0, 0, 0, 0, 0, 0],
                between!(connection_handles, gin_strides),
                // Connections are not along rails, and signals are strong.
                &[0, 1, 0, 0],
                between!(abort_flag, gin_stride_reciprocal),
            ],
            _ => &[newest],
        };
        parts.concat()
    }
}

pub fn unknown(release: &str) -> Error {
    Error::usage(format!(
        "the caller was built for {release}; the device API serves those built against oxccl's headers, or NCCL's from \
         2.28.7 to 2.32.7"
    ))
}

/// Reads what tells a caller's device communicator from others.
pub fn identify(pointer: In<DevComm>) -> Result<DevComm> {
    let [magic, version] = pointer.cast::<[u32; 2]>().get("devComm")?;
    let words = offset_of!(DevComm, resource_window) / 8;
    let words = match Release::marked(magic, version).transpose()? {
        Some(Release::Ours) => return pointer.get("devComm"),
        Some(Release::Nvidia(_)) => words,
        // Before 2.30, it starts without the mark.
        None => words - 1,
    };
    Ok(DevComm { resource_window: pointer.cast::<u64>().slice("devComm", words + 1)?[words], ..DevComm::zeroed() })
}
