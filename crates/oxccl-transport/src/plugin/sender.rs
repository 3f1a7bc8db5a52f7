//! The sending half of a connection. Headers run ahead of their data, so that the peer has its receives posted early.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use super::abi::Object;
use super::channel::{BOUNCES, Buffer, CELL_BYTES, Channel, DEPTH, IS_APART, PIECE_BYTES, Region, SMALL_BYTES};
use crate::decoder::HEADER_BYTES;
use crate::{Header, Span};

struct Message {
    header: Header,
    source: Span,
    region: Option<Arc<Region>>,
    is_apart: bool,
}

/// Messages are numbered from zero, and each cursor is a count of them.
pub struct Sender {
    cells: Channel,
    data: Channel,
    /// From number `sent` on.
    messages: VecDeque<Message>,
    sent: u64,
    /// Those that are in cells, and those whose cells have left.
    packed: u64,
    announced: u64,
    /// The requests of cells, each with the value of `announced` after it, and the count of all that were posted.
    cell_requests: VecDeque<(Object, u64)>,
    cells_posted: usize,
    /// The message whose data is next and its offset, and the count up to the last whose data has left.
    next: (u64, usize),
    moved: u64,
    /// The requests of data, each with the value of `moved` after it, and whether it has a bounce buffer.
    data_requests: VecDeque<(Object, u64, bool)>,
    bounces_posted: usize,
    /// A cell and a piece that the plugin has put off.
    full_cell: Option<Buffer>,
    full_bounce: Option<Buffer>,
    /// Once it is ending: how many empty cells have been posted.
    farewells: Option<usize>,
    /// The messages that came after that, which the peer has no use for.
    dropped: u64,
}

/// # Safety
/// Both must be in host memory, and `to` must have the room.
unsafe fn copy(to: usize, from: Span) {
    if from.bytes > 0 {
        // SAFETY: passed on from the caller.
        unsafe { (to as *mut u8).copy_from_nonoverlapping(from.address as *const u8, from.bytes) };
    }
}

impl Sender {
    pub fn new([cells, data]: [Channel; 2]) -> Self {
        Self {
            cells,
            data,
            messages: VecDeque::new(),
            sent: 0,
            packed: 0,
            announced: 0,
            cell_requests: VecDeque::new(),
            cells_posted: 0,
            next: (0, 0),
            moved: 0,
            data_requests: VecDeque::new(),
            bounces_posted: 0,
            full_cell: None,
            full_bounce: None,
            farewells: None,
            dropped: 0,
        }
    }

    pub fn push(&mut self, header: Header, address: usize) {
        if self.farewells.is_some() {
            self.dropped += 1;
            return;
        }
        let source = Span { address, bytes: header.bytes as usize };
        let find = || self.data.context.regions.lock().values().find(|region| region.span.holds(source)).cloned();
        let region = (source.bytes > 0).then(find).flatten();
        let is_apart = source.bytes > SMALL_BYTES || region.as_ref().is_some_and(|region| region.on_gpu);
        self.messages.push_back(Message { header, source, region, is_apart });
    }

    pub fn sent(&self) -> u64 {
        self.sent + if self.messages.is_empty() { self.dropped } else { 0 }
    }

    /// Ends its direction, after the messages so far.
    pub fn finish(&mut self) {
        self.farewells.get_or_insert(0);
    }

    pub fn has_finished(&self) -> bool {
        self.farewells == Some(DEPTH) && self.cell_requests.is_empty()
    }

    /// Says whether anything moved.
    pub fn advance(&mut self) -> io::Result<bool> {
        let mut has_moved = false;
        while self.post_cell()? | self.post_data()? | self.reap()? {
            has_moved = true;
        }
        Ok(has_moved)
    }

