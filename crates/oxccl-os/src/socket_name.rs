//! The names of Unix sockets. They are abstract, unless containers with networks of their own are to reach them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::{keep_from_children, while_trying};

const FOLDER: &str = "/tmp";
/// A younger file may be that of a socket which is about to listen.
const STALE_AGE: Duration = Duration::from_secs(60);

static USES_FILES: AtomicBool = AtomicBool::new(false);

/// Makes all later names files in `/tmp`, and removes those that ended processes have left there.
pub fn use_files() {
    USES_FILES.store(true, Relaxed);
    let _turn = lock_folder();
    for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        let is_stale = |file: fs::Metadata| {
            file.file_type().is_socket() && file.modified().is_ok_and(|it| it.elapsed().unwrap_or_default() > STALE_AGE)
        };
        let name = entry.file_name().into_string().unwrap_or_default();
        if name.starts_with("oxccl-") && entry.metadata().is_ok_and(is_stale) && is_free(&name) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Keeps another process from binding a name between the test that its file is stale and the file's removal.
fn lock_folder() -> Option<fs::File> {
    fs::File::open(FOLDER).ok().filter(|folder| folder.lock().is_ok())
}

/// On one kernel, it is the same for the processes that share their names.
pub fn scope() -> [u64; 2] {
    let holder = if USES_FILES.load(Relaxed) { FOLDER } else { "/proc/thread-self/ns/net" };
    fs::metadata(holder).map_or([0; 2], |holder| [holder.dev(), holder.ino()])
}

fn file_of(name: &str) -> Option<PathBuf> {
    USES_FILES.load(Relaxed).then(|| Path::new(FOLDER).join(name))
}

pub(crate) fn new_socket(kind: SocketType, name: &str) -> io::Result<(OwnedFd, SocketAddrUnix)> {
    let socket = net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None);
    let address = file_of(name).map_or_else(|| SocketAddrUnix::new_abstract_name(name.as_bytes()), SocketAddrUnix::new);
    Ok((socket.map_err(while_trying("open a Unix socket"))?, address?))
}

/// Whether no socket of datagrams is known to have `name`; if names are files, no socket of any kind.
pub(crate) fn is_free(name: &str) -> bool {
    new_socket(SocketType::DGRAM, name).is_ok_and(|(socket, address)| {
        matches!(net::connect(&socket, &address), Err(Errno::CONNREFUSED | Errno::NOENT))
    })
}

/// A socket that holds a name until it is dropped or its process ends.
pub(crate) struct Named {
    socket: OwnedFd,
    /// With the process that made it, since a forked child must leave it alone.
    file: Option<(PathBuf, u32)>,
}

impl Named {
    /// `None` if the name is taken.
    pub fn bind(kind: SocketType, name: &str) -> io::Result<Option<Self>> {
        let ((socket, address), file) = (new_socket(kind, name)?, file_of(name));
        let _turn = file.as_ref().and_then(|_| lock_folder());
        let mut outcome = net::bind(&socket, &address);
        if outcome == Err(Errno::ADDRINUSE)
            && file.as_ref().is_some_and(|it| is_free(name) && fs::remove_file(it).is_ok())
        {
            outcome = net::bind(&socket, &address);
        }
        match outcome {
            // A forked child would keep the name taken.
            Ok(()) => Ok(Some(Self { socket: keep_from_children(socket), file: file.zip(Some(std::process::id())) })),
            Err(Errno::ADDRINUSE) => Ok(None),
            Err(error) if file.is_some() => Err(while_trying("make a Unix socket in /tmp")(error)),
            Err(error) => Err(while_trying("name an abstract Unix socket")(error)),
        }
    }
}

impl Drop for Named {
    fn drop(&mut self) {
        if let Some((file, _)) = self.file.as_ref().filter(|(_, maker)| *maker == std::process::id()) {
            let _ = fs::remove_file(file);
        }
    }
}

impl AsFd for Named {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
