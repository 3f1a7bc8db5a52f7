//! Turns a stream of bytes, in which each message is its header and then its data, into calls of a [`Target`].

use std::io;

use crate::{Error, Header, Room, Span, Target};

pub const HEADER_BYTES: usize = size_of::<Header>();

/// The error for a peer that does not keep to the protocol.
pub fn violation(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("the peer sent {what}"))
}

#[derive(Default)]
pub struct Decoder {
    header: Header,
    header_done: usize,
    data_done: u64,
    /// Whether the target has last said that the message must wait.
    pub is_held: bool,
}

impl Decoder {
    /// Where the next bytes go, if they are data and the target is ready for them.
    pub fn room(&mut self, target: &mut dyn Target) -> Result<Option<Room>, Error> {
        if self.header_done < HEADER_BYTES {
            return Ok(None);
        }
        let room = target.room(&self.header, self.data_done).map_err(Error::Refused)?;
        let left = (self.header.bytes - self.data_done) as usize;
        self.is_held = room.is_none();
        Ok(room.map(|room| Room { span: Span { bytes: room.span.bytes.min(left), ..room.span }, ..room }))
    }

    /// Counts bytes that have been written to the last [`Self::room`].
    pub fn advance(&mut self, bytes: usize, target: &mut dyn Target) -> Result<(), Error> {
        self.data_done += bytes as u64;
        target.landed(&self.header, self.data_done).map_err(Error::Refused)?;
        if self.data_done == self.header.bytes {
            (self.header_done, self.data_done) = (0, 0);
        }
        Ok(())
    }

    /// Takes all of `bytes`, unless a message must wait. Gives how many it took, and whether anything happened.
    pub fn feed(&mut self, bytes: &[u8], target: &mut dyn Target) -> Result<(usize, bool), Error> {
        let (mut rest, mut has_landed) = (bytes, false);
        loop {
            let count = rest.len().min(HEADER_BYTES - self.header_done);
            bytemuck::bytes_of_mut(&mut self.header)[self.header_done..][..count].copy_from_slice(&rest[..count]);
            (self.header_done, rest) = (self.header_done + count, &rest[count..]);
            let Some(Room { span, .. }) = self.room(target)?.filter(|room| room.span.bytes == 0 || !rest.is_empty())
            else {
                return Ok((bytes.len() - rest.len(), has_landed || rest.len() < bytes.len()));
            };
            let count = rest.len().min(span.bytes);
            if count > 0 {
                // SAFETY: the target vouches for the room.
                unsafe { (span.address as *mut u8).copy_from_nonoverlapping(rest.as_ptr(), count) };
            }
            self.advance(count, target)?;
            (rest, has_landed) = (&rest[count..], true);
        }
    }
}
