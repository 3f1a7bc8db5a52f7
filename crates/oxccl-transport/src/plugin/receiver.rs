//! The receiving half of a connection. It posts receives as headers come, and shows messages to the target in order.

use std::collections::VecDeque;
use std::io;

use super::abi::Object;
use super::channel::{BOUNCES, Buffer, CELL_BYTES, Channel, DEPTH, IS_APART, PIECE_BYTES};
use crate::decoder::{Decoder, HEADER_BYTES, violation};
use crate::{Error, Header, Span, Target, split};

struct Message {
    header: Header,
    /// Where its data is if that came in its cell.
    small: Option<Span>,
    /// Its place, once it is known that its data goes straight there.
    direct: Option<Buffer>,
    /// How many bytes of data have receives, and how many have been taken from those.
    posted: usize,
    taken: usize,
    /// Whether the decoder has its header.
    is_begun: bool,
    ends_cell: bool,
}

enum Stage {
    Receiving(Object),
    Flushing(Object),
    Done,
}

struct Piece {
    /// What is left to take.
    buffer: Buffer,
    stage: Stage,
    is_bounced: bool,
}

pub struct Receiver {
    cells: Channel,
    data: Channel,
    cell_requests: VecDeque<(Object, Buffer)>,
    /// Counts of the cells that have had receives, that are free again, and that came empty.
    cells_posted: usize,
    cells_freed: usize,
    farewells: usize,
    messages: VecDeque<Message>,
    pieces: VecDeque<Piece>,
    bounces_posted: usize,
    decoder: Decoder,
}

/// Whether data for `later` may be written before `earlier` has been delivered.
fn may_pass(later: &Header, earlier: &Header) -> bool {
    let ends_before = |first: &Header, second: &Header| first.place.saturating_add(first.bytes) <= second.place;
    earlier.is_put() && (earlier.bytes == 0 || ends_before(earlier, later) || ends_before(later, earlier))
}

impl Receiver {
    pub fn new([cells, data]: [Channel; 2]) -> Self {
        Self {
            cells,
            data,
            cell_requests: VecDeque::new(),
            cells_posted: 0,
            cells_freed: 0,
            farewells: 0,
            messages: VecDeque::new(),
            pieces: VecDeque::new(),
            bounces_posted: 0,
            decoder: Decoder::default(),
        }
    }

    /// Whether the peer is ending, and all that it sent has been delivered.
    pub fn has_heard_farewell(&self) -> bool {
        self.farewells > 0 && self.messages.is_empty()
    }

    pub fn has_finished(&self) -> bool {
        self.farewells == DEPTH && self.messages.is_empty()
    }

    pub fn is_held(&self) -> bool {
        self.decoder.is_held
    }

    /// Moves requests along. Says whether any has moved.
    pub fn advance(&mut self) -> io::Result<bool> {
        let mut has_moved = false;
        while self.post_cell()? {}
        while let Some(&(request, cell)) = self.cell_requests.front()
            // SAFETY: a request is forgotten as soon as it is done.
            && let Some(bytes) = unsafe { self.cells.table().test(request) }?
        {
            self.cell_requests.pop_front();
            self.unpack(cell.part(0, bytes.min(CELL_BYTES)).span)?;
            has_moved = true;
            // The message is not kept waiting for a look at the next cell.
            if bytes > 0 {
                break;
            }
        }
        while self.post_data()? {
            has_moved = true;
        }
        Ok(self.test_data()? | has_moved)
    }

    fn post_cell(&mut self) -> io::Result<bool> {
        if self.cells_posted == self.cells_freed + DEPTH {
            return Ok(false);
        }
        let cell = self.cells.own(self.cells_posted, DEPTH, CELL_BYTES)?;
        // SAFETY: the cell is free, and stays until the channel is closed.
        let request = unsafe { self.cells.table().receive(self.cells.object, cell.span, cell.handle) }?;
        self.cell_requests.extend(request.map(|request| (request, cell)));
        self.cells_posted += usize::from(request.is_some());
        Ok(request.is_some())
    }

    fn unpack(&mut self, mut cell: Span) -> io::Result<()> {
        self.farewells += usize::from(cell.bytes == 0);
        while cell.bytes > 0 {
            let rest = cell.bytes.checked_sub(HEADER_BYTES).ok_or_else(|| violation("a part of a header"))?;
            // SAFETY: the cell has that many bytes.
            let mut header = unsafe { (cell.address as *const Header).read_unaligned() };
            let bytes = if header.kind & IS_APART == 0 { header.bytes as usize } else { 0 };
            let left = rest.checked_sub(bytes).ok_or_else(|| violation("more than a cell holds"))?;
            let data = Span { address: cell.address + HEADER_BYTES, bytes };
            header.kind &= !IS_APART;
            self.messages.push_back(Message {
                header,
                small: (bytes as u64 == header.bytes).then_some(data),
                direct: None,
                posted: bytes,
                taken: 0,
                is_begun: false,
                ends_cell: left == 0,
            });
            cell = Span { address: data.address + bytes, bytes: left };
        }
        Ok(())
    }

