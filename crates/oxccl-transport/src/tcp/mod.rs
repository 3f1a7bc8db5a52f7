//! Connections over TCP, or over any other stream socket. Data goes straight between the socket and its regions.

mod connection;
mod pool;
mod socket;

use std::io;
use std::net::TcpStream;
use std::sync::Arc;

use self::connection::TcpConnection;
use self::pool::Pool;
use crate::{Connection, Memory, Registration, Transport};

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
    fn open(&self, stream: TcpStream, _: usize) -> io::Result<Box<dyn Connection>> {
        stream.set_nonblocking(true)?;
        Ok(Box::new(TcpConnection::new(stream, self.0.clone())))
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
