//! TCP sockets that never block, notice a vanished host, and do not outlive their process in a forked child.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};

use oxccl_os::keep_from_children;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::SILENCE;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 4096;
const PROBES: u32 = 4;

/// A rank may need sockets for thousands of peers, and the usual soft limit is 1,024.
pub(crate) fn allow_many() {
    let limit = getrlimit(Resource::Nofile);
    // If it is refused, the limit is met and named when it matters.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

fn new_socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(keep_from_children(net::socket_with(family, SocketType::STREAM, FLAGS, None)?))
}

fn configured(socket: OwnedFd) -> io::Result<TcpStream> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, SILENCE / (PROBES + 1))?;
    sockopt::set_tcp_keepintvl(&socket, SILENCE / (PROBES + 1))?;
    sockopt::set_tcp_keepcnt(&socket, PROBES)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    Ok(socket.into())
}

pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = new_socket(address)?;
    // The last job's connections may still be fading away on a fixed port.
    sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// `None` if nobody is waiting.
pub(crate) fn accept(listener: &TcpListener) -> io::Result<Option<TcpStream>> {
    match net::accept_with(listener, FLAGS) {
        Ok(socket) => Ok(configured(keep_from_children(socket)).ok()),
        Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Starts to connect. The first read tells how it went.
pub(crate) fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = configured(new_socket(address)?)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

/// Makes a socket fit for a transport. The control connection beside it watches the host only until the peer
/// leaves, when the last of its data may be still to come; so this one keeps a slower watch.
pub(crate) fn release(stream: &TcpStream) -> io::Result<()> {
    Ok(sockopt::set_tcp_keepidle(stream, 3 * SILENCE)?)
}

/// Whether the peer's kernel has long ignored what was sent, during which keepalive rests. `TCP_USER_TIMEOUT` would
/// also end a connection to a stopped process whose buffer is full, though its kernel answers every probe.
pub(crate) fn is_ignored(stream: &TcpStream) -> bool {
    let info = state_of(stream);
    info.tcpi_retransmits.max(info.tcpi_probes) >= 3 && u128::from(info.tcpi_last_ack_recv) >= SILENCE.as_millis()
}

/// Whether it is worth trying another path: two timeouts in a row have passed, which take 0.6 s in a cluster.
pub fn is_stuck(stream: &TcpStream) -> bool {
    let info = state_of(stream);
    info.tcpi_retransmits.max(info.tcpi_probes) >= 2
}

fn state_of(stream: &TcpStream) -> libc::tcp_info {
    // SAFETY: all zeros is a valid value, and the pointer and length describe it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let mut len = size_of_val(&info) as libc::socklen_t;
        libc::getsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len);
        info
    }
}

/// Whether the peer's kernel has all that was sent.
pub(crate) fn is_delivered(stream: &TcpStream) -> bool {
    let mut unacknowledged: libc::c_int = 0;
    // SAFETY: this request fills one int.
    unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
    unacknowledged == 0
}

/// Whether an error says that the peer's end was closed, rather than that its host cannot be reached.
pub(crate) fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_watches_its_peer_but_leaves_the_first_word_to_the_control_connection() {
        let listener = listen(([127, 0, 0, 1], 0).into()).unwrap();
        let stream = connect(listener.local_addr().unwrap()).unwrap();
        release(&stream).unwrap();
        assert!(sockopt::socket_keepalive(&stream).unwrap() && sockopt::tcp_keepidle(&stream).unwrap() > 2 * SILENCE);
    }
}