    fn pack(&mut self) -> io::Result<Option<Buffer>> {
        let is_ending = self.messages.is_empty() && self.farewells.is_some_and(|count| count < DEPTH);
        let first = (self.packed - self.sent) as usize;
        if self.cell_requests.len() == DEPTH || first == self.messages.len() && !is_ending {
            return Ok(None);
        }
        let (cell, mut bytes) = (self.cells.own(self.cells_posted, DEPTH, CELL_BYTES)?, 0);
        for &Message { mut header, mut source, is_apart, .. } in self.messages.range(first..) {
            if is_apart {
                (header.kind, source.bytes) = (header.kind | IS_APART, 0);
            }
            if bytes + HEADER_BYTES + source.bytes > CELL_BYTES {
                break;
            }
            // SAFETY: the cell has the room, and the caller of `send` vouches for the source, which is on the host.
            unsafe {
                ((cell.span.address + bytes) as *mut Header).write_unaligned(header);
                copy(cell.span.address + bytes + HEADER_BYTES, source);
            }
            (bytes, self.packed) = (bytes + HEADER_BYTES + source.bytes, self.packed + 1);
        }
        Ok(Some(cell.part(0, bytes)))
    }

    fn post_cell(&mut self) -> io::Result<bool> {
        let Some(cell) = self.full_cell.take().map_or_else(|| self.pack(), |cell| Ok(Some(cell)))? else {
            return Ok(false);
        };
        // SAFETY: the cell is not used again before its request is done.
        let Some(request) = (unsafe { self.cells.table().send(self.cells.object, cell.span, cell.handle) })? else {
            self.full_cell = Some(cell);
            return Ok(false);
        };
        self.cell_requests.push_back((request, self.packed));
        self.cells_posted += 1;
        self.farewells = self.farewells.map(|count| count + usize::from(cell.span.bytes == 0));
        Ok(true)
    }

    fn post_data(&mut self) -> io::Result<bool> {
        let first = self.next.0.max(self.sent);
        let apart = (first..self.packed).find(|number| self.messages[(number - self.sent) as usize].is_apart);
        self.next.0 = apart.unwrap_or(self.packed);
        let Some(number) = apart.filter(|_| self.data_requests.len() < DEPTH) else { return Ok(false) };
        let (Message { source, region, .. }, offset) = (&self.messages[(number - self.sent) as usize], self.next.1);
        let span = Span { address: source.address + offset, bytes: (source.bytes - offset).min(PIECE_BYTES) };
        let direct = region.as_ref().map(|region| self.data.region(region)).transpose()?.flatten();
        let piece = match (direct, self.full_bounce.take()) {
            (Some(region), _) => Buffer { span, ..region },
            (None, Some(bounce)) => bounce,
            _ if self.data_requests.iter().filter(|request| request.2).count() == BOUNCES => return Ok(false),
            _ => {
                let bounce = self.data.own(self.bounces_posted, BOUNCES, PIECE_BYTES)?.part(0, span.bytes);
                // SAFETY: the caller of `send` vouches for the source, which is on the GPU only where it has a handle.
                unsafe { copy(bounce.span.address, span) };
                bounce
            }
        };
        // SAFETY: the message counts as sent, and the bounce buffer as free, only once the request is done.
        let Some(request) = (unsafe { self.data.table().send(self.data.object, piece.span, piece.handle) })? else {
            self.full_bounce = direct.is_none().then_some(piece);
            return Ok(false);
        };
        self.next = if offset + span.bytes == source.bytes { (number + 1, 0) } else { (number, offset + span.bytes) };
        self.bounces_posted += usize::from(direct.is_none());
        self.data_requests.push_back((request, self.next.0, direct.is_none()));
        Ok(true)
    }

    fn reap(&mut self) -> io::Result<bool> {
        let table = *self.cells.table();
        // SAFETY: a request is forgotten as soon as it is done.
        let is_done = |request| unsafe { table.test(request) }.map(|size| size.is_some());
        let before = self.cell_requests.len() + self.data_requests.len();
        while let Some(&(request, announced)) = self.cell_requests.front()
            && is_done(request)?
        {
            (self.announced, _) = (announced, self.cell_requests.pop_front());
        }
        while let Some(&(request, moved, _)) = self.data_requests.front()
            && is_done(request)?
        {
            (self.moved, _) = (moved, self.data_requests.pop_front());
        }
        while self.sent < self.announced && (self.sent < self.moved || !self.messages[0].is_apart) {
            (self.sent, _) = (self.sent + 1, self.messages.pop_front());
        }
        Ok(self.cell_requests.len() + self.data_requests.len() < before)
    }
}
