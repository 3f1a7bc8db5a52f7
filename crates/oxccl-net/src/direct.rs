//! Far staging memory on the GPU itself (GPUDirect), where a trial shows that wires reach it.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use oxccl_bootstrap::wire::{EAGER_BYTES, Lasting, Span, Transport};
use oxccl_bootstrap::{ControlPlane, Failure};
use oxccl_gpu::Allocation;
use oxccl_plan::cluster::HostLayout;

use crate::staging::FAR_BYTES;
use crate::strands;

/// One message of each of the ways in which a transport may carry them.
const TRIAL_BYTES: [usize; 2] = [EAGER_BYTES / 2, 16 * EAGER_BYTES];
const PATIENCE: Duration = Duration::from_secs(10);

/// GPU memory that wires can use.
pub struct Direct {
    /// Ends the wires' access, so it must be dropped before the memory.
    pub adoption: Box<dyn Send + Sync>,
    pub memory: Allocation,
}

/// With all ranks: memory for every one of them, or for none. `refusal` is this rank's reason not to try.
pub fn open(
    gpu: &oxccl_gpu::Engine,
    control_plane: &ControlPlane,
    layout: &HostLayout,
    transport: &dyn Transport,
    refusal: Option<&str>,
) -> Result<Option<Direct>, Failure> {
    let first_complaint = |step, own: Option<&String>| {
        let complaints = control_plane.all_gather(step, &own.cloned())?.into_iter().enumerate();
        Ok::<_, Failure>(complaints.into_iter().find_map(|(rank, cause)| Some(format!("on rank {rank}, {}", cause?))))
    };
    let direct = refusal.map_or_else(|| adopt(gpu, transport), |refusal| Err(refusal.into()));
    if let Some(reason) = first_complaint("offer GPU memory to the network", direct.as_ref().err())? {
        tracing::info!("data between hosts is staged in pinned host memory: {reason}");
        return Ok(None);
    }
    let direct = direct.expect("no rank has complained");
    let complaint = try_messages(gpu, control_plane, layout, direct.memory.address() as usize).err();
    let Some(reason) = first_complaint("try GPU memory on the network", complaint.as_ref())? else {
        return Ok(Some(direct));
    };
    if control_plane.rank() == 0 {
        tracing::warn!("{reason}; all ranks stage their data between hosts in pinned host memory instead");
    }
    Ok(None)
}

fn adopt(gpu: &oxccl_gpu::Engine, transport: &dyn Transport) -> Result<Direct, String> {
    let memory = Allocation::coherent(gpu.device(), FAR_BYTES).map_err(|error| error.0)?;
    // SAFETY: the range is the whole of a live allocation.
    let descriptor =
        unsafe { gpu.device().export_dma_buf(memory.address(), memory.bytes()) }.map_err(|error| error.0)?;
    let span = Span { address: memory.address() as usize, bytes: memory.bytes() };
    let adoption = transport.adopt(Lasting::Gpu(span, descriptor.as_fd())).map_err(|error| error.to_string())?;
    Ok(Direct { adoption, memory })
}

/// Swaps messages with a rank on each of the two neighbouring hosts, and reads them back through the GPU.
fn try_messages(
    gpu: &oxccl_gpu::Engine,
    control_plane: &ControlPlane,
    layout: &HostLayout,
    start: usize,
) -> Result<(), String> {
    let (rank, hosts, bytes) = (control_plane.rank(), layout.hosts(), TRIAL_BYTES.iter().sum::<usize>());
    let partner_of = |rank| {
        let (host, next) = (layout.host_of(rank), layout.members((layout.host_of(rank) + 1) % hosts));
        next[layout.members(host).partition_point(|&member| member < rank) % next.len()]
    };
    let before = layout.members((layout.host_of(rank) + hosts - 1) % hosts).iter().copied();
    let mut peers: Vec<_> = before.filter(|&other| partner_of(other) == rank).chain([partner_of(rank)]).collect();
    peers.sort_unstable();
    peers.dedup();
    let pattern = |rank: usize| (0..bytes).map(|index| (1 + (index + 7 * rank) % 251) as u8).collect::<Vec<_>>();
    let inbox = |index: usize| start + (1 + index) * bytes;
    let messages = |start| {
        [
            Span { address: start, bytes: TRIAL_BYTES[0] },
            Span { address: start + TRIAL_BYTES[0], bytes: TRIAL_BYTES[1] },
        ]
    };
    let image = [pattern(rank), vec![0; peers.len() * bytes]].concat();
    // SAFETY: the far memory has room for a message from each of a host's ranks.
    unsafe { gpu.copy_and_wait(start, image.as_ptr().addr(), image.len()) }.map_err(|error| error.0)?;

    let (started, mut wires) = (Instant::now(), peers.iter().map(|_| None).collect::<Vec<_>>());
    let mut unfinished: Vec<_> = (0..peers.len()).collect();
    while let Some(&index) = unfinished.first() {
        if started.elapsed() > PATIENCE || control_plane.has_left(peers[index]) {
            return Err(format!("messages in GPU memory to and from rank {} did not arrive", peers[index]));
        }
        for index in std::mem::take(&mut unfinished) {
            if wires[index].is_none()
                && let Some(mut wire) = control_plane.wire(peers[index], strands::TRIAL_PURPOSE, 0)
            {
                for (sent, received) in messages(start).into_iter().zip(messages(inbox(index))) {
                    // SAFETY: the spans are apart, and the wires are dropped before this returns.
                    unsafe {
                        wire.put([0; 2], &[sent]);
                        wire.expect([0; 2], &[received]);
                    }
                }
                wires[index] = Some(wire);
            }
            let signals = wires[index].as_mut().map(|wire| wire.poll()).transpose();
            let signals = signals
                .map_err(|error| format!("a message in GPU memory to or from rank {} failed: {error}", peers[index]))?;
            unfinished.extend(signals.is_none_or(|signals| signals.sent.min(signals.received) < 2).then_some(index));
        }
        std::thread::sleep(Duration::from_micros(100));
    }
    peers.iter().enumerate().try_for_each(|(index, &peer)| {
        let mut found = vec![0u8; bytes];
        // SAFETY: both ranges are one inbox long.
        unsafe { gpu.copy_and_wait(found.as_mut_ptr().addr(), inbox(index), bytes) }.map_err(|error| error.0)?;
        (found == pattern(peer)).then_some(()).ok_or_else(|| format!("what rank {peer} wrote to GPU memory is lost"))
    })
}
