//! What the two ends of a connection tell each other over their stream.

use std::io::{self, Read};
use std::net::TcpStream;

use rustix::io::Errno;
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};

use super::memory::Offer;
use super::queues::{Address, Remote};
use crate::Error;

/// Every record is padded to this size.
const RECORD_BYTES: usize = 128;
const MAGIC: &[u8] = b"oxcclRC3";

#[derive(Serialize, Deserialize)]
pub enum Record {
    /// The first from each end.
    Hello { address: Address, ring: Remote },
    /// Its queue pair takes writes now.
    Ready,
    /// Asks how to write to the region with this key.
    Ask(u64),
    /// Nothing if the region is reached only through the ring.
    Answer(u64, Option<Offer>),
}

pub fn violation(what: &str) -> Error {
    Error::Broken(crate::decoder::violation(what))
}

pub struct Control {
    pub stream: TcpStream,
    partial: Vec<u8>,
}

impl Control {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        Ok(Self { stream, partial: Vec::new() })
    }

    /// No more than two records are ever unread, so the socket has room.
    pub fn send(&self, record: &Record) -> io::Result<()> {
        let mut bytes = [0; RECORD_BYTES];
        bytes[..MAGIC.len()].copy_from_slice(MAGIC);
        postcard::to_slice(record, &mut bytes[MAGIC.len()..]).expect("every record fits");
        match rustix::net::send(&self.stream, &bytes, SendFlags::NOSIGNAL) {
            // The next read tells of the peer's end.
            Ok(RECORD_BYTES) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Ok(_) => Err(io::ErrorKind::WriteZero.into()),
            Err(error) => Err(error.into()),
        }
    }

    /// The next record, if all of it has come.
    pub fn receive(&mut self) -> Result<Option<Record>, Error> {
        let read = (&self.stream).take((RECORD_BYTES - self.partial.len()) as u64).read_to_end(&mut self.partial);
        match read {
            _ if self.partial.len() == RECORD_BYTES => {
                let bytes = std::mem::take(&mut self.partial);
                let record = bytes.strip_prefix(MAGIC).and_then(|rest| postcard::from_bytes(rest).ok());
                record.map(Some).ok_or_else(|| violation("other data than that of an RDMA connection"))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => Err(Error::Broken(error)),
            _ => Err(Error::Closed),
        }
    }
}
