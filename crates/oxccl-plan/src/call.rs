//! What all ranks must agree on in one call, and its one-word form.

use std::fmt;

use crate::{DataType, ExpertCall, Op};

/// The most elements in one rank's segment of a call.
pub const MAX_COUNT: usize = (1 << Fingerprint::COUNT_BITS) - 1;

/// The kind of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[repr(u8)]
#[allow(missing_docs)]
pub enum Collective {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    AllToAll,
    /// Its counts differ by pair, so its call has count 0 and its data goes as sends and receives.
    AllToAllV,
    Gather,
    Scatter,
    Barrier,
    Send,
    Recv,
    /// A write into a peer's window, followed by a signal.
    Put,
    /// Its count is of signals.
    WaitSignal,
    /// An allreduce that a [`Norm`](crate::Norm) follows. Its root is the hidden size less one.
    AllReduceRmsNorm,
}

impl Collective {
    /// Every kind, at the index of its discriminant.
    pub const ALL: &[Self] = {
        use Collective::*;
        &[
            AllReduce,
            Reduce,
            Broadcast,
            AllGather,
            ReduceScatter,
            AllToAll,
            AllToAllV,
            Gather,
            Scatter,
            Barrier,
            Send,
            Recv,
            Put,
            WaitSignal,
            AllReduceRmsNorm,
        ]
    };

    /// The name used in messages.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Reduce => "reduce",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::AllToAll => "all_to_all",
            Self::AllToAllV => "all_to_all_v",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::Barrier => "barrier",
            Self::Send => "send",
            Self::Recv => "recv",
            Self::Put => "put",
            Self::WaitSignal => "wait_signal",
            Self::AllReduceRmsNorm => "all_reduce_rms_norm",
        }
    }

    /// Whether the call takes an operator.
    #[inline]
    pub const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::AllReduceRmsNorm)
    }

    /// Whether the call takes a root.
    #[inline]
    pub const fn is_rooted(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }
}

/// One call, without its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    /// What is asked for.
    pub collective: Collective,
    /// Elements in one segment: NCCL's `count` argument.
    pub count: usize,
    /// The elements' type.
    pub data_type: DataType,
    /// The operator; [`Op::Sum`] where the call takes none.
    pub op: Op,
    /// The root, or the peer of a send or receive; 0 where the call takes neither.
    pub root: usize,
    /// The cap on blocks that the call was planned with, or 0. Only a collective on one host has one.
    pub max_blocks: u8,
}

impl Call {
    /// Whether it is a reduction that rounds, so that its bits depend on the order of the terms.
    pub(crate) fn rounds(&self) -> bool {
        use DataType::*;
        let is_float = matches!(self.data_type, F16 | Bf16 | F32 | F64 | F8E4M3 | F8E5M2);
        self.collective.reduces() && is_float && !matches!(self.op, Op::Min | Op::Max)
    }

    /// The greatest cap that a fingerprint holds.
    pub const MOST_CAPPED_BLOCKS: usize = 64;

    /// A call with no operator and no root.
    #[inline]
    pub const fn new(collective: Collective, count: usize, data_type: DataType) -> Self {
        Self { collective, count, data_type, op: Op::Sum, root: 0, max_blocks: 0 }
    }

    /// An all-gather or all-to-all with an operator, which it does not take, to tell it from the same call as a kernel.
    pub const fn on_copy_engines(self) -> Self {
        Self { op: Op::Prod, ..self }
    }

    /// A fingerprint has room for no more kinds of call, so this is a barrier with an operator, which it does not take.
    pub const fn of_experts(call: ExpertCall) -> Self {
        Self { op: Op::Prod, root: call.pack(), ..Self::new(Collective::Barrier, 0, DataType::U8) }
    }

