//! The key-value store that torchrun keeps at `MASTER_ADDR`, through which rank 0 says where it is.
//!
//! With the c10d rendezvous, that store may be on any host. It asks nobody for a password, so no secret goes there.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

const GREETING: [u8; 5] = [0, 0xce, 0xf7, 0x85, 0x3c];
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
const DELETE: u8 = 8;

/// The store runs before any rank does.
const TIME_TO_ANSWER: Duration = Duration::from_secs(10);
const LONGEST_HOST: u64 = 255;

/// A connection, for one key.
pub struct Store {
    stream: TcpStream,
    key: Vec<u8>,
    has_announced: bool,
}

fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

impl Store {
    pub fn connect(addresses: &[SocketAddr], key: &str) -> io::Result<Self> {
        let mut attempts = addresses.iter().map(|address| TcpStream::connect_timeout(address, TIME_TO_ANSWER));
        let mut stream = attempts.find_map(Result::ok).ok_or(io::ErrorKind::NotConnected)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIME_TO_ANSWER))?;
        stream.write_all(&GREETING)?;
        Ok(Self { stream, key: counted(key), has_announced: false })
    }

    /// For rank 0: names the address by which it has reached the store, or `master` if that is its own host. The key
    /// goes when this is dropped, so that a job that is restarted on other hosts does not find it.
    pub fn announce(&mut self, master: &str) -> io::Result<String> {
        let (own, store) = (self.stream.local_addr()?.ip(), self.stream.peer_addr()?.ip());
        let host = if own == store || own.is_loopback() { master.into() } else { own.to_string() };
        self.stream.write_all(&[&[SET], &*self.key, &counted(&host)].concat())?;
        self.has_announced = true;
        self.get()
    }

    /// For the other ranks.
    pub fn await_announcement(&mut self, timeout: Duration) -> io::Result<String> {
        self.stream.set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
        self.stream.write_all(&[&[WAIT][..], &1u64.to_le_bytes(), &self.key].concat())?;
        self.stream.read_exact(&mut [0])?;
        self.get()
    }

    fn get(&mut self) -> io::Result<String> {
        let mut len = [0; 8];
        self.stream.write_all(&[&[GET], &*self.key].concat())?;
        self.stream.read_exact(&mut len)?;
        io::read_to_string((&self.stream).take(u64::from_le_bytes(len).min(LONGEST_HOST)))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if self.has_announced && self.stream.write_all(&[&[DELETE], &*self.key].concat()).is_ok() {
            let _ = self.stream.read_exact(&mut [0; 8]);
        }
    }
}
