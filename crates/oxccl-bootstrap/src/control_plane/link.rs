//! The control messages between two ranks, over whichever of their connections works.
//!
//! There is one connection until its path fails. Each message is kept until the peer has confirmed it, and is sent
//! again on the next connection, where the peer passes over those that it has.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;

use oxccl_os::Alarm;
use serde::{Deserialize, Serialize};

use super::node::Message;
use crate::net::{Connection, socket};

/// The most frames from one connection before the others have their turn.
const BURST: usize = 64;

#[derive(Serialize, Deserialize)]
enum Frame<M> {
    Message(M),
    /// The number of the next message on this connection.
    From(u64),
    /// How many messages have arrived.
    Received(u64),
}

#[derive(Default)]
pub(super) struct ControlLink {
    /// Each with the number of the next message that it brings. The first is the one that is written to.
    connections: Vec<(Connection, u64)>,
    /// The messages that the peer has not confirmed, and the number of the first.
    unconfirmed: VecDeque<Message>,
    first: u64,
    received: u64,
    confirmed: u64,
    /// Where the peer has closed one of several connections. It has either given that one up, or died.
    pub hung_up_at: Option<IpAddr>,
    addresses: Vec<Option<IpAddr>>,
}

impl ControlLink {
    /// Makes `connection` the one that is written to.
    pub fn add(&mut self, connection: Connection) {
        self.addresses.insert(0, connection.stream.socket().peer_addr().ok().map(|address| address.ip()));
        self.connections.insert(0, (connection, 0));
        if self.connections.len() > 1 {
            self.repeat(0);
        }
    }

    fn repeat(&mut self, index: usize) {
        let connection = &mut self.connections[index].0;
        connection.send(&Frame::<()>::From(self.first));
        self.unconfirmed.iter().for_each(|message| connection.send(&Frame::Message(message)));
    }

    pub fn send(&mut self, message: Message) {
        self.connections.iter_mut().take(1).for_each(|(connection, _)| connection.send(&Frame::Message(&message)));
        self.unconfirmed.push_back(message);
    }

    pub fn is_backed_up(&self) -> bool {
        self.connections.first().is_none_or(|(connection, _)| connection.is_backed_up())
    }

    pub fn alarms(&self) -> impl Iterator<Item = Alarm<'_>> {
        self.connections.iter().map(|(connection, _)| connection.alarm())
    }

    /// Reads the connections that have `news`, of which it takes one for each alarm. An error comes last, and only once
    /// no connection is left. If it `probes`, it also gives up those whose peer's kernel has long been silent.
    pub fn listen(
        &mut self,
        news: &mut impl Iterator<Item = bool>,
        probes: bool,
        limit: usize,
    ) -> Vec<io::Result<Message>> {
        let (mut heard, mut index) = (Vec::new(), 0);
        for has_news in Vec::from_iter(news.take(self.connections.len())) {
            let mut outcome = if has_news { self.read(index, limit, &mut heard) } else { Ok(()) };
            if matches!(heard.last(), Some(Ok(Message::Goodbye))) {
                break;
            }
            if outcome.is_ok() && probes && socket::is_ignored(self.connections[index].0.stream.socket()) {
                outcome = Err(io::ErrorKind::TimedOut.into());
            }
            match outcome {
                Ok(()) => index += 1,
                Err(error) if self.connections.len() == 1 || error.kind() == io::ErrorKind::InvalidData => {
                    heard.push(Err(error));
                    break;
                }
                Err(error) => {
                    self.connections.remove(index);
                    self.hung_up_at = self.addresses.remove(index).filter(|_| socket::is_hang_up(&error));
                    if index == 0 {
                        self.repeat(0);
                    }
                }
            }
        }
        heard
    }

    fn read(&mut self, index: usize, limit: usize, heard: &mut Vec<io::Result<Message>>) -> io::Result<()> {
        let (connection, next) = &mut self.connections[index];
        for _ in 0..BURST {
            match connection.receive(limit)? {
                None => break,
                Some(Frame::Message(message)) => {
                    let is_last = message == Message::Goodbye;
                    heard.extend((*next == self.received).then_some(Ok(message)));
                    *next += 1;
                    self.received = self.received.max(*next);
                    if is_last {
                        break;
                    }
                }
                Some(Frame::From(number)) if number <= self.received => *next = number,
                Some(Frame::Received(count)) if count <= self.first + self.unconfirmed.len() as u64 => {
                    self.unconfirmed.drain(..count.saturating_sub(self.first) as usize);
                    self.first = self.first.max(count);
                }
                Some(_) => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }

    /// Confirms what has arrived.
    pub fn confirm(&mut self) {
        if std::mem::replace(&mut self.confirmed, self.received) < self.received {
            self.connections[0].0.send(&Frame::<()>::Received(self.received));
        }
    }

    /// Moves from a connection that is stuck to one that is not. It is false if there is none.
    pub fn find_a_way(&mut self) -> bool {
        let found = self.connections.iter().position(|(connection, _)| !connection.stream.is_stuck());
        if let Some(index @ 1..) = found {
            self.connections.swap(0, index);
            self.addresses.swap(0, index);
            self.repeat(0);
        }
        found.is_some()
    }

    /// Says goodbye on every connection, since any that closed without one would mean a death.
    pub fn say_goodbye(&mut self) {
        self.send(Message::Goodbye);
        (1..self.connections.len()).for_each(|index| self.repeat(index));
    }

    /// Whether closing can lose nothing.
    pub fn is_done(&mut self) -> bool {
        self.connections.iter_mut().map(|(connection, _)| connection.is_done()).filter(|&is_done| is_done).count() > 0
    }
}
