//! A connection over four of a plugin's: how it opens, sleeps and ends.

use std::io::{self, Read};
use std::mem::ManuallyDrop;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_os::{Alarm, while_trying};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::SendFlags;
use rustix::process::{Pid, getpid};

use super::abi::{Address, Device, Function};
use super::channel::{Channel, Context};
use super::receiver::Receiver;
use super::sender::Sender;
use crate::decoder::violation;
use crate::{Connection, Error, Header, Progress, Target};

const MAGIC: &[u8] = b"oxcclNP1";
const HELLO_BYTES: usize = MAGIC.len() + 2 * size_of::<Address>();
/// The stream and the plugin take different paths, so the first word of an end waits this long for the other's.
const GRACE: Duration = Duration::from_millis(100);
/// A plugin has nothing to sleep on, so it is polled after an eighth of the time for which it has been idle, within these.
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];
/// Most calls use few of a rank's connections, and each look at one may be a system call. So one that has had nothing to
/// do for so many polls is looked at only once in a period, unless the thread has slept.
const WARM_POLLS: u32 = 1 << 10;
const COLD_PERIOD: u32 = 16;

/// Each array has the channel for cells, and then that for data.
struct Opening {
    senders: [Option<Channel>; 2],
    receivers: [Option<Channel>; 2],
    listeners: [Channel; 2],
    /// The peer's.
    addresses: Option<[Address; 2]>,
    queued: Vec<(Header, usize)>,
}

enum Stage {
    Opening(Box<Opening>),
    Open(Box<(Sender, Receiver)>),
}

pub struct PluginConnection {
    /// A forked child leaves it alone.
    stage: ManuallyDrop<Stage>,
    maker: Pid,
    device: Device,
    stream: TcpStream,
    hello: Vec<u8>,
    is_finishing: bool,
    /// When the stream ended, and the plugin's first error, after which it is not called again.
    closed_at: Option<Instant>,
    error: Option<(io::Error, Instant)>,
    idle_since: Option<Instant>,
    idle_polls: u32,
    /// Set while it is cold.
    looked_at: Option<Instant>,
}

// SAFETY: a plugin's objects may be used by one thread after another.
unsafe impl Send for PluginConnection {}

impl Opening {
    /// Says whether all four are connected. Each call moves all of them, since each waits for one of the peer's.
    fn advance(&mut self, device: &Device) -> io::Result<bool> {
        for (index, listener) in self.listeners.iter().enumerate() {
            let (table, context) = (listener.table(), &listener.context);
            // SAFETY: the addresses are boxed, the listener is open, and each new object is paired with its closer.
            unsafe {
                if let (None, Some(addresses)) = (&self.senders[index], &mut self.addresses) {
                    let object = table.connect(device, &mut addresses[index])?;
                    self.senders[index] = object.map(|it| Channel::new(context, device, it, Function::CloseSend));
                }
                if self.receivers[index].is_none() {
                    let object = table.accept(listener.object)?;
                    self.receivers[index] = object.map(|it| Channel::new(context, device, it, Function::CloseRecv));
                }
            }
        }
        Ok(self.senders.iter().chain(&self.receivers).all(Option::is_some))
    }
}

impl PluginConnection {
    pub fn open(context: &Arc<Context>, device: &Device, stream: TcpStream) -> io::Result<Self> {
        let mut hello = MAGIC.to_vec();
        let mut listen = || {
            let mut address = Address::default();
            let object = context.plugin.table.listen(device, &mut address)?;
            hello.extend(bytemuck::bytes_of(&address));
            // SAFETY: it is a new listener.
            io::Result::Ok(unsafe { Channel::new(context, device, object, Function::CloseListen) })
        };
        let (listeners, [senders, receivers]) = ([listen()?, listen()?], Default::default());
        stream.set_nonblocking(true)?;
        // A new socket has the room, and the next read tells of the peer's end.
        match rustix::net::send(&stream, &hello, SendFlags::NOSIGNAL) {
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(error) => return Err(error.into()),
        }
        let opening = Opening { senders, receivers, listeners, addresses: None, queued: Vec::new() };
        Ok(Self {
            stage: ManuallyDrop::new(Stage::Opening(opening.into())),
            maker: getpid(),
            device: device.clone(),
            stream,
            hello: Vec::new(),
            is_finishing: false,
            closed_at: None,
            error: None,
            idle_since: None,
            idle_polls: 0,
            looked_at: None,
        })
    }

