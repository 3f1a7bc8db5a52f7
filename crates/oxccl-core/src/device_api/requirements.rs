//! What a device communicator is asked for, and where each part of that lies in its memory.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use oxccl_gpu::device_api::{CELL_BYTES, QUEUE_COUNTS_BYTES, QueueRecord, RESOURCE_UNIT, lsa_barrier_bytes};

use super::nvidia_gin::NvidiaPlan;
use super::{GinType, Reach, gin_type_of};
use oxccl_proxy::REHEARSAL_BYTES;

const MOST_BYTES: usize = 16 << 30;
const MOST_CONTEXTS: u32 = 1024;
const MOST_DEPTH: u32 = 1 << 16;
/// What the bits of their descriptors can name.
const MOST_NVIDIA_CELLS: usize = 1 << 23;
/// Allocations are at least this aligned.
const MOST_ALIGNMENT: usize = 64 << 10;

/// What kernels need of a `DeviceComm`. The fields are those of `ncclDevCommRequirements`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct DeviceRequirements {
    /// For `ncclLsaBarrierSession`.
    pub lsa_barriers: u32,
    /// For `ncclBarrierSession`.
    pub barriers: u32,
    /// For `ncclGinBarrierSession` on the rail team.
    pub rail_gin_barriers: u32,
    /// For `ncclGinBarrierSession` on all ranks.
    pub world_gin_barriers: u32,
    /// Whether windows get multicast addresses.
    pub multimem: bool,
    /// Asks for GIN even if no signal, counter or barrier needs it.
    pub gin: bool,
    /// The signals in each context.
    pub gin_signals: u32,
    /// The counters in each context.
    pub gin_counters: u32,
    /// At most 1,024; zero gives 4.
    pub gin_contexts: u32,
    /// How many requests a queue holds, at most 65,536; zero gives 1,024.
    pub gin_queue_depth: u32,
    /// By default that of `NCCL_GIN_TYPE`, or the best for each peer.
    pub gin_type: Option<GinType>,
    /// The release whose headers the kernels were built with, if those are NVIDIA's.
    #[doc(hidden)]
    pub nvidia_release: Option<u32>,
}

/// An `ncclDevResourceRequirements`.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Resource {
    pub bytes: usize,
    pub alignment: usize,
    pub signals: u32,
    pub counters: u32,
}

/// Where a [`Resource`] is.
#[derive(Clone, Copy, Debug, Hash)]
#[allow(missing_docs)]
pub struct Granted {
    pub buffer: u32,
    pub first_signal: u32,
    pub first_counter: u32,
}

#[derive(Hash)]
pub struct Layout {
    pub bytes: usize,
    pub lsa_barriers: [[u32; 2]; 2],
    pub granted: Vec<Granted>,
    pub multimem: bool,
    pub is_for_nvidia: bool,
    pub gin: Option<GinPlan>,
}

#[derive(Hash)]
pub struct GinPlan {
    pub kind: Option<GinType>,
    pub barriers: [[u32; 2]; 4],
    pub signals: u32,
    pub counters: u32,
    pub contexts: usize,
    pub depth: usize,
    /// Offsets: of the signals and counters, of the queues' counts, of the words for the check of each link, and of
    /// the room for the proxy's rehearsal.
    pub cells: usize,
    pub queues: usize,
    pub stamps: usize,
    pub scratch: usize,
    pub kernel_queues: Option<KernelQueueArea>,
    /// It takes the place of the cells and of the queues.
    pub nvidia: Option<NvidiaPlan>,
}

/// Offsets, where kernels may drive queues: of a record for each context and peer, and of two words for its proof.
#[derive(Hash)]
pub struct KernelQueueArea {
    pub records: usize,
    pub marks: usize,
}

/// Hands out ranges, and saturates.
struct Tally(usize);

impl Tally {
    fn take(&mut self, count: usize, alignment: usize) -> usize {
        let start = self.0.checked_next_multiple_of(alignment).unwrap_or(usize::MAX);
        self.0 = start.saturating_add(count);
        start
    }
}