    /// The name used in messages.
    pub fn name(&self) -> &'static str {
        self.experts().map_or(self.collective.name(), ExpertCall::name)
    }

    /// The dispatch or combine that this stands for, if any.
    pub fn experts(&self) -> Option<ExpertCall> {
        ExpertCall::unpack(self.root).filter(|_| (self.collective, self.op) == (Collective::Barrier, Op::Prod))
    }

    /// Bytes in one segment.
    #[inline]
    pub const fn segment_bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// Its size among so many ranks, as nccl-tests counts it: the bytes in the larger of a rank's two buffers.
    pub const fn size(&self, ranks: usize) -> usize {
        use Collective::*;
        match self.collective {
            AllGather | ReduceScatter | AllToAll | Gather | Scatter => self.segment_bytes() * ranks,
            WaitSignal => 0,
            _ => self.segment_bytes(),
        }
    }

    /// Whether this send can meet that receive: they have as many bytes, and one type unless either is of bytes.
    #[inline]
    pub fn fits(&self, other: &Self) -> bool {
        let is_untyped = |call: &Self| matches!(call.data_type, DataType::I8 | DataType::U8);
        self.segment_bytes() == other.segment_bytes()
            && (self.data_type == other.data_type || is_untyped(self) || is_untyped(other))
    }

    /// The call in one word, which is never zero. The count must not exceed [`MAX_COUNT`].
    #[inline(always)]
    pub const fn fingerprint(&self) -> Fingerprint {
        let (op, root) = match self.max_blocks as u64 {
            0 => (self.op as u64, self.root as u64),
            cap => (Fingerprint::CAPPED, (cap - 1) << 9 | (self.op as u64) << 6 | self.root as u64),
        };
        let kind = (self.collective as u64 + 1)
            | (self.data_type as u64) << Fingerprint::TYPE_SHIFT
            | op << Fingerprint::OP_SHIFT;
        Fingerprint((kind | root << Fingerprint::ROOT_SHIFT) << Fingerprint::COUNT_BITS | self.count as u64)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, count, data_type, op, root, max_blocks } = *self;
        let name = collective.name();
        match collective {
            _ if max_blocks > 0 => write!(f, "{} with maxCTAs {max_blocks}", Self { max_blocks: 0, ..*self }),
            Collective::Barrier => match self.experts() {
                Some(call) => call.fmt(f),
                None => write!(f, "{name}()"),
            },
            Collective::AllToAllV => write!(f, "{name}({data_type})"),
            Collective::WaitSignal => write!(f, "{name}({count}, from {root})"),
            Collective::Send | Collective::Put => write!(f, "{name}({count} x {data_type}, to {root})"),
            Collective::Recv => write!(f, "{name}({count} x {data_type}, from {root})"),
            Collective::AllReduceRmsNorm => write!(f, "{name}({} x {} x {data_type})", count / (root + 1), root + 1),
            Collective::Reduce => write!(f, "{name}({op}, {count} x {data_type}, root {root})"),
            _ if collective.reduces() => write!(f, "{name}({op}, {count} x {data_type})"),
            _ if *self == self.on_copy_engines() => write!(f, "{name}({count} x {data_type}) on the copy engines"),
            _ if collective.is_rooted() => write!(f, "{name}({count} x {data_type}, root {root})"),
            _ => write!(f, "{name}({count} x {data_type})"),
        }
    }
}

