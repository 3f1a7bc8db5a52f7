//! The system calls that move bytes. Each gives its count, which is zero if it would block.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;

use crate::{Error, Span};

/// Up to this size, a copy costs less than having Linux read a list of vectors.
const JOINED_BYTES: usize = 4 << 10;

pub fn vector(Span { address, bytes }: Span) -> libc::iovec {
    libc::iovec { iov_base: address as *mut _, iov_len: bytes }
}

fn message(vectors: &[libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeros is an empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (vectors.as_ptr().cast_mut(), vectors.len() as _);
    message
}

fn count(result: isize) -> Result<usize, Error> {
    moved(usize::try_from(result).map_err(|_| io::Error::last_os_error()))
}

/// The count of a read or a write that had bytes to move.
pub fn moved(outcome: io::Result<usize>) -> Result<usize, Error> {
    let error = match outcome {
        Ok(0) => return Err(Error::Closed),
        Ok(count) => return Ok(count),
        Err(error) => error,
    };
    match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => Ok(0),
        io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Err(Error::Closed),
        _ => Err(Error::Broken(error)),
    }
}

/// # Safety
/// The vectors must be readable, and not all empty.
pub unsafe fn write(socket: &TcpStream, vectors: &[libc::iovec], more_follows: bool) -> Result<usize, Error> {
    let flags = libc::MSG_NOSIGNAL | if more_follows { libc::MSG_MORE } else { 0 };
    let bytes: usize = vectors.iter().map(|vector| vector.iov_len).sum();
    if bytes > JOINED_BYTES {
        // SAFETY: passed on from the caller.
        return count(unsafe { libc::sendmsg(socket.as_raw_fd(), &message(vectors), flags) });
    }
    let mut joined = std::mem::MaybeUninit::<[u8; JOINED_BYTES]>::uninit();
    // SAFETY: the caller vouches for the vectors, and all of them fit in the copy.
    count(unsafe {
        vectors.iter().fold(joined.as_mut_ptr().cast::<u8>(), |to, from| {
            to.copy_from_nonoverlapping(from.iov_base.cast(), from.iov_len);
            to.add(from.iov_len)
        });
        libc::send(socket.as_raw_fd(), joined.as_ptr().cast(), bytes, flags)
    })
}

/// # Safety
/// The vectors must be writable, and not all empty.
pub unsafe fn read(socket: &TcpStream, vectors: &[libc::iovec]) -> Result<usize, Error> {
    // SAFETY: passed on from the caller.
    count(unsafe {
        match vectors {
            // A poll that finds nothing is on the path of every small message, and this form is the cheaper.
            [one] => libc::recv(socket.as_raw_fd(), one.iov_base, one.iov_len, 0),
            _ => libc::recvmsg(socket.as_raw_fd(), &mut message(vectors), 0),
        }
    })
}

/// Whether the peer's kernel has all that was written. It also sends any acknowledgement that this end has put off,
/// since the peer may be asking the same.
pub fn is_acknowledged(socket: &TcpStream) -> bool {
    // A Unix socket has no such option, and hands its bytes over at once.
    if rustix::net::sockopt::set_tcp_quickack(socket, true).is_err() {
        return true;
    }
    let mut unacknowledged: libc::c_int = 0;
    // SAFETY: this request fills one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
    unacknowledged == 0
}
