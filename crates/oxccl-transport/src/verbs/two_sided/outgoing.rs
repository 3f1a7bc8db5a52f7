//! The sending half of a wire: it turns puts and the peer's grants into writes.

use std::collections::VecDeque;

use super::format::{
    CARRIED_BYTES, GRANTS, GRANTS_AT, Grant, Label, Notice, PLACE_BYTES, RECORD_BYTES, RING_BYTES, Record, Remote,
    UNGRANTED_BYTES, UNIT, violation,
};
use super::memory::{Backlog, Pages, Use};
use super::poster::{Effects, Poster};
use oxccl_bootstrap::wire::{Span, Tag, WireError};

/// Enough to keep a link busy. More would pin more, and hold up the grants that queue behind it.
const MOST_IN_FLIGHT: usize = 2 * PLACE_BYTES;

struct Put {
    label: Label,
    is_announced: bool,
    /// Bytes that no run has taken.
    left: usize,
}

/// Bytes that go to consecutive addresses at the peer, in as many writes as their sources need.
struct Run {
    header: Option<Record>,
    bytes: usize,
    to: Remote,
    /// Those of its last write.
    effects: Effects,
}

#[derive(Default)]
pub struct Outgoing {
    puts: VecDeque<Put>,
    backlog: Backlog,
    run: Option<Run>,
    /// Bytes in a granted place that no record has told of.
    placed: usize,
    grants: VecDeque<Grant>,
    grants_read: u64,
    /// Counts of bytes of the peer's ring.
    ring_filled: u64,
    ring_freed: u64,
    /// Puts whose last run has begun.
    pub begun: u64,
    pub queued: u64,
}

impl Outgoing {
    pub fn push(&mut self, tag: Tag, spans: &[Span]) {
        let left = self.backlog.push(spans);
        self.puts.push_back(Put { label: Label { tag, bytes: left as u64 }, is_announced: false, left });
        self.queued += 1;
    }

    /// Takes the credits and grants in a notice.
    pub fn hear(&mut self, notice: Notice, pages: &Pages) -> Result<(), WireError> {
        let freed = self.ring_freed + u64::from(notice.credits) * UNIT as u64;
        if freed > self.ring_filled {
            return Err(violation("more credits than it owed"));
        }
        self.ring_freed = freed;
        if self.grants.len() + usize::from(notice.grants) > GRANTS {
            return Err(violation("too many grants"));
        }
        for _ in 0..notice.grants {
            let slot = (self.grants_read % GRANTS as u64) as usize;
            self.grants.push_back(Grant::decode(pages.read(GRANTS_AT + slot * Grant::BYTES))?);
            self.grants_read += 1;
        }
        Ok(())
    }

    /// Posts all that there is leave and room for.
    pub fn advance(&mut self, poster: &mut Poster) -> Result<(), WireError> {
        loop {
            if self.run.is_none() {
                self.run = self.next_run(poster.peer_pages)?;
            }
            if !self.write(poster).map_err(WireError::Broken)? {
                return Ok(());
            }
        }
    }

    fn next_run(&mut self, peer_pages: Remote) -> Result<Option<Run>, WireError> {
        let Some(put) = self.puts.front_mut() else { return Ok(None) };
        let mut record = Record { label: put.label, carried: 0, placed: self.placed as u32 };
        let mut grant = None;
        if !put.is_announced {
            record.carried = if put.left <= UNGRANTED_BYTES { put.left as u32 } else { 0 };
        } else if self.placed == 0 {
            // A grant for anything else is never used. The receiver learns why from the announcement.
            let fits = |grant: &&mut Grant| (grant.number, grant.label) == (self.begun, put.label);
            let Some(open) = self.grants.front_mut().filter(fits) else { return Ok(None) };
            if open.bytes > put.left {
                return Err(violation("a grant past the end of its message"));
            }
            if let Grant { place: Some(to), bytes, .. } = *open {
                (self.placed, put.left) = (bytes, put.left - bytes);
                self.grants.pop_front();
                return Ok(Some(Run { header: None, bytes, to, effects: Effects::default() }));
            }
            record.carried = open.bytes.min(CARRIED_BYTES) as u32;
            grant = Some(open);
        }

        if (self.ring_filled - self.ring_freed) as usize + record.footprint() > RING_BYTES {
            return Ok(None);
        }
        let (to, bytes) = (peer_pages.plus(self.ring_filled % RING_BYTES as u64), record.carried as usize);
        self.ring_filled += record.footprint() as u64;
        (put.is_announced, put.left, self.placed) = (true, put.left - bytes, 0);
        if let Some(grant) = grant {
            grant.bytes -= bytes;
            if grant.bytes == 0 {
                self.grants.pop_front();
            }
        }
        let ends_put = put.left == 0;
        if ends_put {
            self.puts.pop_front();
            self.begun += 1;
        }
        let effects = Effects { notice: Some(Notice { records: 1, ..Notice::default() }), ends_put };
        Ok(Some(Run { header: Some(record), bytes, to, effects }))
    }

    /// Posts the next write of the run, if there is one and room for it.
    fn write(&mut self, poster: &mut Poster) -> std::io::Result<bool> {
        let Some(run) = self.run.as_mut().filter(|_| poster.bytes_in_flight < MOST_IN_FLIGHT) else {
            return Ok(false);
        };
        let room = (run.bytes + Record::BYTES).min(RECORD_BYTES);
        let Some(stage) = poster.stage(room) else { return Ok(false) };
        let mut staged = 0;
        if let Some(header) = run.header.take() {
            // SAFETY: the stage has that room.
            unsafe { stage.cast::<[u8; Record::BYTES]>().write(header.encode()) };
            staged = Record::BYTES;
        }
        while run.bytes > 0 && staged < room && self.backlog.next(&poster.nic, Use::Source).region.is_none() {
            let span = self.backlog.take(&poster.nic, Use::Source, run.bytes.min(room - staged)).span;
            // SAFETY: `put`'s caller vouches for the span, and the stage has room for it.
            unsafe { stage.add(staged).copy_from_nonoverlapping(span.address as *const u8, span.bytes) };
            (staged, run.bytes) = (staged + span.bytes, run.bytes - span.bytes);
        }

        let direct = (staged == 0).then(|| self.backlog.take(&poster.nic, Use::Source, run.bytes));
        let direct_bytes = direct.as_ref().map_or(0, |piece| piece.span.bytes);
        let to = run.to;
        (run.to, run.bytes) = (to.plus((staged + direct_bytes) as u64), run.bytes - direct_bytes);
        let effects = self.run.take_if(|run| run.bytes == 0).map(|run| run.effects).unwrap_or_default();
        match direct {
            // SAFETY: `put`'s caller vouches for the span until the put's last write completes.
            Some(piece) => unsafe { poster.send(piece, to, effects)? },
            None => poster.send_staged(staged, to, effects)?,
        }
        Ok(true)
    }
}
