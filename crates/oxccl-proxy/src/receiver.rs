//! Carries out the messages from one peer, after checking every place against this rank's regions.

use std::collections::VecDeque;

use oxccl_bootstrap::{Failure, FailureKind};
use oxccl_transport::{Header, Room, Span, Target};

use crate::descriptor::Descriptor;
use crate::memory::{Location, Memory};
use crate::message::{ADD_IN_PLACE, GET, MOST_GETS, Origin, Outgoing, PUT_ADD, PUT_VALUE, REPLY};
use crate::refusal::Miss;
use crate::staging::CHUNK_BYTES;

const CHUNK: u64 = CHUNK_BYTES as u64;

/// What a connection's incoming messages have left unfinished.
#[derive(Default)]
pub struct Inbox {
    /// Answers to the peer's gets.
    pub replies: VecDeque<Outgoing>,
    /// This rank's gets that await their data.
    pub gets: VecDeque<Outgoing>,
    /// The slot that the present message is filling.
    pub slot: Option<u64>,
}

pub struct Receiver<'a> {
    pub inbox: &'a mut Inbox,
    pub memory: &'a mut Memory,
    pub finished: &'a mut Vec<Outgoing>,
    pub rank: usize,
    pub peer: usize,
    /// The index of the peer state.
    pub index: usize,
    /// Deregistering is local, so a user's put that nobody waits for may come after its window has gone.
    pub excuses_late_puts: bool,
}

impl Receiver<'_> {
    /// Forgets the message that has begun, which will come again on another path. What a NIC writes there must not pass
    /// the copies of earlier ones.
    pub fn abandon_message(&mut self) -> Result<(), Failure> {
        let Some(staging) = &mut self.memory.staging else { return Ok(()) };
        self.inbox.slot.take().into_iter().for_each(|slot| staging.release_incoming_slot(slot));
        staging.drain()
    }

    fn garbled(&self) -> Failure {
        let message = format!("rank {} got a message from rank {} that is not the proxy's", self.rank, self.peer);
        Failure::new(FailureKind::Remote, vec![self.peer], message)
    }

    fn judge<T>(&self, found: Result<T, Miss>, what: &str) -> Result<Option<T>, Failure> {
        match found {
            Err(Miss::Unregistered) if self.excuses_late_puts => Ok(None),
            found => found.map(Some).map_err(|miss| miss.blame(self.peer, what, self.rank)),
        }
    }

    fn locate(&self, place: u64, bytes: u64) -> Result<Option<Location>, Failure> {
        if bytes == 0 { Ok(None) } else { self.judge(self.memory.locate(place, bytes, None), "a put") }
    }

    fn locate_signal(&self, header: &Header) -> Result<Option<Location>, Failure> {
        self.judge(self.memory.locate_word(header.signal, None), "a signal")
    }

    fn slot(&mut self) -> Result<Option<u64>, Failure> {
        if self.inbox.slot.is_none() {
            self.inbox.slot = self.memory.staging().take_incoming_slot()?;
        }
        Ok(self.inbox.slot)
    }

    /// Whether all that a message without data needs is at hand.
    fn prepare(&mut self, header: &Header) -> Result<bool, Failure> {
        if header.kind == PUT_VALUE {
            let to = self.locate(header.place, header.signal)?;
            return Ok(to.is_none_or(|to| !to.on_gpu || is_word(to, header)) || self.slot()?.is_some());
        }
        if header.kind != ADD_IN_PLACE {
            return Ok(true);
        }
        let Some(word) = self.locate_signal(header)?.filter(|word| word.on_gpu) else { return Ok(true) };
        // One at a time, since two may be for the same word.
        let (adder, ticket) = match self.memory.adder {
            Some(under_way) => under_way,
            // SAFETY: the word is checked, and its region is removed only after the stream has drained.
            None => (self.index, unsafe { self.memory.staging().download_word(word.address) }?),
        };
        self.memory.adder = Some((adder, ticket));
        Ok(adder == self.index && self.memory.staging().is_done(ticket)?)
    }

    /// Sends the slot's `bytes` on to the GPU, unless their window has gone.
    fn empty_slot(&mut self, place: u64, bytes: u64) -> Result<(), Failure> {
        let Some(slot) = self.inbox.slot.take() else { return Ok(()) };
        match self.locate(place, bytes)? {
            // SAFETY: the range is checked, and its region is removed only after the stream has drained.
            Some(to) => unsafe { self.memory.staging().upload(to.address, slot, bytes as usize) }?,
            None => self.memory.staging().release_incoming_slot(slot),
        }
        Ok(())
    }

    fn put_value(&mut self, header: &Header) -> Result<(), Failure> {
        let (bytes, value) = (header.signal, header.value.to_le_bytes());
        if let Some(to) = self.locate(header.place, bytes)? {
            // SAFETY: the destination is checked, and one on the GPU has a slot unless it is a word.
            unsafe {
                if is_word(to, header) {
                    return self.memory.store_word(to, header.value);
                }
                (self.inbox.slot.unwrap_or(to.address) as *mut u8).copy_from(value.as_ptr(), bytes as usize);
            }
        }
        self.empty_slot(header.place, bytes)
    }

    fn add(&mut self, header: &Header) -> Result<(), Failure> {
        let added = self.memory.add(header.signal, header.value)?;
        self.judge(added, "a signal").map(drop)
    }

    fn add_in_place(&mut self, header: &Header) -> Result<(), Failure> {
        self.memory.adder.take_if(|(adder, _)| *adder == self.index);
        let Some(word) = self.locate_signal(header)?.filter(|word| word.on_gpu) else { return self.add(header) };
        let sum = self.memory.staging().downloaded_word().wrapping_add(header.value);
        // SAFETY: the word is checked.
        unsafe { self.memory.store_word(word, sum) }
    }
}

