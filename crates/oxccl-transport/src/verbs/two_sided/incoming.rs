//! The receiving half of a wire: it grants places for expected messages, and checks and empties the ring.

use std::collections::VecDeque;
use std::io;

use super::format::{
    CARRIED_BYTES, GRANTS, GRANTS_AT, Grant, Label, Notice, PLACE_BYTES, RING_BYTES, Record, Remote, UNGRANTED_BYTES,
    UNIT, violation,
};
use super::loopback::Loopback;
use super::memory::{Backlog, Piece, Use};
use super::poster::{Effects, FLUSH_AT, Poster};
use oxccl_bootstrap::wire::{Span, Tag, WireError};

/// Grants run this far ahead of the data, which bounds what is pinned for messages.
const MOST_GRANTED: usize = 4 * PLACE_BYTES;

/// A message, and how many of its bytes have yet to reach some stage.
struct Expected {
    number: u64,
    label: Label,
    left: usize,
}

/// The bytes of one grant, or of a message that needs none.
struct Place {
    left: usize,
    /// Where the peer writes them, unless they come in records.
    direct: Option<Piece>,
    granted: usize,
}

/// A record that has been checked, and is being emptied.
struct Opened {
    record: Record,
    copied: usize,
}

/// What holds once that many loopback requests have completed.
struct Settlement {
    requests: u64,
    freed_units: usize,
    ends_message: bool,
}

#[derive(Default)]
pub struct Incoming {
    // First, so that the NIC lets go before any region does.
    pub loopback: Option<Loopback>,
    unplaced: VecDeque<Expected>,
    unfilled: VecDeque<Expected>,
    backlog: Backlog,
    places: VecDeque<Place>,
    /// Where the bytes in records go.
    targets: VecDeque<Piece>,
    open_grants: usize,
    granted_bytes: usize,
    grants_written: u64,
    records: usize,
    ring_read: u64,
    opened: Option<Opened>,
    /// GPU memory that the first unfilled message has written.
    unflushed: Option<Piece>,
    settlements: VecDeque<Settlement>,
    pub received: u64,
    pub queued: u64,
}

impl Incoming {
    pub fn push(&mut self, tag: Tag, spans: &[Span]) {
        let left = self.backlog.push(spans);
        let expected = || Expected { number: self.queued, label: Label { tag, bytes: left as u64 }, left };
        self.unplaced.extend((left > 0).then(expected));
        self.unfilled.push_back(expected());
        self.queued += 1;
    }

    pub fn hear(&mut self, notice: Notice) -> Result<(), WireError> {
        self.records += usize::from(notice.records);
        if self.records > RING_BYTES / UNIT { Err(violation("more records than the ring holds")) } else { Ok(()) }
    }

    /// Whether loopback requests, which need no peer, have yet to complete.
    pub fn is_settling(&self) -> bool {
        self.loopback.as_ref().map(Loopback::counts).is_some_and(|(finished, posted)| finished < posted)
    }

    /// Grows whenever a record is read.
    pub fn activity(&self) -> u64 {
        self.ring_read
    }

    /// Finds places for the next small messages, which need no word to the peer.
    fn place_small(&mut self, poster: &Poster) {
        while let Some(&Expected { mut left, .. }) = self.unplaced.front().filter(|first| is_small(first.label)) {
            self.places.push_back(Place { left, direct: None, granted: 0 });
            while left > 0 {
                let piece = self.backlog.take(&poster.nic, Use::Target, left);
                left -= piece.span.bytes;
                self.targets.push_back(piece);
            }
            self.unplaced.pop_front();
        }
    }

    /// Grants all that may be open at once.
    pub fn grant(&mut self, poster: &mut Poster) -> io::Result<()> {
        loop {
            // One write fills consecutive slots.
            let slot = (self.grants_written % GRANTS as u64) as usize;
            let most = (GRANTS - self.open_grants).min(GRANTS - slot);
            let Some(stage) = poster.stage(most * Grant::BYTES) else { return Ok(()) };
            let mut count = 0;
            while count < most
                && let Some(grant) = self.next_grant(poster)
            {
                // SAFETY: the stage has room for `most`.
                unsafe { stage.cast::<[u8; Grant::BYTES]>().add(count).write(grant.encode()) };
                count += 1;
            }
            if count == 0 {
                return Ok(());
            }
            self.grants_written += count as u64;
            let effects =
                Effects { notice: Some(Notice { grants: count as u8, ..Notice::default() }), ends_put: false };
            poster.send_staged(
                count * Grant::BYTES,
                poster.peer_pages.plus((GRANTS_AT + slot * Grant::BYTES) as u64),
                effects,
            )?;
        }
    }

    fn next_grant(&mut self, poster: &Poster) -> Option<Grant> {
        self.place_small(poster);
        let message = self.unplaced.front_mut().filter(|_| self.granted_bytes < MOST_GRANTED)?;
        let (nic, most, mut bytes) = (&poster.nic, message.left.min(PLACE_BYTES), 0);
        while bytes < most && self.backlog.next(nic, Use::Target).region.is_none() {
            let piece = self.backlog.take(nic, Use::Target, most - bytes);
            bytes += piece.span.bytes;
            self.targets.push_back(piece);
        }
        let direct = (bytes == 0).then(|| self.backlog.take(nic, Use::Target, most));
        let place = direct.as_ref().and_then(|Piece { span, region }| {
            bytes = span.bytes;
            Some(Remote { address: span.address as u64, key: region.as_ref()?.remote_key() })
        });
        let grant = Grant { number: message.number, label: message.label, bytes, place };
        message.left -= bytes;
        if message.left == 0 {
            self.unplaced.pop_front();
        }
        self.places.push_back(Place { left: bytes, direct, granted: bytes });
        (self.open_grants, self.granted_bytes) = (self.open_grants + 1, self.granted_bytes + bytes);
        Some(grant)
    }

