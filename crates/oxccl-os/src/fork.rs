//! What a forked child must not take over from its parent: sockets, and the right to speak for a rank.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

/// The inode of the socket that each descriptor was last seen to be. It may have been closed since, by a transport too.
static INODES: [AtomicU32; 1 << 18] = [const { AtomicU32::new(0) }; 1 << 18];
static INODES_IN_USE: AtomicUsize = AtomicUsize::new(0);

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Differs between a process and its forked children, once [`in_forked_child`] is their handler. It makes no system
/// call.
#[inline]
pub fn fork_count() -> u32 {
    FORKS.load(Relaxed)
}

/// Keeps `socket` from forked children, in which it would hide the end of this process from its peers.
pub fn keep_from_children<S: AsFd>(socket: S) -> S {
    let number = socket.as_fd().as_raw_fd() as usize;
    if let (Some(inode), Ok(stat)) = (INODES.get(number), rustix::fs::fstat(&socket)) {
        inode.store(stat.st_ino as u32, Relaxed);
        INODES_IN_USE.fetch_max(number + 1, Relaxed);
    }
    socket
}

/// Counts the fork, and puts a blank socket in the place of each that is kept from children, so that the numbers stay
/// valid for the values that own them.
pub fn in_forked_child() {
    FORKS.fetch_add(1, Relaxed);
    for (number, inode) in (0..).zip(&INODES[..INODES_IN_USE.swap(0, Relaxed)]) {
        let inode = inode.swap(0, Relaxed);
        // SAFETY: plain system calls, which are allowed after a fork, on a descriptor that is checked to be ours.
        unsafe {
            let mut stat: libc::stat = std::mem::zeroed();
            let is_socket =
                inode != 0 && libc::fstat(number, &mut stat) == 0 && stat.st_mode & libc::S_IFMT == libc::S_IFSOCK;
            if is_socket && stat.st_ino as u32 == inode {
                let blank = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM, 0);
                libc::dup3(blank, number, libc::O_CLOEXEC);
                libc::close(blank);
            }
        }
    }
}
