//! Matches tagged messages with receives, on threads that never take the GIL.
//!
//! Each direction between two ranks has a communicator and a thread, made on first use, so that no message waits behind
//! an unrelated one. A message goes as a header with its tag and size, and then its bytes.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxccl_core::raw::{self, Batch, Call, Collective, DataType, Request};
use oxccl_core::{Communicator, ErrorKind};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::Failure;
use crate::outcome::{Promise, Value};

/// A receive from any rank looks at each channel again after a nap that grows with its wait, between these.
const NAPS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(2)];

/// A send or a receive.
pub struct Transfer {
    /// What [`Exchange::take_ended`] calls it.
    pub number: u64,
    pub tag: i64,
    pub address: usize,
    pub bytes: usize,
    pub promise: Arc<Promise>,
    /// Where the user has made it.
    pub site: String,
    pub since: Instant,
}

/// One that has come before its receive.
struct Message {
    sender: usize,
    tag: i64,
    bytes: Vec<u8>,
}

/// A channel's sender and receiver, which are its ranks 0 and 1.
type Ends = [usize; 2];

#[derive(Default)]
struct Channel {
    thread: Option<JoinHandle<()>>,
    /// None during set-up.
    comm: Option<Result<Communicator, Failure>>,
    sends: VecDeque<Transfer>,
    is_in_call: bool,
}

#[derive(Default)]
struct State {
    timeout: Duration,
    channels: HashMap<Ends, Channel>,
    /// In the order of their posting, each with its sender unless any will do.
    receives: VecDeque<(Option<usize>, Transfer)>,
    early: VecDeque<Message>,
    /// The ranks that have begun to send, until a receive from any rank opens their channels.
    new_senders: BTreeSet<usize>,
    ended: Vec<u64>,
}

/// One rank's sends and receives.
pub struct Exchange {
    pub parent: Communicator,
    is_closed: Arc<AtomicBool>,
    state: Mutex<State>,
    has_ended: Condvar,
}

impl Exchange {
    /// It lasts until it is closed.
    pub fn new(parent: Communicator, timeout: Duration) -> Arc<Self> {
        let state = Mutex::new(State { timeout, ..State::default() });
        let exchange = Arc::new(Self { parent, is_closed: Arc::default(), state, has_ended: Condvar::new() });
        let invited = exchange.clone();
        let on_invitation = move |sender| {
            let mut state = invited.state.lock();
            state.new_senders.extend((sender < invited.parent.size()).then_some(sender));
            invited.listen(&mut state);
        };
        raw::on_invitation(&exchange.parent, Some(Box::new(on_invitation)));
        exchange
    }

    /// A forked child lacks the threads, one of which may have held the lock.
    pub fn check_process(&self) -> oxccl_core::Result<()> {
        raw::background_of(&self.parent).map(drop)
    }

    /// # Safety
    /// The transfer's memory must be valid until its promise is kept.
    pub unsafe fn send(self: &Arc<Self>, peer: usize, send: Transfer) {
        let (mut state, rank) = (self.state.lock(), self.parent.rank());
        if peer == rank {
            let mut bytes = vec![0; send.bytes];
            // SAFETY: the caller vouches for the source.
            unsafe { copy(send.address as *const u8, bytes.as_mut_ptr(), send.bytes) };
            self.deliver(&mut state, Message { sender: rank, tag: send.tag, bytes });
            return self.end(&mut state, send, Ok(Value::Nothing));
        }
        match self.open(&mut state, [rank, peer]) {
            Ok(channel) => channel.sends.push_back(send),
            Err(failure) => self.end(&mut state, send, Err(failure)),
        }
    }

    /// # Safety
    /// As for [`Self::send`].
    pub unsafe fn receive(self: &Arc<Self>, peer: Option<usize>, receive: Transfer) {
        let (mut state, rank) = (self.state.lock(), self.parent.rank());
        let early = state.early.iter().position(|it| receive.takes(peer, it.sender, it.tag));
        if let Some(message) = early.and_then(|index| state.early.remove(index)) {
            return self.unpack(&mut state, &message, receive);
        }
        let opened = match peer.filter(|&peer| peer != rank) {
            Some(peer) => self.open(&mut state, [peer, rank]).map(drop),
            None if self.is_closed.load(Relaxed) => Err(closed()),
            None => {
                state.channels.iter().filter(|(ends, _)| ends[1] == rank).for_each(|(_, it)| it.wake());
                Ok(())
            }
        };
        match opened {
            Ok(()) => state.receives.push_back((peer, receive)),
            Err(failure) => self.end(&mut state, receive, Err(failure)),
        }
        self.listen(&mut state);
    }