    /// Frees the records that have been emptied, and counts the messages that are complete.
    pub fn settle(&mut self, poster: &mut Poster) {
        let finished = self.loopback.as_ref().map_or(0, |loopback| loopback.counts().0);
        while let Some(settled) = self.settlements.front().filter(|first| first.requests <= finished) {
            poster.owed += settled.freed_units;
            self.received += u64::from(settled.ends_message);
            self.settlements.pop_front();
        }
    }

    /// Empties the records of expected messages.
    pub fn read_records(&mut self, poster: &Poster) -> Result<(), WireError> {
        while self.records > 0 && !self.unfilled.is_empty() {
            self.place_small(poster);
            let offset = (self.ring_read % RING_BYTES as u64) as usize;
            let mut opened = match self.opened.take() {
                Some(opened) => opened,
                None => self.open(Record::decode(poster.pages.read(offset)))?,
            };
            if !self.empty(&mut opened, offset + Record::BYTES, poster).map_err(WireError::Broken)? {
                self.opened = Some(opened);
                break;
            }
            let ends_message = self.unfilled[0].left == 0;
            if ends_message {
                self.unfilled.pop_front();
            }
            let footprint = opened.record.footprint();
            let requests = self.loopback.as_ref().map_or(0, |loopback| loopback.counts().1);
            self.settlements.push_back(Settlement { requests, freed_units: footprint / UNIT, ends_message });
            (self.records, self.ring_read) = (self.records - 1, self.ring_read + footprint as u64);
        }
        Ok(())
    }

    /// Checks a record against what was expected and granted, and accounts for its bytes.
    fn open(&mut self, record: Record) -> Result<Opened, WireError> {
        let message = &mut self.unfilled[0];
        if record.label != message.label {
            return Err(WireError::Unexpected { tag: record.label.tag, bytes: record.label.bytes });
        }
        let (carried, placed) = (record.carried as usize, record.placed as usize);
        if carried + placed > 0 {
            let fits = |place: &&mut Place| match place.direct {
                Some(_) => (carried, placed) == (0, place.left),
                None => placed == 0 && carried <= place.left.min(CARRIED_BYTES),
            };
            let place = self.places.front_mut().filter(fits).filter(|_| message.left > 0);
            let place = place.ok_or_else(|| violation("bytes that were not granted"))?;
            (place.left, message.left) = (place.left - carried - placed, message.left - carried - placed);
            if place.left == 0 {
                self.open_grants -= usize::from(place.granted > 0);
                self.granted_bytes -= place.granted;
                self.unflushed = place.direct.take().filter(Piece::is_on_gpu).or(self.unflushed.take());
                self.places.pop_front();
            }
        }
        Ok(Opened { record, copied: 0 })
    }

    /// Copies a record's data from `offset`, and flushes a finished message. It is false if that has to wait.
    fn empty(&mut self, opened: &mut Opened, offset: usize, poster: &Poster) -> io::Result<bool> {
        let carried = opened.record.carried as usize;
        while opened.copied < carried {
            let target = &mut self.targets[0];
            let (from, bytes) = (offset + opened.copied, target.span.bytes.min(carried - opened.copied));
            if target.is_on_gpu() {
                let Some(loopback) = ready(&mut self.loopback, poster)? else { return Ok(false) };
                let piece = self.unflushed.insert(target.take(bytes)).clone();
                // SAFETY: `expect`'s caller vouches for the span, and the wire drops this half before its pages.
                unsafe { loopback.copy(&poster.pages, from, piece)? };
            } else {
                let to = target.take(bytes).span.address as *mut u8;
                // SAFETY: `expect`'s caller vouches for the span, and `open` has kept the record inside the ring.
                unsafe { to.copy_from_nonoverlapping(poster.pages.at(from) as *const u8, bytes) };
            }
            opened.copied += bytes;
            if target.span.bytes == 0 {
                self.targets.pop_front();
            }
        }
        if let Some(written) = self.unflushed.clone().filter(|_| self.unfilled[0].left == 0) {
            let Some(loopback) = ready(&mut self.loopback, poster)? else { return Ok(false) };
            // SAFETY: the wire drops this half before its pages.
            unsafe { loopback.flush(&poster.pages, FLUSH_AT, written)? };
            self.unflushed = None;
        }
        Ok(true)
    }
}

fn is_small(label: Label) -> bool {
    label.bytes <= UNGRANTED_BYTES as u64
}

/// The loopback, made at its first use, if it has room for a request.
fn ready<'a>(loopback: &'a mut Option<Loopback>, poster: &Poster) -> io::Result<Option<&'a mut Loopback>> {
    if loopback.is_none() {
        *loopback = Some(Loopback::new(&poster.nic.port, &poster.completions)?);
    }
    Ok(loopback.as_mut().filter(|loopback| loopback.has_room()))
}
