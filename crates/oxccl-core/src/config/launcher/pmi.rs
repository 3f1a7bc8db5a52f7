//! Hydra's PMI-1 socket, through which MPICH's mpirun passes values between a job's ranks.
//!
//! An MPI library in this process uses the same socket, before or after. So nothing is read beyond an answer, and
//! the session ends only with the process.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;

use libloading::os::unix::Library;
use rustix::io::retry_on_intr;
use rustix::net::{SendFlags, send, sockopt};
use rustix::process::Pid;

const KEY: &str = "oxccl-secret";

/// The socket in `PMI_FD`, and the process at its other end.
pub fn proxy() -> Option<(BorrowedFd<'static>, Pid)> {
    let number = std::env::var("PMI_FD").ok()?.parse().ok().filter(|&number| number >= 0)?;
    // SAFETY: the number is not negative, and a descriptor that is not open only gives an error.
    let socket = unsafe { BorrowedFd::borrow_raw(number) };
    Some((socket, sockopt::socket_peercred(socket).ok()?.pid))
}

/// After `MPI_Finalize`, or in a rank's child, the number may be another socket's.
fn open_socket() -> Option<BorrowedFd<'static>> {
    let (socket, pid) = proxy()?;
    let name = std::fs::read_to_string(format!("/proc/{}/comm", pid.as_raw_nonzero())).ok()?;
    (name.contains("hydra") || name.starts_with("mpi")).then_some(socket)
}

/// Hydra kills the job if a rank that has spoken ends without this. After a failure, that is what MPI relies on.
extern "C" fn finalize(status: c_int, pid: *mut c_void) {
    if let Some(socket) = open_socket().filter(|_| status == 0 && pid.addr() == std::process::id() as usize) {
        let _ = ask(socket, "finalize", "cmd");
    }
}

/// Sees to it that the session is ended, and says whether it could.
fn finalize_at_exit() -> bool {
    type Initialized = unsafe extern "C" fn(*mut c_int) -> c_int;
    type OnExit = unsafe extern "C" fn(extern "C" fn(c_int, *mut c_void), *mut c_void) -> c_int;
    let (mut has_mpi, pid) = (0, std::ptr::without_provenance_mut(std::process::id() as usize));
    // SAFETY: nothing is loaded. The types are those of MPI and of glibc, and other C libraries lack `on_exit`.
    unsafe {
        // An MPI that has started ends the session itself. One that starts later does so before this handler runs.
        let mpi = Library::open(Some("libmpi.so.12"), libc::RTLD_NOLOAD | libc::RTLD_LAZY)
            .unwrap_or_else(|_| Library::this());
        let _ = mpi.get::<Initialized>("MPI_Initialized").map(|initialized| initialized(&mut has_mpi));
        has_mpi != 0 || Library::this().get::<OnExit>("on_exit").is_ok_and(|on_exit| on_exit(finalize, pid) == 0)
    }
}

/// With all ranks: the value that rank 0 gives as `own`. None if there is no socket to use.
pub fn share(own: Option<String>) -> Result<Option<String>, String> {
    let Some(socket) = open_socket().filter(|_| finalize_at_exit()) else { return Ok(None) };
    let space = ask(socket, "get_my_kvsname", "kvsname")?;
    own.map(|value| ask(socket, &format!("put kvsname={space} key={KEY} value={value}"), "cmd")).transpose()?;
    ask(socket, "barrier_in", "cmd")?;
    ask(socket, &format!("get kvsname={space} key={KEY}"), "value").map(Some)
}

/// Sends a command, and gives one field of its answer.
fn ask(socket: BorrowedFd<'_>, command: &str, wanted: &str) -> Result<String, String> {
    // The rest of a command may be the secret.
    let failed =
        |why: &dyn std::fmt::Display| format!("PMI's {} failed: {why}", command.split(' ').next().unwrap_or(""));
    let line = format!("cmd={command}\n");
    retry_on_intr(|| send(socket, line.as_bytes(), SendFlags::NOSIGNAL)).map_err(|error| failed(&error))?;
    let (mut answer, mut byte) = (String::new(), [0]);
    while byte != *b"\n" {
        match retry_on_intr(|| rustix::io::read(socket, &mut byte)).map_err(|error| failed(&error))? {
            0 => return Err(failed(&"the launcher has hung up")),
            _ => answer.push(byte[0].into()),
        }
    }
    let field = |name| answer.split_whitespace().find_map(|field| field.strip_prefix(name)?.strip_prefix('='));
    let value = field(wanted).filter(|_| field("rc").is_none_or(|code| code == "0"));
    value.map(Into::into).ok_or_else(|| failed(&answer.trim()))
}