    /// The place of a message, if the plugin can write there. If it is out of bounds, the target says so.
    fn place_of(&mut self, header: &Header) -> io::Result<Option<Buffer>> {
        let (key, offset) = split(header.place);
        let region = self.data.context.regions.lock().get(&key).cloned();
        let region = region.filter(|it| header.is_put() && offset.saturating_add(header.bytes) <= it.span.bytes as u64);
        let whole = region.map(|region| self.data.region(&region)).transpose()?.flatten();
        Ok(whole.map(|whole| whole.part(offset as usize, header.bytes as usize)))
    }

    fn post_data(&mut self) -> io::Result<bool> {
        let unposted = self.messages.iter().position(|message| (message.posted as u64) < message.header.bytes);
        let Some(index) = unposted.filter(|_| self.pieces.len() < DEPTH) else { return Ok(false) };
        let Message { header, posted, .. } = self.messages[index];
        if posted == 0 {
            let place = self.place_of(&header)?;
            if place.is_some() && !self.messages.range(..index).all(|earlier| may_pass(&header, &earlier.header)) {
                return Ok(false);
            }
            self.messages[index].direct = place;
        }
        let (direct, bytes) = (self.messages[index].direct, (header.bytes as usize - posted).min(PIECE_BYTES));
        let buffer = match direct {
            Some(place) => place.part(posted, bytes),
            None if self.pieces.iter().filter(|piece| piece.is_bounced).count() == BOUNCES => return Ok(false),
            None => self.data.own(self.bounces_posted, BOUNCES, PIECE_BYTES)?.part(0, bytes),
        };
        // SAFETY: both kinds of buffer stay until the channel is closed.
        let Some(request) = (unsafe { self.data.table().receive(self.data.object, buffer.span, buffer.handle) })?
        else {
            return Ok(false);
        };
        self.pieces.push_back(Piece { buffer, stage: Stage::Receiving(request), is_bounced: direct.is_none() });
        self.bounces_posted += usize::from(direct.is_none());
        self.messages[index].posted += bytes;
        Ok(true)
    }

    fn test_data(&mut self) -> io::Result<bool> {
        let (table, mut has_moved) = (self.data.table(), false);
        for Piece { buffer, stage, .. } in &mut self.pieces {
            while let Stage::Receiving(request) | Stage::Flushing(request) = *stage {
                // SAFETY: a request is forgotten as soon as it is done.
                let Some(bytes) = (unsafe { table.test(request) })? else { return Ok(has_moved) };
                *stage = match std::mem::replace(stage, Stage::Done) {
                    Stage::Receiving(_) if bytes != buffer.span.bytes => {
                        return Err(violation("a piece of another size"));
                    }
                    Stage::Receiving(_) if buffer.on_gpu => {
                        // SAFETY: the buffer has just been received into.
                        let flush = unsafe { table.flush(self.data.object, buffer.span, buffer.handle) }?;
                        flush.map_or(Stage::Done, Stage::Flushing)
                    }
                    _ => Stage::Done,
                };
                has_moved = true;
            }
        }
        Ok(has_moved)
    }

    /// Shows the target all that has come, and says whether it took any.
    pub fn deliver(&mut self, target: &mut dyn Target) -> Result<bool, Error> {
        let mut has_moved = false;
        while let Some(message) = self.messages.front_mut() {
            let total = message.header.bytes as usize;
            let mut feed = |span: Span| {
                // SAFETY: it is a header, or a part of a cell or a bounce buffer whose receive is done.
                let bytes = unsafe { std::slice::from_raw_parts(span.address as *const u8, span.bytes) };
                let (taken, has_fed) = self.decoder.feed(bytes, target)?;
                has_moved |= has_fed;
                Ok((taken, self.decoder.is_held))
            };
            let next_piece =
                |pieces: &VecDeque<Piece>| pieces.front().is_some_and(|it| matches!(it.stage, Stage::Done));
            let mut shown = message.header;
            if message.direct.is_some() {
                while message.taken < total && next_piece(&self.pieces) {
                    message.taken += self.pieces.pop_front().map_or(0, |piece| piece.buffer.span.bytes);
                }
                shown.bytes = 0;
            }
            if message.small.is_none() && (message.posted == 0 || message.direct.is_some() && message.taken < total) {
                break;
            }
            // A message without data is delivered by its header, or by nothing more once that has been held.
            let head = if std::mem::replace(&mut message.is_begun, true) { 0 } else { HEADER_BYTES };
            let (_, mut is_held) = feed(Span { address: (&raw const shown).expose_provenance(), bytes: head })?;
            while message.taken < total && !is_held {
                let rest = |small: Span| Span { address: small.address + message.taken, bytes: total - message.taken };
                let piece = || next_piece(&self.pieces).then(|| self.pieces[0].buffer.span);
                let Some(span) = message.small.map(rest).or_else(piece) else { break };
                let taken;
                (taken, is_held) = feed(span)?;
                message.taken += taken;
                if message.small.is_none() {
                    self.pieces[0].buffer = self.pieces[0].buffer.part(taken, span.bytes - taken);
                    self.pieces.drain(..usize::from(taken == span.bytes));
                }
            }
            if is_held || message.taken < total {
                break;
            }
            self.cells_freed += usize::from(message.ends_cell);
            self.messages.pop_front();
        }
        Ok(has_moved)
    }
}