    /// Lets any receive from any rank hear from the new senders.
    fn listen(self: &Arc<Self>, state: &mut State) {
        if !state.new_senders.is_empty() && state.receives.iter().any(|(peer, _)| peer.is_none()) {
            for sender in std::mem::take(&mut state.new_senders) {
                let _ = self.open(state, [sender, self.parent.rank()]);
            }
        }
    }

    /// The numbers of the transfers that have ended since the last time. It also times those that are in no call of a
    /// communicator, so it must be called regularly while any is open.
    pub fn take_ended(&self, patience: Duration) -> Vec<u64> {
        let mut state = self.state.lock();
        if state.ended.is_empty() {
            self.has_ended.wait_for(&mut state, patience);
        }
        self.expire(&mut state);
        std::mem::take(&mut state.ended)
    }

    pub fn set_timeout(&self, timeout: Duration) {
        let mut state = self.state.lock();
        state.timeout = timeout;
        state.channels.values().filter_map(Channel::connected).for_each(|comm| raw::set_timeout(comm, timeout));
    }

    /// Ends every open transfer, and leaves. Gently, what has been sent still arrives.
    pub fn close(&self, gently: bool) {
        if self.check_process().is_err() {
            return;
        }
        raw::on_invitation(&self.parent, None);
        let mut state = self.state.lock();
        self.is_closed.store(true, Relaxed);
        self.fail(&mut state, |_, _, _| Some(closed()));
        let to_abort = state.channels.values().filter(|channel| channel.is_in_call || !gently);
        let to_abort = Vec::from_iter(to_abort.filter_map(Channel::connected).cloned());
        let threads = Vec::from_iter(state.channels.values_mut().filter_map(|channel| channel.thread.take()));
        drop(state);
        to_abort.iter().for_each(Communicator::abort);
        threads.iter().for_each(|thread| thread.thread().unpark());
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }

