//! Non-blocking Unix sockets that carry whole packets, each with at most one descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};

use crate::socket_name::{Named, is_free, new_socket};
use crate::while_trying;

/// Holds the longest failure. Longer packets are cut, and then fail their signature.
const MAX_PACKET: usize = 8192;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 256;

/// Holds a name until it is dropped or its process ends. Unlike a pid, it means the same in every container of a host.
pub struct Presence {
    _socket: Named,
}

impl Presence {
    /// Takes `name`, which must be free.
    pub fn new(name: &str) -> io::Result<Self> {
        Ok(Self { _socket: Named::bind(SocketType::DGRAM, name)?.ok_or(io::ErrorKind::AddrInUse)? })
    }

    /// Whether `name` is known to be free.
    pub fn is_gone(name: &str) -> bool {
        is_free(name)
    }
}

/// A socket that listens on a name.
pub struct Listener(Named);

impl Listener {
    /// `None` if the name is taken.
    pub fn bind(name: &str) -> io::Result<Option<Self>> {
        let Some(socket) = Named::bind(SocketType::SEQPACKET, name)? else { return Ok(None) };
        net::listen(&socket, BACKLOG).map_err(while_trying("listen on a Unix socket"))?;
        Ok(Some(Self(socket)))
    }

    /// `None` if nobody is waiting.
    pub fn accept(&self) -> io::Result<Option<Connection>> {
        match retry_on_intr(|| net::accept_with(&self.0, FLAGS)) {
            Ok(socket) => Ok(Some(Connection(socket))),
            Err(Errno::AGAIN | Errno::CONNABORTED) => Ok(None),
            Err(error) => Err(while_trying("accept a connection")(error)),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // A child between fork and exec keeps the socket open, and it must not collect callers meanwhile.
        let _ = net::shutdown(&self.0, net::Shutdown::Both);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What a look at a connection finds.
pub enum Received {
    /// A whole packet, and the descriptor that came with it.
    Packet(Vec<u8>, Option<OwnedFd>),
    /// The peer has sent nothing more.
    NothingYet,
    /// The peer has gone.
    Closed,
}

/// One end of a connection.
pub struct Connection(OwnedFd);

impl Connection {
    /// `None` if nobody listens there, or the queue is full.
    pub fn connect(name: &str) -> io::Result<Option<Self>> {
        let (socket, address) = new_socket(SocketType::SEQPACKET, name)?;
        match net::connect(&socket, &address) {
            Ok(()) => Ok(Some(Self(socket))),
            Err(Errno::CONNREFUSED | Errno::CONNRESET | Errno::NOENT | Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(error) => Err(while_trying("connect to a Unix socket")(error)),
        }
    }

    /// Whether the peer runs as this process's user.
    pub fn is_same_user(&self) -> io::Result<bool> {
        // Not through rustix, whose type cannot hold the pid 0 of a peer in another pid namespace.
        let mut peer = libc::ucred { pid: 0, uid: libc::uid_t::MAX, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        // SAFETY: the pointer and length describe `peer`, which is the type that this option fills.
        let code = unsafe {
            libc::getsockopt(self.0.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
        };
        if code != 0 {
            return Err(while_trying("read a peer's credentials")(io::Error::last_os_error()));
        }
        Ok(peer.uid == rustix::process::geteuid().as_raw())
    }

    /// A peer that has gone is no error here: the next `receive` says so. No exchange is long enough to fill a socket.
    pub fn send(&self, packet: &[u8], descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        match retry_on_intr(|| net::sendmsg(&self.0, &[IoSlice::new(packet)], &mut control, SendFlags::NOSIGNAL)) {
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET | Errno::CONNREFUSED | Errno::NOTCONN) => Ok(()),
            Err(error) => Err(while_trying("send to another rank")(error)),
        }
    }

    /// Takes the next packet, if one has come.
    pub fn receive(&self) -> io::Result<Received> {
        let mut packet = [0; MAX_PACKET];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let receive =
            || net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut packet)], &mut control, RecvFlags::CMSG_CLOEXEC);
        match retry_on_intr(receive) {
            Ok(message) if message.bytes == 0 => Ok(Received::Closed),
            Ok(message) if message.flags.contains(ReturnFlags::CTRUNC) => Err(no_descriptor()),
            Ok(message) => {
                let descriptor = control.drain().find_map(|item| match item {
                    RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
                    _ => None,
                });
                Ok(Received::Packet(packet[..message.bytes].to_vec(), descriptor))
            }
            Err(Errno::AGAIN) => Ok(Received::NothingYet),
            Err(Errno::CONNRESET) => Ok(Received::Closed),
            Err(error) => Err(while_trying("receive from another rank")(error)),
        }
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The kernel drops a descriptor that the receiver has no room for.
pub fn no_descriptor() -> io::Error {
    io::Error::other("cannot receive a descriptor from another rank: too many open files (see `ulimit -n`)")
}

/// Sleeps until one of `sockets` has news, a signal comes or `limit` passes, and says which have news.
pub fn wait_for_news<'a>(sockets: impl IntoIterator<Item = BorrowedFd<'a>>, limit: Duration) -> io::Result<Vec<bool>> {
    let mut polled: Vec<_> = sockets.into_iter().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    match poll(&mut polled, Some(&Timespec::try_from(limit).map_err(io::Error::other)?)) {
        Ok(_) | Err(Errno::INTR) => Ok(polled.iter().map(|socket| !socket.revents().is_empty()).collect()),
        Err(error) => Err(while_trying("wait for other ranks")(error)),
    }
}