fn is_word(to: Location, header: &Header) -> bool {
    header.signal == 8 && to.address.is_multiple_of(8)
}

// SAFETY: a room is a checked range of a region in host memory, a part of a slot, or the sink.
unsafe impl Target for Receiver<'_> {
    fn room(&mut self, header: &Header, done: u64) -> Result<Option<Room>, Failure> {
        let is_sound = match header.kind {
            Header::PUT | Header::PUT_SIGNAL | PUT_ADD => true,
            REPLY => !self.inbox.gets.is_empty(),
            ADD_IN_PLACE => header.bytes == 0,
            PUT_VALUE => header.bytes == 0 && header.signal <= 8,
            // Only kernels get data, and all ranks have a GPU if any has.
            GET if header.value > 0 && self.memory.staging.is_none() => false,
            GET => header.bytes == 0 && self.inbox.replies.len() < MOST_GETS,
            _ => false,
        };
        if !is_sound {
            return Err(self.garbled());
        }
        if header.bytes == 0 {
            return Ok(self.prepare(header)?.then(Room::default));
        }
        let room = |address: u64, bytes: u64, is_lasting| Room {
            span: Span { address: address as usize, bytes: bytes as usize },
            is_lasting,
        };
        let in_chunk = done % CHUNK;
        Ok(match self.locate(header.place, header.bytes)? {
            Some(to) if !to.on_gpu => Some(room(to.address + done, header.bytes - done, to.is_lasting)),
            Some(_) => self.slot()?.map(|slot| room(slot + in_chunk, CHUNK - in_chunk, false)),
            None => {
                self.memory.sink.resize(CHUNK_BYTES, 0);
                Some(room(self.memory.sink.as_mut_ptr() as u64, CHUNK - in_chunk, false))
            }
        })
    }

    fn landed(&mut self, header: &Header, done: u64) -> Result<(), Failure> {
        if done > 0 && (done == header.bytes || done.is_multiple_of(CHUNK)) {
            let start = (done - 1) / CHUNK * CHUNK;
            self.empty_slot(header.place.wrapping_add(start), done - start)?;
        }
        match header.kind {
            _ if done < header.bytes => {}
            Header::PUT_SIGNAL => {
                if let Some(word) = self.locate_signal(header)? {
                    // SAFETY: the word is checked.
                    unsafe { self.memory.store_word(word, header.value) }?;
                }
            }
            PUT_ADD => self.add(header)?,
            ADD_IN_PLACE => self.add_in_place(header)?,
            PUT_VALUE => self.put_value(header)?,
            GET => {
                let (local, remote, bytes) = (header.place, header.signal, header.value);
                let request = Descriptor { flags: Descriptor::PUT, local, remote, bytes, ..Descriptor::default() };
                self.inbox.replies.push_back(Outgoing::new(request, Origin::Peer));
            }
            REPLY => self.finished.extend(self.inbox.gets.pop_front()),
            _ => {}
        }
        Ok(())
    }
}
