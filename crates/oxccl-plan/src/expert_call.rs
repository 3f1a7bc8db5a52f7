//! What ranks compare in a dispatch to experts or a combine, and what can be wrong with one.

use std::fmt;

/// How a dispatch lays out the rows that a rank receives. Rows are in the order of their senders, and then of their
/// tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ExpertLayout {
    /// A padded matrix for each of the rank's experts, with a row for each token that has chosen it.
    ExpertMajor,
    /// A padded matrix for each sender, with a row for each token that has chosen any of the rank's experts.
    RankMajor,
    /// The rows of [`Self::RankMajor`] in one matrix, without gaps.
    Flat,
}

impl ExpertLayout {
    /// Every layout, at the index of its discriminant.
    pub const ALL: [Self; 3] = [Self::ExpertMajor, Self::RankMajor, Self::Flat];

    /// The name used in messages.
    pub const fn name(self) -> &'static str {
        ["expert-major", "rank-major", "flat"][self as usize]
    }
}

/// The form in which tokens travel and arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TokenFormat {
    /// In the buffer's type.
    Plain,
    /// As FP8, with scales that the dispatch works out.
    Quantize,
    /// The same, with scales that are rounded up to powers of two.
    QuantizeToPowersOfTwo,
    /// As the FP8 and the scales that the caller gives.
    Fp8,
}

impl TokenFormat {
    /// Every format, at the index of its discriminant.
    pub const ALL: [Self; 4] = [Self::Plain, Self::Quantize, Self::QuantizeToPowersOfTwo, Self::Fp8];
}

/// A dispatch or a combine, without its buffers. The number of tokens is no part of it, since each rank has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertCall {
    /// Whether it is a combine.
    pub combines: bool,
    /// Of a dispatch's output, or of a combine's input.
    pub layout: ExpertLayout,
    /// Whether its rows travel as FP8.
    pub is_fp8: bool,
    /// The buffer's number among its communicator's windows.
    pub buffer: u64,
}

impl ExpertCall {
    /// The name used in messages.
    pub const fn name(self) -> &'static str {
        if self.combines { "combine" } else { "dispatch" }
    }

    /// It fits the 15 bits of a root.
    pub(crate) const fn pack(self) -> usize {
        (self.buffer as usize % 2048) << 4
            | (self.layout as usize) << 2
            | (self.is_fp8 as usize) << 1
            | self.combines as usize
    }

    pub(crate) fn unpack(bits: usize) -> Option<Self> {
        let layout = *ExpertLayout::ALL.get(bits >> 2 & 3)?;
        Some(Self { combines: bits & 1 == 1, layout, is_fp8: bits & 2 != 0, buffer: bits as u64 >> 4 })
    }
}

impl fmt::Display for ExpertCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format = if self.is_fp8 { ", fp8" } else { "" };
        write!(f, "{}({}{format}, buffer {})", self.name(), self.layout.name(), self.buffer)
    }
}

/// A flaw that shows only in the data of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum ExpertFault {
    BadId { token: usize, id: i64 },
    TooManyRows { rows: usize, room: usize },
    BadRoute,
    OtherRoute { peer: usize },
}

impl fmt::Display for ExpertFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::BadId { token, id } => {
                write!(f, "dispatch: token {token} has id {id}, which is no expert and not -1")
            }
            Self::TooManyRows { rows, room } => {
                write!(f, "dispatch: {rows} rows have come for a matrix of the output that has room for {room}")
            }
            Self::BadRoute => {
                f.write_str("combine: the route is not that of a dispatch with this buffer, layout, tokens and rows")
            }
            Self::OtherRoute { peer } => write!(f, "combine: rank {peer} has given the route of another dispatch"),
        }
    }
}
