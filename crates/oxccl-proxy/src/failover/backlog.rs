//! The messages that have been sent, until the peer is known to have them.

use std::collections::VecDeque;

use oxccl_transport::Header;

/// A socket may lose what it has taken. A message of up to this size is then copied, so that its source is free at once.
/// A larger one keeps its source until the peer confirms it, which the peer does without delay.
pub const COPIED_BYTES: u64 = 64 << 10;

struct Entry {
    header: Header,
    source: usize,
    copy: Box<[u8]>,
}

/// Messages are numbered from zero, and each cursor is a count of them.
#[derive(Default)]
pub struct Backlog {
    /// From number `confirmed` on.
    entries: VecDeque<Entry>,
    confirmed: u64,
    /// Those whose sources are free.
    pub sent: u64,
    /// Those that the present path has been given, and those that have left through it.
    posted: u64,
    left: u64,
}

impl Backlog {
    pub fn push(&mut self, header: Header, source: usize) {
        self.entries.push_back(Entry { header, source, copy: Box::default() });
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The next message for the present path, and its source.
    pub fn take_unposted(&mut self) -> Option<(Header, usize)> {
        let entry = self.entries.get((self.posted - self.confirmed) as usize)?;
        self.posted += 1;
        Some((entry.header, entry.source))
    }

    /// One more has left, through a path that may lose it or through one on which that means that it has arrived.
    pub fn count_left(&mut self, has_arrived: bool) {
        self.left += 1;
        if has_arrived {
            self.confirm(self.left);
        }
    }

    /// The peer has `count` messages. It is false if it cannot have.
    pub fn confirm(&mut self, count: u64) -> bool {
        let is_possible = (self.confirmed..=self.posted).contains(&count);
        if is_possible {
            self.entries.drain(..(count - self.confirmed) as usize);
            (self.confirmed, self.sent) = (count, self.sent.max(count));
        }
        is_possible
    }

    /// Frees the sources of the small messages that have left.
    pub fn copy_small(&mut self) {
        while self.sent < self.left
            && let entry = &mut self.entries[(self.sent - self.confirmed) as usize]
            && entry.header.bytes <= COPIED_BYTES
        {
            if entry.header.bytes > 0 {
                // SAFETY: it has gone through a socket, so it is on the host, and it is readable until it counts as sent.
                entry.copy =
                    unsafe { std::slice::from_raw_parts(entry.source as _, entry.header.bytes as usize) }.into();
                entry.source = entry.copy.as_ptr().expose_provenance();
            }
            self.sent += 1;
        }
    }

    /// Starts on a new path, after the `count` that the peer has. Those that do not count as sent must be pushed again.
    pub fn resume(&mut self, count: u64) -> bool {
        let is_possible = self.confirm(count);
        self.entries.truncate((self.sent - self.confirmed) as usize);
        (self.posted, self.left) = (self.confirmed, self.confirmed);
        is_possible
    }
}