    /// The channel, whose thread will look for work once the lock is free.
    fn open<'a>(self: &Arc<Self>, state: &'a mut State, ends: Ends) -> Result<&'a mut Channel, Failure> {
        if self.is_closed.load(Relaxed) {
            return Err(closed());
        }
        let channel = state.channels.entry(ends).or_default();
        if channel.thread.is_none() {
            let exchange = self.clone();
            let thread = thread::Builder::new().name("oxccl-mail".into()).spawn(move || exchange.serve(ends));
            let message = |error| format!("cannot start a thread: {error}");
            channel.thread = Some(thread.map_err(|error| failure(ErrorKind::System, message(error), None))?);
        }
        if let Some(Err(failure)) = &channel.comm {
            return Err(failure.clone());
        }
        channel.wake();
        Ok(channel)
    }

    /// A channel's thread.
    fn serve(&self, ends: Ends) {
        // A transfer may time out and be tried again, so set-up itself goes on for as long as the peer is there.
        let config = self.parent.config().name(format!("{} {}->{}", raw::name_of(&self.parent), ends[0], ends[1]));
        let (name, site) = self.label(&self.state.lock(), ends);
        let config = raw::with_label(config, name, &site);
        let config = raw::with_group_rank(config, self.parent.rank() as u32);
        let config = raw::with_cancel(config.setup_timeout(Duration::MAX), self.is_closed.clone());
        let failure = match raw::pair(&self.parent, ends, config) {
            Ok(comm) => {
                let failure = self.carry(&comm, ends).err().unwrap_or_else(closed);
                comm.close();
                failure
            }
            Err(error) => error.into(),
        };
        let mut state = self.state.lock();
        self.fail(&mut state, |_, of, _| (of == Some(ends)).then(|| failure.clone()));
        state.channel(ends).comm = Some(Err(failure));
    }

    /// The user's call for which a channel works next.
    fn label(&self, state: &State, ends: Ends) -> (&'static str, String) {
        let (name, next) = match ends[0] == self.parent.rank() {
            true => ("send", state.channels.get(&ends).and_then(|channel| channel.sends.front())),
            false => ("recv", state.receives.iter().find(|it| it.0.is_none_or(|peer| peer == ends[0])).map(|it| &it.1)),
        };
        (name, next.map_or(String::new(), |transfer| transfer.site.clone()))
    }

    fn carry(&self, comm: &Communicator, ends: Ends) -> Result<(), Failure> {
        let mut state = self.state.lock();
        raw::set_timeout(comm, state.timeout);
        state.channel(ends).comm = Some(Ok(comm.clone()));
        while !self.is_closed.load(Relaxed) {
            let is_receiver = comm.rank() == 1;
            let wanted = |peer| state.receives.iter().rfind(|(from, _)| is_receiver && *from == peer);
            let (is_named, any_since) = (wanted(Some(ends[0])).is_some(), wanted(None).map(|(_, it)| it.since));
            if let Some(send) = state.channel(ends).sends.pop_front() {
                raw::label_calls(comm, "send", &send.site)?;
                let mut header = [send.tag, send.bytes as i64];
                let parts =
                    [(header.as_mut_ptr().expose_provenance(), size_of_val(&header)), (send.address, send.bytes)];
                let sent = self.call(&mut state, ends, || transfer(comm, &parts));
                self.end(&mut state, send, sent.clone().map(|()| Value::Nothing));
                sent?;
            } else if is_named || any_since.is_some() && self.call(&mut state, ends, || raw::has_message(comm, 0))? {
                self.take_message(&mut state, comm, ends)?;
            } else {
                let nap = any_since.map(|since| (since.elapsed() / 8).clamp(NAPS[0], NAPS[1]));
                MutexGuard::unlocked(&mut state, || nap.map_or_else(thread::park, thread::park_timeout));
            }
        }
        Ok(())
    }

    fn take_message(&self, state: &mut MutexGuard<'_, State>, comm: &Communicator, ends: Ends) -> Result<(), Failure> {
        let (mut header, (name, site)) = ([0i64; 2], self.label(state, ends));
        raw::label_calls(comm, name, &site)?;
        let receive_into =
            |state: &mut _, address, bytes| self.call(state, ends, || transfer(comm, &[(address, bytes)]));
        receive_into(state, header.as_mut_ptr().expose_provenance(), size_of_val(&header))?;
        let (sender, tag, size) = (ends[0], header[0], header[1] as usize);
        let fitting = state.receive_for(sender, tag).filter(|&index| state.receives[index].1.bytes == size);
        if let Some((_, receive)) = fitting.and_then(|index| state.receives.remove(index)) {
            let received = receive_into(state, receive.address, size);
            self.end(state, receive, received.clone().map(|()| Value::Sender(sender)));
            return received;
        }
        let mut bytes = vec![0u8; size];
        receive_into(state, bytes.as_mut_ptr().expose_provenance(), size)?;
        self.deliver(state, Message { sender, tag, bytes });
        Ok(())
    }

    /// Makes a call on a channel, without the lock. An error counts in the parent's ranks.
    fn call<T>(
        &self,
        state: &mut MutexGuard<'_, State>,
        ends: Ends,
        call: impl FnOnce() -> oxccl_core::Result<T>,
    ) -> Result<T, Failure> {
        if self.is_closed.load(Relaxed) {
            return Err(closed());
        }
        state.channel(ends).is_in_call = true;
        let result = MutexGuard::unlocked(state, call);
        state.channel(ends).is_in_call = false;
        result
            .map_err(|error| Failure { ranks: error.ranks().iter().map(|&rank| ends[rank]).collect(), ..error.into() })
    }

    fn deliver(&self, state: &mut State, message: Message) {
        match state.receive_for(message.sender, message.tag).and_then(|index| state.receives.remove(index)) {
            Some((_, receive)) => self.unpack(state, &message, receive),
            None => state.early.push_back(message),
        }
    }

    fn unpack(&self, state: &mut State, Message { sender, bytes, .. }: &Message, receive: Transfer) {
        if bytes.len() != receive.bytes {
            let message = format!("a message of {} bytes came for a tensor of {}", bytes.len(), receive.bytes);
            return self.end(state, receive, Err(failure(ErrorKind::InvalidUsage, message, Some(*sender))));
        }
        // SAFETY: the receive's memory is valid until it ends, and is as long as the message.
        unsafe { copy(bytes.as_ptr(), receive.address as *mut u8, bytes.len()) };
        self.end(state, receive, Ok(Value::Sender(*sender)));
    }

    /// Ends the transfers that have no connected channel to end them: when time is up, or the parent has failed.
    fn expire(&self, state: &mut State) {
        let (rank, timeout) = (self.parent.rank(), state.timeout);
        let who = |rank| raw::name_rank(&self.parent, rank);
        self.fail(state, |transfer, ends, is_connected| match ends {
            _ if is_connected => None,
            None if self.parent.check().is_err() => self.parent.check().err().map(Into::into),
            _ if transfer.since.elapsed() < timeout => None,
            _ => {
                let peer = ends.map(|[sender, receiver]| if sender == rank { receiver } else { sender });
                let what = match (ends, peer) {
                    (Some([sender, _]), Some(peer)) if sender == rank && peer != rank => {
                        format!("send for {}", who(peer))
                    }
                    (_, Some(peer)) => format!("recv for {}", who(peer)),
                    _ => format!("recv for any rank, with tag {}", transfer.tag),
                };
                let (own, name) = (who(rank), raw::name_of(&self.parent));
                let message = format!("{own} of {name:?} has waited {timeout:.1?} in {what}");
                Some(failure(ErrorKind::Timeout, message, peer))
            }
        });
    }

    /// Ends each queued transfer for which `cause` has one, given its channel and whether that is connected.
    fn fail(&self, state: &mut State, cause: impl Fn(&Transfer, Option<Ends>, bool) -> Option<Failure>) {
        let State { channels, receives, ended, .. } = state;
        let mut stays = |transfer: &Transfer, ends, is_connected| {
            let Some(failure) = cause(transfer, ends, is_connected) else { return true };
            transfer.promise.keep(Err(failure));
            ended.push(transfer.number);
            self.has_ended.notify_all();
            false
        };
        receives.retain(|(peer, receive)| {
            let ends = peer.map(|peer| [peer, self.parent.rank()]);
            stays(receive, ends, ends.and_then(|ends| channels.get(&ends)?.connected()).is_some())
        });
        for (&ends, channel) in channels {
            let is_connected = channel.connected().is_some();
            channel.sends.retain(|send| stays(send, Some(ends), is_connected));
        }
    }

    fn end(&self, state: &mut State, transfer: Transfer, result: Result<Value, Failure>) {
        transfer.promise.keep(result);
        state.ended.push(transfer.number);
        self.has_ended.notify_all();
    }
}

