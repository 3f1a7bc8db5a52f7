//! Puts and gets within the LSA team, by the GPU's copy engines.

use oxccl_bootstrap::Failure;

use crate::descriptor::Descriptor;
use crate::gpu::{CopyStream, Gpu, Pinned};
use crate::memory::Memory;
use crate::refusal::Miss;

/// The most in one copy: AMD's engines are reported to hang on twice as much.
const PIECE_BYTES: usize = 128 << 20;
const DETOUR_BYTES: usize = 1 << 20;

pub struct Engines {
    /// A stream for each channel.
    pub channels: Vec<Box<dyn CopyStream>>,
    /// Host memory for each channel.
    detours: Pinned,
    first_rank: usize,
    /// For each rank of the LSA team: whether it is on this rank's GPU.
    shares_gpu: Vec<bool>,
}

impl Engines {
    pub fn new(gpu: &dyn Gpu, channels: usize, first_rank: usize, shares_gpu: Vec<bool>) -> Result<Self, Failure> {
        let detours = gpu.pin(channels * DETOUR_BYTES)?;
        let channels = (0..channels).map(|_| gpu.stream()).collect::<Result<_, _>>()?;
        Ok(Self { channels, detours, first_rank, shares_gpu })
    }

    /// The part of the window that a request names: none stands for this rank's own.
    fn part(&self, request: &Descriptor, rank: usize) -> Option<usize> {
        (request.peer as usize != rank).then(|| (request.peer as usize).wrapping_sub(self.first_rank))
    }

    /// The request's destination and source.
    fn locate(&self, request: &Descriptor, memory: &Memory, rank: usize) -> Result<[u64; 2], Failure> {
        let is_get = request.kind() == Descriptor::GET;
        let locate = |place, part, owner| {
            let found = memory.locate(place, request.bytes, part).map(|target| target.address);
            found.map_err(|miss| miss.blame(rank, if is_get { "a get" } else { "a put" }, owner))
        };
        let there = locate(request.remote, self.part(request, rank), request.peer as usize)?;
        let here = if request.kind() == Descriptor::PUT_VALUE { 0 } else { locate(request.local, None, rank)? };
        Ok(if is_get { [here, there] } else { [there, here] })
    }

    /// What is wrong with a request that a kernel would not carry out.
    pub fn explain_refusal(&self, request: &Descriptor, memory: &Memory, rank: usize) -> Failure {
        let word = |flag, place, part, what, owner| {
            memory
                .locate_word(place, part)
                .err()
                .filter(|_| request.has(flag))
                .map(|miss| miss.blame(rank, what, owner))
        };
        let part = self.part(request, rank);
        (self.locate(request, memory, rank).err().filter(|_| request.bytes > 0))
            .or_else(|| word(Descriptor::RAISES_SIGNAL, request.signal, part, "a signal", request.peer as usize))
            .or_else(|| word(Descriptor::RAISES_COUNTER, request.counter, None, "a counter", rank))
            .unwrap_or_else(|| Miss::Unregistered.blame(rank, "a request", rank))
    }

    /// Enqueues the copy in the channel's stream.
    pub fn start(&mut self, channel: usize, request: &Descriptor, memory: &Memory, rank: usize) -> Result<(), Failure> {
        let [to, from] = self.locate(request, memory, rank)?;
        // A copy within one GPU needs a free multiprocessor, and one to or from the host does not.
        let takes_detour =
            request.has(Descriptor::CROWDED) && self.part(request, rank).is_none_or(|peer| self.shares_gpu[peer]);
        let detour = self.detours.on_host + (channel * DETOUR_BYTES) as u64;
        let (stream, piece) = (&mut self.channels[channel], if takes_detour { DETOUR_BYTES } else { PIECE_BYTES });
        (0..request.bytes).step_by(piece).try_for_each(|start| {
            let bytes = piece.min((request.bytes - start) as usize);
            // SAFETY: both ranges are checked, and a window is only given up once the channels have drained.
            unsafe {
                if takes_detour {
                    stream.copy(detour, from + start, bytes).and_then(|()| stream.upload(to + start, detour, bytes))
                } else {
                    stream.copy(to + start, from + start, bytes)
                }
            }
        })
    }
}
