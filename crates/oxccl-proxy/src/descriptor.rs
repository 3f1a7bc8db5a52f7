//! The layout of `kernels/device/queue.h`, whose comments explain the fields.
#![allow(missing_docs)]

use bytemuck::{Pod, Zeroable};

pub const DESCRIPTOR_WORDS: usize = 8;

/// What a kernel asks of the progress thread.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Descriptor {
    pub flags: u32,
    pub peer: u32,
    pub remote: u64,
    pub local: u64,
    pub bytes: u64,
    pub signal: u64,
    pub addend: u64,
    pub counter: u64,
}

impl Descriptor {
    pub const PUT: u32 = 1;
    pub const GET: u32 = 2;
    pub const PUT_VALUE: u32 = 3;
    pub const PUT_FROM_ADDRESS: u32 = 4;
    pub const AWAITS: u32 = 5;
    pub const RAISES_SIGNAL: u32 = 1 << 3;
    pub const SIGNALS_IN_PLACE: u32 = 1 << 4;
    pub const RAISES_COUNTER: u32 = 1 << 5;
    pub const CROWDED: u32 = 1 << 6;
    pub const REFUSED: u32 = 1 << 7;
    pub const LACKS_QUEUES: u32 = 1 << 8;
    pub const SETS_SIGNAL: u32 = 1 << 9;

    /// The descriptor in a ring's words, if all of them are of the lap that `lap` marks.
    pub fn decode(words: [u64; DESCRIPTOR_WORDS], lap: bool) -> Option<Self> {
        if words.iter().any(|word| (word >> 63 == 1) != lap) {
            return None;
        }
        let [head, remote, local, bytes, signal, addend, counter, top_bits] = words.map(|word| word << 1 >> 1);
        let (local, addend) = (local | top_bits << 63, addend | top_bits >> 1 << 63);
        let (flags, peer) = ((head as u16).into(), (head >> 16) as u32);
        Some(Self { flags, peer, remote, local, bytes, signal, addend, counter })
    }

    pub fn kind(&self) -> u32 {
        self.flags & 7
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}
