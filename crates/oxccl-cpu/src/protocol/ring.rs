//! One writer: a ring of headers, a ring of bytes, and for each reader a credit word that says how much of both it read.

use std::sync::atomic::Ordering::{Acquire, Release};

use oxccl_plan::RankSet;

use super::{Word, stamp};
use crate::layout::LINE;

/// The capacity of a ring; both are powers of two. A cell may take up to half of the bytes.
#[derive(Clone, Copy)]
pub(crate) struct RingShape {
    pub cells: u32,
    pub bytes: u32,
}

/// How far a ring has been written or read. Both counts wrap.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Position {
    cells: u32,
    /// A multiple of the line size.
    bytes: u32,
}

/// A header, and the run of bytes that goes with it.
#[derive(Clone, Copy)]
pub(crate) struct Cell {
    pub header: usize,
    pub offset: usize,
    end: Position,
}

impl Position {
    fn at(sequence: u64) -> Self {
        Self { cells: sequence as u32, bytes: (sequence as u32).wrapping_mul(LINE as u32) }
    }

    #[inline]
    fn header(self, shape: RingShape) -> usize {
        (self.cells & (shape.cells - 1)) as usize
    }

    /// The next cell. Its bytes are in one piece: what is left before the ring's end is skipped if it is too short.
    #[inline]
    fn cell(self, shape: RingShape, bytes: usize) -> Cell {
        let bytes = bytes.next_multiple_of(LINE) as u32;
        let room = shape.bytes - (self.bytes & (shape.bytes - 1));
        let start = self.bytes.wrapping_add(if bytes > room { room } else { 0 });
        let end = Self { cells: self.cells.wrapping_add(1), bytes: start.wrapping_add(bytes) };
        Cell { header: self.header(shape), offset: (start & (shape.bytes - 1)) as usize, end }
    }

    /// Whether a reader that has come this far is done with all that `cell` replaces.
    #[inline]
    fn leaves_room(self, shape: RingShape, cell: Cell) -> bool {
        cell.end.cells.wrapping_sub(self.cells) <= shape.cells && cell.end.bytes.wrapping_sub(self.bytes) <= shape.bytes
    }

    #[inline]
    fn is_before(self, other: Self) -> bool {
        (other.cells.wrapping_sub(self.cells) as i32) > 0
    }

    #[inline]
    fn to_credit(self) -> u64 {
        u64::from(self.cells) << 32 | u64::from(self.bytes) | 1
    }

    /// Fresh memory holds no credit.
    #[inline]
    fn from_credit(word: u64) -> Option<Self> {
        (word != 0).then_some(Self { cells: (word >> 32) as u32, bytes: word as u32 & !1 })
    }
}

/// The writer's end of a ring.
pub(crate) struct RingWriter {
    shape: RingShape,
    written: Position,
    /// The last credit seen. It is read again only when it falls short, to leave its line with the reader.
    read: Position,
}

impl RingWriter {
    pub fn new(shape: RingShape, sequence: u64) -> Self {
        Self { shape, written: Position::at(sequence), read: Position::at(sequence) }
    }

    /// Takes over a ring of which every reader has read as much as `reader`, and all there is.
    pub fn following(reader: &RingReader) -> Self {
        Self { shape: reader.shape, written: reader.read, read: reader.read }
    }

    /// The next cell, if the reader is known to have left room for it.
    #[inline]
    pub fn free_cell(&self, bytes: usize) -> Option<Cell> {
        let cell = self.written.cell(self.shape, bytes);
        self.read.leaves_room(self.shape, cell).then_some(cell)
    }

    /// The next cell, if the reader has left room for it.
    #[inline]
    pub fn reserve(&mut self, bytes: usize, credit: &impl Word) -> Option<Cell> {
        self.free_cell(bytes).or_else(|| {
            self.refresh(credit);
            self.free_cell(bytes)
        })
    }

    /// The next cell if every reader has left room for it, and otherwise the ranks of those that have not.
    #[inline]
    pub fn reserve_among<'a>(
        &mut self,
        bytes: usize,
        credits: impl Iterator<Item = (usize, &'a (impl Word + 'a))>,
    ) -> Result<Cell, RankSet> {
        let cell = self.written.cell(self.shape, bytes);
        if self.read.leaves_room(self.shape, cell) {
            return Ok(cell);
        }
        let (mut slowest, mut laggards) = (self.written, RankSet(0));
        for (rank, credit) in credits {
            let read = Position::from_credit(credit.load(Acquire)).unwrap_or(self.read);
            if read.is_before(slowest) {
                slowest = read;
            }
            if !read.leaves_room(self.shape, cell) {
                laggards.0 |= RankSet::only(rank).0;
            }
        }
        self.read = slowest;
        if laggards.is_empty() { Ok(cell) } else { Err(laggards) }
    }

    /// Gives a reserved cell to the reader.
    #[inline]
    pub fn post(&mut self, cell: Cell, flag: &impl Word) {
        flag.store(stamp(self.written.cells.into()), Release);
        self.written = cell.end;
    }

    /// Whether the reader has released every cell.
    pub fn is_drained(&mut self, credit: &impl Word) -> bool {
        self.refresh(credit);
        self.read == self.written
    }

    #[inline]
    fn refresh(&mut self, credit: &impl Word) {
        self.read = Position::from_credit(credit.load(Acquire)).unwrap_or(self.read);
    }
}

/// The reader's end of a ring.
pub(crate) struct RingReader {
    shape: RingShape,
    read: Position,
}

impl RingReader {
    pub fn new(shape: RingShape, sequence: u64) -> Self {
        Self { shape, read: Position::at(sequence) }
    }

    /// The header of the next cell.
    #[inline]
    pub fn header(&self) -> usize {
        self.read.header(self.shape)
    }

    /// Whether the writer has posted the next cell, given the flag of its header.
    #[inline]
    pub fn has_arrived(&self, flag: &impl Word) -> bool {
        flag.load(Acquire) == stamp(self.read.cells.into())
    }

    /// The next cell, given the bytes that the writer reserved for it.
    #[inline]
    pub fn cell(&self, bytes: usize) -> Cell {
        self.read.cell(self.shape, bytes)
    }

    /// Whether another reader, whose credit this is, has released the next cell.
    pub fn is_behind(&self, credit: &impl Word) -> bool {
        Position::from_credit(credit.load(Acquire)).is_some_and(|other| self.read.is_before(other))
    }

    /// Whether another reader, whose credit this is, has yet to release a cell that this one has.
    pub fn is_ahead(&self, credit: &impl Word) -> bool {
        Position::from_credit(credit.load(Acquire)).is_none_or(|other| other.is_before(self.read))
    }

    /// Gives a cell back to the writer.
    #[inline]
    pub fn release(&mut self, cell: Cell, credit: &impl Word) {
        self.read = cell.end;
        credit.store(self.read.to_credit(), Release);
    }
}