/// A [`Call`] packed into the word that ranks exchange before they believe one another's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    /// The count takes the lowest bits. Above it are the collective plus one, and then the fields at these shifts.
    pub const COUNT_BITS: u32 = 38;
    /// Where the data type starts, above the count.
    pub const TYPE_SHIFT: u32 = 4;
    /// Where the operator starts, above the count.
    pub const OP_SHIFT: u32 = 8;
    /// Where the root starts, above the count.
    pub const ROOT_SHIFT: u32 = 11;
    /// In place of the operator: the root's field holds a root of six bits, the operator, and the cap less one.
    const CAPPED: u64 = 7;

    /// A group has no collective in its word, but its number of calls in the root's place, and a digest in the rest.
    const GROUP_DIGEST: u64 = !(!0 << (Self::COUNT_BITS + Self::ROOT_SHIFT) | 15 << Self::COUNT_BITS);

    /// The word of several collectives that run together on this many channels.
    pub fn of_group(calls: impl ExactSizeIterator<Item = Call>, channels: usize) -> Self {
        let count = calls.len().min(crate::MAX_WORLD - 1) as u64;
        let digest = calls.fold(channels as u64, |digest, call| mix(digest, call.fingerprint().0));
        Self(count << (Self::COUNT_BITS + Self::ROOT_SHIFT) | digest & Self::GROUP_DIGEST)
    }

    /// How many calls it has, if it is a group's.
    pub fn group_size(self) -> Option<usize> {
        let kind = (self.0 >> Self::COUNT_BITS) as usize;
        Some(kind >> Self::ROOT_SHIFT).filter(|&calls| calls > 0 && kind.is_multiple_of(16))
    }

    /// The value of a signal in the `round`-th chunk of a channel. No other chunk, and no other call, gives the same.
    #[inline]
    pub const fn in_round(self, round: u64) -> u64 {
        self.0 ^ round.wrapping_mul(Self::ROUND_FACTOR)
    }

    /// Odd, so that every round has its own multiple: 2^64 over the golden ratio.
    pub const ROUND_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

    /// The call that was packed, unless the word is not a fingerprint.
    pub fn call(self) -> Option<Call> {
        let kind = (self.0 >> Self::COUNT_BITS) as usize;
        let (op, root, max_blocks) = match (kind >> Self::OP_SHIFT & 7, kind >> Self::ROOT_SHIFT) {
            (op, packed) if op as u64 == Self::CAPPED => (packed >> 6 & 7, packed & 63, (packed >> 9) as u8 + 1),
            (op, root) => (op, root, 0),
        };
        Some(Call {
            collective: *Collective::ALL.get((kind & 15).checked_sub(1)?)?,
            count: self.0 as usize & MAX_COUNT,
            data_type: *DataType::ALL.get(kind >> Self::TYPE_SHIFT & 15)?,
            op: *Op::ALL.get(op)?,
            root,
            max_blocks,
        })
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.call() {
            Some(call) => call.fmt(f),
            None if self.0 == 0 => f.write_str("a step of set-up, split, window registration or suspension"),
            None => match self.group_size() {
                Some(calls) => write!(f, "a group of {calls} collectives (digest {:08x})", self.0 as u32),
                None => f.write_str("an unknown call"),
            },
        }
    }
}

/// Hashes one more word into a digest, alike on every machine.
#[inline]
pub(crate) fn mix(digest: u64, word: u64) -> u64 {
    let scramble = |value: u64| (value ^ value >> 32).wrapping_mul(Fingerprint::ROUND_FACTOR);
    let mixed = scramble(scramble(digest.wrapping_add(Fingerprint::ROUND_FACTOR)) ^ word);
    mixed ^ mixed >> 29
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_keeps_every_field() {
        for &collective in Collective::ALL {
            for &data_type in DataType::ALL {
                for &op in Op::ALL {
                    let shapes = [(0, 0, 0), (MAX_COUNT, crate::MAX_WORLD - 1, 0), ((1 << 32) + 1, 1, 1), (1, 63, 64)];
                    for (count, root, max_blocks) in shapes {
                        let call = Call { collective, count, data_type, op, root, max_blocks };
                        assert_eq!(call.fingerprint().call(), Some(call));
                    }
                }
            }
        }
        assert_eq!(Fingerprint(0).call(), None);
    }

    #[test]
    fn a_call_reads_as_it_was_written() {
        let call = Call::new(Collective::AllReduce, 1024, DataType::Bf16);
        assert_eq!(call.to_string(), "all_reduce(sum, 1024 x bf16)");
        assert_eq!(Call { collective: Collective::Gather, root: 2, ..call }.to_string(), "gather(1024 x bf16, root 2)");
    }
}
