//! A connection over a queue pair: how it opens, receives, sleeps and ends.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_os::{Alarm, while_trying};
use rustix::event::PollFlags;

use super::abi::Completion;
use super::control::{Control, Record, violation};
use super::memory::Nic;
use super::queues::{Address, CONNECT_PAUSE, CONNECT_RETRIES, NOTICE};
use super::sender::{CREDITS, RING_BYTES, Sender};
use crate::decoder::Decoder;
use crate::{Connection, Error, Header, Progress, Target};

/// The stream and the NIC take different paths, so the first word of an end waits this long for what it overtook.
const GRACE: Duration = Duration::from_millis(20);
/// A path counts as stuck after so many looks without a completion, which is long before the NIC gives up by default.
const PATIENT_LOOKS: u32 = 30;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    AwaitsHello,
    /// With the peer's address, the count of timeouts, and the time of the next attempt.
    Connects(Address, u32, Instant),
    AwaitsReady,
    Open,
}

pub struct VerbsConnection {
    sender: Sender,
    control: Control,
    stage: Stage,
    decoder: Decoder,
    /// Counts of the bytes that have come into the ring, been taken out, and been given back to the peer.
    arrived: u64,
    consumed: u64,
    credited: u64,
    unseen: u64,
    /// The count of completions at the last look, and how many looks in a row have found it so.
    looked: (u64, u32),
    /// Why the peer is out of reach, and since when.
    end: Option<(Error, Instant)>,
}

impl VerbsConnection {
    pub fn open(nic: Arc<Nic>, stream: TcpStream) -> io::Result<Self> {
        let (sender, control) = (Sender::new(nic)?, Control::new(stream)?);
        control.send(&Record::Hello { address: sender.pair.address, ring: sender.keys.remote(sender.pages.at(0)) })?;
        let (stage, decoder) = (Stage::AwaitsHello, Decoder::default());
        Ok(Self {
            sender,
            control,
            stage,
            decoder,
            arrived: 0,
            consumed: 0,
            credited: 0,
            unseen: 0,
            looked: (0, 0),
            end: None,
        })
    }

    /// Keeps the first cause, since later errors only say that the queue pair has stopped. But a peer that closes makes
    /// requests fail too, so that explains any.
    fn lose_peer(&mut self, cause: Error) {
        match &mut self.end {
            Some((first, _)) if matches!(cause, Error::Closed) => *first = cause,
            Some(_) => {}
            None => {
                // Nothing may arrive uncounted, after the last look for completions.
                self.sender.pair.stop();
                self.end = Some((cause, Instant::now()));
            }
        }
    }

    fn hear(&mut self, record: Record) -> Result<(), Error> {
        let Self { sender, control, stage, .. } = self;
        match (record, *stage) {
            (Record::Hello { address, ring }, Stage::AwaitsHello) => {
                (sender.peer_ring, *stage) = (ring, Stage::Connects(address, 0, Instant::now()));
            }
            (Record::Ready, Stage::AwaitsReady) => *stage = Stage::Open,
            (Record::Ask(key), Stage::Open) => {
                control.send(&Record::Answer(key, sender.nic.offer(key))).map_err(Error::Broken)?;
            }
            (Record::Answer(key, region), _) if sender.asked == Some(key) => {
                sender.regions.insert(key, region);
                sender.asked = None;
            }
            _ => return Err(violation("a record out of turn")),
        }
        Ok(())
    }