impl Layout {
    /// Or why the requirements cannot be met.
    pub fn new(wanted: &DeviceRequirements, resources: &[Resource], reach: &Reach) -> Result<Self, String> {
        if let Some(reason) = reach.obstacle {
            return Err(format!("there is no device API: {reason}"));
        }
        if let Some(reason) = reach.multimem_obstacle.filter(|_| wanted.multimem) {
            return Err(format!("there is no multimem: {reason}"));
        }
        let is_bad = |alignment: &usize| *alignment > MOST_ALIGNMENT || alignment.count_ones() > 1;
        if let Some(alignment) = resources.iter().map(|resource| resource.alignment).find(is_bad) {
            return Err(format!("bufferAlign is {alignment}, but must be a power of two up to {MOST_ALIGNMENT}"));
        }

        // The first unit has the flag that a wait has given up. The user's own signals and counters start at zero.
        let (mut bytes, mut signals, mut counters) =
            (Tally(RESOURCE_UNIT), Tally(wanted.gin_signals as usize), Tally(wanted.gin_counters as usize));
        let mut buffer = |len, alignment: usize| (bytes.take(len, alignment.max(RESOURCE_UNIT)) / RESOURCE_UNIT) as u32;
        let lsa_barriers = [wanted.lsa_barriers, wanted.barriers]
            .map(|count| [buffer(count as usize * lsa_barrier_bytes(reach.lsa_size), 0), count]);
        let grant = |resource: &Resource| Granted {
            buffer: buffer(resource.bytes, resource.alignment),
            first_signal: signals.take(resource.signals as usize, 1) as u32,
            first_counter: counters.take(resource.counters as usize, 1) as u32,
        };
        let granted = resources.iter().map(grant).collect();
        let rail = reach.size / reach.lsa_size;
        let barriers = [
            (wanted.rail_gin_barriers, rail),
            (wanted.world_gin_barriers, reach.size),
            (wanted.barriers, rail),
            (wanted.barriers, reach.size),
        ]
        .map(|(count, members)| [signals.take(count as usize * members, 1) as u32, 0]);

        let mut gin = None;
        if wanted.gin || signals.0 + counters.0 > 0 {
            let setting = reach.gin_setting.map(|number| gin_type_of(number, "NCCL_GIN_TYPE"));
            let kind = wanted.gin_type.map(Ok).or(setting).transpose()?;
            if kind == Some(GinType::Gda) && !reach.has_kernel_queues {
                let source = if wanted.gin_type.is_some() { "ginType" } else { "NCCL_GIN_TYPE" };
                return Err(format!("{source} is 3 or 6, but GDA is used only with OXCCL_GIN_KERNEL_QUEUES=1"));
            }
            let limited = |name, value, default, most| match value {
                0 => Ok(default),
                _ if value <= most => Ok(value as usize),
                _ => Err(format!("{name} is {value}, above the limit of {most}")),
            };
            let contexts = limited("ginContextCount", wanted.gin_contexts, 4, MOST_CONTEXTS)?;
            let depth = limited("ginQueueDepth", wanted.gin_queue_depth, 1024, MOST_DEPTH)?.next_power_of_two();
            let for_nvidia = |release| NvidiaPlan::new(release, reach.size, contexts, depth, [signals.0, counters.0]);
            let nvidia = wanted.nvidia_release.map(for_nvidia);
            if nvidia.is_some() && signals.0.max(counters.0) > MOST_NVIDIA_CELLS {
                return Err(format!(
                    "NVIDIA's kernels can have at most {MOST_NVIDIA_CELLS} signals, and as many counters"
                ));
            }
            let cell_bytes = (signals.0 + counters.0).saturating_mul(contexts * CELL_BYTES);
            gin = Some(GinPlan {
                kind,
                barriers,
                signals: signals.0 as u32,
                counters: counters.0 as u32,
                contexts,
                depth,
                cells: bytes.take(nvidia.as_ref().map_or(cell_bytes, NvidiaPlan::bytes), RESOURCE_UNIT),
                nvidia,
                queues: bytes.take(2 * contexts * QUEUE_COUNTS_BYTES, RESOURCE_UNIT),
                // Kernels find the records right after those counts.
                kernel_queues: reach.has_kernel_queues.then(|| {
                    let count = contexts * if kind == Some(GinType::Gda) { reach.size } else { reach.lsa_size };
                    let records = bytes.take(count * size_of::<QueueRecord>(), RESOURCE_UNIT);
                    KernelQueueArea { records, marks: bytes.take(count * 16, RESOURCE_UNIT) }
                }),
                stamps: bytes.take(16 * reach.lsa_size, RESOURCE_UNIT),
                scratch: bytes.take(REHEARSAL_BYTES, RESOURCE_UNIT),
            });
        }
        if bytes.0 > MOST_BYTES {
            return Err(format!(
                "the requirements need {} bytes on each rank, above the limit of {MOST_BYTES}",
                bytes.0
            ));
        }
        let is_for_nvidia = wanted.nvidia_release.is_some();
        Ok(Self { bytes: bytes.0, lsa_barriers, granted, multimem: wanted.multimem, is_for_nvidia, gin })
    }

    /// The same on ranks whose layouts are, since all run one version of the library.
    pub fn digest(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(self)
    }
}