impl Transfer {
    /// Whether it, as a receive from `peer`, matches a message.
    fn takes(&self, peer: Option<usize>, sender: usize, tag: i64) -> bool {
        self.tag == tag && peer.is_none_or(|peer| peer == sender)
    }
}

impl Channel {
    fn connected(&self) -> Option<&Communicator> {
        self.comm.as_ref()?.as_ref().ok()
    }

    fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl State {
    fn channel(&mut self, ends: Ends) -> &mut Channel {
        self.channels.get_mut(&ends).expect("a channel is never removed")
    }

    fn receive_for(&self, sender: usize, tag: i64) -> Option<usize> {
        self.receives.iter().position(|(peer, receive)| receive.takes(*peer, sender, tag))
    }
}

/// Sends or receives these addresses and lengths, as the channel's rank does. They are the thread's own or a transfer's.
fn transfer(comm: &Communicator, parts: &[(usize, usize)]) -> oxccl_core::Result<()> {
    let (collective, root) = if comm.rank() == 0 { (Collective::Send, 1) } else { (Collective::Recv, 0) };
    let request = |&(address, bytes): &(usize, usize)| {
        let call = Call { root, ..Call::new(collective, bytes, DataType::U8) };
        Request::new(call, address as *const u8, address as *mut u8, None)
    };
    // SAFETY: a transfer's memory is valid until it ends, which only this thread can bring about now.
    unsafe { Batch::with_spare(|batch| parts.iter().try_for_each(|part| batch.push(comm, &request(part)))) }
}

/// # Safety
/// Both must have so many bytes. An empty array's address may be null.
unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    if bytes > 0 {
        // SAFETY: the caller's promise is the same.
        unsafe { to.copy_from(from, bytes) };
    }
}

fn failure(kind: ErrorKind, message: String, rank: Option<usize>) -> Failure {
    Failure { kind, message, ranks: rank.into_iter().collect() }
}

fn closed() -> Failure {
    failure(ErrorKind::Aborted, "the process group was aborted or destroyed".into(), None)
}