    /// Makes the next attempt to connect if it is due, and says whether more are needed.
    fn connect(&mut self) -> io::Result<bool> {
        let Stage::Connects(address, timeouts, due) = self.stage else { return Ok(false) };
        if Instant::now() < due {
            return Ok(true);
        }
        match self.sender.pair.try_to_connect(&self.sender.nic.port, &address) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut && timeouts < CONNECT_RETRIES => {
                self.stage = Stage::Connects(address, timeouts + 1, Instant::now() + CONNECT_PAUSE * (timeouts + 1));
                Ok(true)
            }
            connected => {
                self.stage = Stage::AwaitsReady;
                connected.and_then(|()| self.control.send(&Record::Ready)).map(|()| false)
            }
        }
    }

    fn is_connecting(&self) -> bool {
        matches!(self.stage, Stage::Connects(..)) && self.end.is_none()
    }

    fn read_stream(&mut self) -> Result<bool, Error> {
        let mut has_heard = false;
        loop {
            if self.end.is_none() && self.connect().map_err(Error::Broken)? {
                return Ok(has_heard);
            }
            match self.control.receive() {
                Ok(Some(record)) => has_heard = self.hear(record).map(|()| true)?,
                Ok(None) => return Ok(has_heard),
                Err(error) => return Err(error),
            }
        }
    }

    fn take_notice(&mut self, immediate: u32) -> Result<(), Error> {
        if let Some(Err(error)) = self.end.is_none().then(|| self.sender.pair.await_notice()) {
            self.lose_peer(Error::Broken(error));
        }
        if immediate & CREDITS != 0 {
            return self.sender.take_credits(immediate - CREDITS);
        }
        self.unseen += u64::from(immediate == 0);
        self.arrived += u64::from(immediate);
        if self.arrived - self.consumed > RING_BYTES as u64 {
            Err(violation("more than the ring holds"))
        } else {
            Ok(())
        }
    }

    fn reap(&mut self) -> Result<bool, Error> {
        let mut room = [Completion::default(); 32];
        let taken = self.sender.completions.take(&mut room).map_err(Error::Broken)?;
        for completion in taken {
            match self.sender.completions.outcome(completion) {
                Err(error) => {
                    let action = format!("reach the peer from {}", self.sender.nic.port);
                    self.lose_peer(Error::Broken(while_trying(&action)(error)));
                }
                Ok(()) if completion.wr_id == NOTICE => self.take_notice(u32::from_be(completion.imm_data))?,
                Ok(()) => self.sender.complete(),
            }
        }
        Ok(!taken.is_empty())
    }

    fn read_ring(&mut self, target: &mut dyn Target) -> Result<bool, Error> {
        if self.arrived == self.consumed && !self.decoder.is_held {
            return Ok(false);
        }
        let offset = (self.consumed % RING_BYTES as u64) as usize;
        let bytes = ((self.arrived - self.consumed) as usize).min(RING_BYTES - offset);
        // SAFETY: they are in the ring, and the peer has no credit to write them again.
        let unread = unsafe { std::slice::from_raw_parts(self.sender.pages.at(offset) as *const u8, bytes) };
        let (taken, has_moved) = self.decoder.feed(unread, target)?;
        self.consumed += taken as u64;
        // Credits also tell the peer that its direct writes would pass nothing, so they wait for a held message.
        if !self.decoder.is_held {
            self.sender.owed += (self.consumed - std::mem::replace(&mut self.credited, self.consumed)) as usize;
        }
        Ok(has_moved)
    }
}

impl Connection for VerbsConnection {
    unsafe fn send(&mut self, header: Header, source: usize) {
        self.sender.push(header, source);
    }

    fn poll(&mut self, target: &mut dyn Target, may_be_readable: bool) -> Result<Progress, Error> {
        let had_ended = self.end.is_some();
        // This is read before the last look for completions, since the thread may be held up at any point.
        let is_over = self.end.as_ref().is_some_and(|(_, since)| since.elapsed() >= GRACE);
        let may_have_news = may_be_readable || self.end.is_some() || self.is_connecting();
        let mut has_moved = may_have_news && self.read_stream().map_err(|error| self.lose_peer(error)).unwrap_or(false);
        has_moved |= self.reap()? | self.read_ring(target)?;
        if self.stage == Stage::Open && self.end.is_none() {
            match self.sender.advance(&self.control) {
                Ok(has_posted) => has_moved |= has_posted,
                Err(error) => self.lose_peer(Error::Broken(error)),
            }
        }
        match self.end.take_if(|_| is_over && !has_moved && !self.decoder.is_held) {
            Some((cause, _)) => Err(cause),
            None => {
                // A new end changes what there is to sleep on.
                let has_moved = has_moved || had_ended != self.end.is_some();
                Ok(Progress { sent: self.sender.sent, has_moved, is_idle: false })
            }
        }
    }

    fn alarms(&mut self, add: &mut dyn FnMut(Alarm<'_>)) {
        if let Err(error) = self.sender.completions.arm() {
            self.lose_peer(Error::Broken(error));
        }
        add((self.sender.completions.descriptor(), PollFlags::IN));
        if self.longest_sleep().is_none() {
            add((self.control.stream.as_fd(), PollFlags::IN));
        }
    }

    fn longest_sleep(&self) -> Option<Duration> {
        (self.end.is_some() || self.is_connecting()).then_some(GRACE / 4)
    }

    fn is_stuck(&mut self) -> bool {
        let is_waiting = self.sender.awaits_completions() || self.is_connecting();
        let is_still = is_waiting && self.looked.0 == self.sender.completed;
        self.looked = (self.sender.completed, if is_still { self.looked.1.saturating_add(1) } else { 0 });
        self.looked.1 >= PATIENT_LOOKS || oxccl_bootstrap::is_stuck(&self.control.stream)
    }

    fn halt(&mut self) -> bool {
        self.lose_peer(Error::Closed);
        true
    }

    fn unseen(&self) -> u64 {
        self.unseen
    }

    fn is_delivered(&self) -> bool {
        true
    }
}

impl Drop for VerbsConnection {
    fn drop(&mut self) {
        // A forked child may hold the stream open, but must not end it.
        if !self.sender.completions.is_inherited() {
            let _ = self.control.stream.shutdown(Shutdown::Write);
        }
    }
}
