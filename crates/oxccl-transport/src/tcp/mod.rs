//! Connections over TCP, or over any other stream socket. Data goes straight between the socket and its regions,
//! unless it is encrypted.

mod connection;
mod encrypted;
mod pool;
mod socket;

use std::io;
use std::sync::Arc;

use self::connection::TcpConnection;
use self::encrypted::EncryptedConnection;
use self::pool::Pool;
use crate::{Connection, Memory, NicRoute, Registration, Stream, Transport};

const HOST_ONLY: &str = "sockets reach only host memory";

/// The transport that every host has.
pub struct Tcp(Arc<Pool>);

impl Tcp {
    /// One with up to that many threads for large messages, which start on first need.
    pub fn new(threads: usize) -> Self {
        Self(Arc::new(Pool::new(threads)))
    }
}

impl Transport for Tcp {
    fn open(&self, stream: Stream, _: NicRoute) -> io::Result<Box<dyn Connection>> {
        stream.socket().set_nonblocking(true)?;
        if stream.is_encrypted() {
            return Ok(Box::new(EncryptedConnection::new(stream)));
        }
        Ok(Box::new(TcpConnection::new(stream.into_plain()?, self.0.clone())))
    }

    fn register(&self, _: u64, memory: Memory<'_>) -> io::Result<Registration> {
        match memory {
            Memory::Host(_) => Ok(Box::new(())),
            Memory::Gpu(..) => Err(io::Error::other(HOST_ONLY)),
        }
    }

    fn gpu_obstacle(&self) -> Option<&str> {
        Some(HOST_ONLY)
    }
}