    fn read_stream(&mut self) -> io::Result<()> {
        let read = (&self.stream).take((HELLO_BYTES + 1 - self.hello.len()) as u64).read_to_end(&mut self.hello);
        if self.hello.len() > HELLO_BYTES || !self.hello.iter().zip(MAGIC).all(|(found, expected)| found == expected) {
            return Err(violation("other data than that of a plugin's connection"));
        }
        if let (Stage::Opening(opening), HELLO_BYTES) = (&mut *self.stage, self.hello.len()) {
            opening.addresses.get_or_insert_with(|| bytemuck::pod_read_unaligned(&self.hello[MAGIC.len()..]));
        }
        match read {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) if error.kind() != io::ErrorKind::ConnectionReset => return Err(error),
            _ => self.closed_at = Some(Instant::now()),
        }
        Ok(())
    }

    /// Counts a poll, and says whether it is to call the plugin.
    fn is_due(&mut self) -> bool {
        self.idle_polls = self.idle_polls.wrapping_add(1);
        let now = (self.idle_polls > WARM_POLLS).then(Instant::now);
        let is_fresh = now.zip(self.looked_at).is_some_and(|(now, last)| now - last < NAPS[0]);
        let is_due = !is_fresh || self.idle_polls.is_multiple_of(COLD_PERIOD);
        if is_due {
            self.looked_at = now;
        }
        is_due
    }

    /// Calls the plugin, and says whether anything moved.
    fn advance(&mut self) -> io::Result<bool> {
        let opening = match &mut *self.stage {
            Stage::Opening(opening) => opening,
            Stage::Open(halves) => {
                let (sender, receiver) = &mut **halves;
                if self.is_finishing || receiver.has_heard_farewell() {
                    sender.finish();
                }
                // What a peer sent before its end is still wanted, and an error of a send would cut that short.
                let has_sent = self.closed_at.is_none() && sender.advance()?;
                return Ok(receiver.advance()? | has_sent);
            }
        };
        if self.closed_at.is_some() || !opening.advance(&self.device)? {
            return Ok(false);
        }
        let taken =
            |channels: &mut [Option<Channel>; 2]| std::mem::take(channels).map(|it| it.expect("it is connected"));
        let (mut sender, receiver) =
            (Sender::new(taken(&mut opening.senders)), Receiver::new(taken(&mut opening.receivers)));
        opening.queued.drain(..).for_each(|(header, source)| sender.push(header, source));
        *self.stage = Stage::Open((sender, receiver).into());
        Ok(true)
    }
}

impl Connection for PluginConnection {
    unsafe fn send(&mut self, header: Header, source: usize) {
        self.idle_polls = 0;
        match &mut *self.stage {
            Stage::Opening(opening) => opening.queued.push((header, source)),
            Stage::Open(halves) => halves.0.push(header, source),
        }
    }

    fn poll(&mut self, target: &mut dyn Target, may_be_readable: bool) -> Result<Progress, Error> {
        if !(self.is_due() || may_be_readable)
            && let Stage::Open(halves) = &*self.stage
        {
            return Ok(Progress { sent: halves.0.sent(), has_moved: false, is_idle: false });
        }
        // This is read before the last look at the plugin, since the thread may be held up at any point.
        let ended_at = self.closed_at.or(self.error.as_ref().map(|(_, since)| *since));
        let is_over = ended_at.is_some_and(|since| since.elapsed() >= GRACE);
        if self.closed_at.is_none() && (may_be_readable || self.error.is_some()) {
            self.read_stream().map_err(Error::Broken)?;
        }
        let mut has_moved = self.error.is_none()
            && self.advance().map_err(|error| self.error = Some((error, Instant::now()))).unwrap_or(false);
        let (mut sent, mut is_held) = (0, false);
        if let Stage::Open(halves) = &mut *self.stage {
            has_moved |= halves.1.deliver(target)?;
            (sent, is_held) = (halves.0.sent(), halves.1.is_held());
        }
        if has_moved {
            (self.idle_since, self.idle_polls) = (None, 0);
        }
        // After an orderly end, nothing can be on its way.
        let is_over = is_over || self.closed_at.is_some() && self.is_delivered();
        if !is_over || has_moved || is_held {
            return Ok(Progress { sent, has_moved, is_idle: false });
        }
        // A peer that closes makes requests fail too, so that explains any.
        match self.error.take().filter(|_| self.closed_at.is_none()) {
            Some((error, _)) => {
                Err(Error::Broken(while_trying(&format!("reach the peer from {}", self.device.name))(error)))
            }
            None => Err(Error::Closed),
        }
    }

    fn alarms(&mut self, add: &mut dyn FnMut(Alarm<'_>)) {
        self.idle_since.get_or_insert_with(Instant::now);
        if self.closed_at.is_none() {
            add((self.stream.as_fd(), PollFlags::IN));
        }
    }

    fn longest_sleep(&self) -> Option<Duration> {
        Some(self.idle_since.map_or(NAPS[0], |since| (since.elapsed() / 8).clamp(NAPS[0], NAPS[1])))
    }

    fn finish(&mut self) {
        self.is_finishing = true;
    }

    fn is_delivered(&self) -> bool {
        matches!(&*self.stage, Stage::Open(halves) if halves.0.has_finished() && halves.1.has_finished())
    }
}

impl Drop for PluginConnection {
    fn drop(&mut self) {
        if getpid() == self.maker {
            // First, so that the peer can tell the errors that follow from those of a failed path.
            let _ = self.stream.shutdown(Shutdown::Write);
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.stage) };
        }
    }
}
