//! The port channel: puts, gets and signals to any rank, and the one progress thread that carries them out.
//!
//! # Puts
//!
//! A [`Put`] writes to a [`place`] in one of the peer's [`Region`]s, and may then store a 64-bit signal there, with
//! release order. The peer makes no call for it. Puts to one peer on one rail arrive in order, and rails are independent.
//! The rail is taken modulo the transport's number of them, and its connection is made on first use.
//! Where [`Routes`] give it several paths, it moves between them without losing or repeating a signal.
//! A put is *done* once its source may be
//! reused, and done puts arrive if the rank calls [`Proxy::deliver`] before it leaves. A put to a peer that has left is
//! done too, and is dropped; [`Handle::has_ended`] tells of such a peer. A refused put or a broken connection fails the
//! communicator, after which nothing moves and no put becomes done.
//!
//! # From a kernel
//!
//! [`Queue::on_rail`] describes a ring of [`Descriptor`]s and its count of those that are done, both in pinned host
//! memory, and [`Proxy::add_queue`] hands it over. A descriptor has the flags `kPut | kSetsSignal`, a `local` place in
//! one of this rank's registered regions, and the signal's value in `addend`. No driver call is on this path.
//!
//! No signal says that a stream has reached a kernel, so the thread must know when one could come:
//!
//! - [`Proxy::watch_kernels`] gives it a closure that says whether any eager kernel is unfinished.
//! - [`Handle::kernel_enqueued`] wakes it. Call it for each eager kernel, once that closure counts the kernel.
//! - A graph holds a [`Handle::expect_kernels`] for as long as it lives.
//!
//! The thread spins for 2 ms after an enqueue or any work. While a kernel could come it then naps for 50 us at a time,
//! and for 1 ms after an idle second. Otherwise it sleeps.
//!
//! # From a host thread
//!
//! [`Proxy::port`] takes the connections over, so that a call on host memory costs no change of thread. [`Port::put`]
//! only queues, and [`Port::poll`] sends all that is queued for a connection in one system call. Whoever holds the port
//! does all of the thread's work, so it must poll or [`Port::sleep`] in every wait.
//!
//! Traffic on the rails does not wake a sleeping thread. It looks at them every 20 ms, unless a caller has polled since.
//! Users' own puts and gets have a connection of their own, which does wake it.
//!
//! This crate is a part of `oxccl` and has no stable interface of its own.

mod descriptor;
mod engines;
mod failover;
mod gpu;
mod link;
mod memory;
mod message;
mod nvidia_queue;
mod peer;
mod peers;
mod proxy;
mod queue;
mod receiver;
mod refusal;
mod routes;
mod staging;
mod thread;
mod worker;

pub use descriptor::{DESCRIPTOR_WORDS, Descriptor};
pub use gpu::{CopyStream, Gpu, Keep, Pinned, REHEARSAL_BYTES};
pub use memory::Region;
pub use message::{Put, Ticket};
pub use nvidia_queue::{NvidiaRings, NvidiaShape, NvidiaSignals};
pub use oxccl_transport::{OFFSET_BITS, Span, place, split};
pub use proxy::{Port, Proxy};
pub use queue::{Carrier, Queue};
pub use refusal::{Miss, lack_of_queues, peer_of};
pub use routes::Routes;
pub use thread::{Handle, KernelsExpected};
pub use worker::{Monitor, Setup, SignalWait, Task, TaskPort};
