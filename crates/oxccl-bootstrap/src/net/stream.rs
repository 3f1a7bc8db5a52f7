//! A socket, with TLS on it if the process has a key.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::{SendAncillaryBuffer, SendFlags};

use super::encryption::Key;
use super::socket;

/// A stream of bytes to another rank. What is written to an encrypted one may wait in it until a flush succeeds.
pub struct Stream {
    socket: TcpStream,
    tls: Option<Box<rustls::Connection>>,
}

/// Writes without `SIGPIPE`, which the program may not expect.
struct Quiet<'a>(&'a TcpStream);

impl Write for Quiet<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let send = || rustix::net::sendmsg(self.0, slices, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL);
        Ok(rustix::io::retry_on_intr(send)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl From<TcpStream> for Stream {
    fn from(socket: TcpStream) -> Self {
        Self { socket, tls: None }
    }
}

impl Stream {
    /// Starts TLS. The handshake goes on within the reads and writes that follow.
    pub(crate) fn encrypt(&mut self, key: &Key, is_caller: bool) -> io::Result<()> {
        key.session(is_caller).map(|session| self.tls = Some(session.into()))
    }

    /// For its options and addresses.
    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// Whether it has TLS.
    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// The socket, for a transport that sends in the clear. It is refused if the stream is encrypted.
    pub fn into_plain(self) -> io::Result<TcpStream> {
        if self.is_encrypted() { Err(io::Error::other("this transport cannot encrypt")) } else { Ok(self.socket) }
    }

    /// Whether it holds bytes that the socket has yet to take.
    pub fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Whether a read may give bytes although the socket is not readable.
    pub fn has_unread(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| !tls.is_handshaking() && !tls.wants_read())
    }

    /// Whether the peer's kernel has stopped acknowledging what is sent.
    pub fn is_stuck(&self) -> bool {
        socket::is_stuck(&self.socket)
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Read for Stream {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        loop {
            let Some(tls) = &mut self.tls else { return self.socket.read(room) };
            match tls.reader().read(room) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // Messages carry their lengths and ranks say goodbye, so TLS need not mark the end.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(0),
                read => return read,
            }
            tls.read_tls(&mut self.socket)?;
            let processed = tls.process_new_packets();
            // The handshake's next message, or an alert. A read will meet any error again.
            let _ = self.flush();
            processed.map_err(|error| match error {
                rustls::Error::General(cause) => io::Error::new(ErrorKind::InvalidData, cause),
                error => io::Error::new(ErrorKind::InvalidData, format!("TLS failed: {error}")),
            })?;
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush()?;
        let Some(tls) = &mut self.tls else { return Quiet(&self.socket).write_vectored(slices) };
        match tls.writer().write_vectored(slices)? {
            0 if slices.iter().any(|slice| !slice.is_empty()) => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut Quiet(&self.socket))?;
        }
        Ok(())
    }
}
