//! The addresses that a program's pieces have in one chunk.

use std::ops::Range;
use std::sync::Arc;

use oxccl_bootstrap::wire::Tag;
use oxccl_plan::cluster::{Area, Spot, Treatment};
use oxccl_plan::{DataType, Formula, Op};

/// How the pieces of a call's buffers lie.
#[derive(Clone)]
pub struct Segments {
    /// Whether the input, and the output, has a piece in the segment of each of `owners`.
    pub is_split: [bool; 2],
    pub owners: Arc<[usize]>,
    pub bytes: usize,
}

/// One chunk.
#[derive(Clone)]
pub struct Frame {
    pub tag: Tag,
    pub strand: usize,
    /// The chunk's start in the input's and the output's first segment.
    pub buffers: [usize; 2],
    /// Offsets into the rank's staging memory.
    pub near: usize,
    pub far: usize,
    /// The elements of the chunk, and of a piece.
    pub count: usize,
    pub piece: usize,
    /// Without them, the pieces lie side by side and end with the chunk.
    pub segments: Option<Segments>,
    /// Its types are those of the buffers and of the messages, and its operator is the call's.
    pub formula: Formula,
}

impl Frame {
    pub fn formula(&self, treatment: Treatment) -> Formula {
        let Formula { types: [own, carrier], op, .. } = self.formula;
        let only = |kept: &[Op]| op.map(|op| if kept.contains(&op) { op } else { Op::Sum });
        let (types, op) = match treatment {
            Treatment::Copy => ([carrier; 2], None),
            Treatment::Reduce => ([carrier; 2], only(&[Op::Prod, Op::Min, Op::Max])),
            Treatment::Load => ([own, carrier], only(&[Op::ScaledSum])),
            Treatment::Store => ([carrier, own], only(&[Op::Avg])),
        };
        Formula { types, op, ..self.formula }
    }

    pub fn carrier(&self) -> DataType {
        self.formula.types[1]
    }

    /// Bytes from a run of staging memory's start to one of its pieces.
    pub fn staged_offset(&self, piece: usize) -> usize {
        piece * self.piece * self.carrier().size()
    }

    /// The address of a piece of the input (0) or the output (1).
    pub fn in_buffer(&self, side: usize, piece: usize) -> usize {
        self.buffers[side]
            + match &self.segments {
                None => piece * self.piece * self.formula.types[0].size(),
                Some(segments) if segments.is_split[side] => segments.owners[piece] * segments.bytes,
                Some(_) => 0,
            }
    }

    /// Cuts `pieces` into runs that are contiguous at all of `spots`: how many pieces come before each, and its
    /// elements.
    pub fn runs<'a>(
        &'a self,
        pieces: &Range<usize>,
        spots: impl Iterator<Item = &'a Spot> + Clone,
    ) -> impl Iterator<Item = (usize, usize)> {
        let (first, length, mut next) = (pieces.start, pieces.len(), 0);
        std::iter::from_fn(move || {
            let start = Some(next).filter(|&next| next < length)?;
            let Some(segments) = &self.segments else {
                next = length;
                return Some((0, self.count.min((first + length) * self.piece).saturating_sub(first * self.piece)));
            };
            let follows_on = |spot: &Spot, index: usize| {
                let side = usize::from(spot.area == Area::Output);
                let address = |index| self.in_buffer(side, spot.piece + index);
                !matches!(spot.area, Area::Input | Area::Output)
                    || !segments.is_split[side]
                    || address(index - 1) + self.piece * self.formula.types[0].size() == address(index)
            };
            next =
                (start + 1..length).find(|&index| !spots.clone().all(|spot| follows_on(spot, index))).unwrap_or(length);
            Some((start, (next - start) * self.piece))
        })
        .filter(|&(_, count)| count > 0)
    }
}
