//! What carries a peer state's messages.

use std::time::Duration;

use oxccl_os::Alarm;
use oxccl_transport::{Connection, Error, Header, Progress};

use crate::failover::Failover;
use crate::receiver::Receiver;

/// The methods are those of a [`Connection`].
pub enum Link {
    /// Between ranks that have one path, with whether that reaches the GPU.
    Single(Box<dyn Connection>, bool),
    Several(Box<Failover>),
}

macro_rules! either {
    ($link:expr, $call:ident($($argument:expr),*)) => {
        match $link {
            Link::Single(connection, _) => connection.$call($($argument),*),
            Link::Several(failover) => failover.$call($($argument),*),
        }
    };
}

impl Link {
    /// # Safety
    /// As for [`Connection::send`].
    #[inline]
    pub unsafe fn send(&mut self, header: Header, source: usize) {
        // SAFETY: passed on from the caller.
        unsafe { either!(self, send(header, source)) }
    }

    #[inline]
    pub fn poll(&mut self, receiver: &mut Receiver<'_>, may_be_readable: bool) -> Result<Progress, Error> {
        either!(self, poll(receiver, may_be_readable))
    }

    pub fn alarms(&mut self, add: &mut dyn FnMut(Alarm<'_>)) {
        either!(self, alarms(add));
    }

    pub fn longest_sleep(&self) -> Option<Duration> {
        either!(self, longest_sleep())
    }

    pub fn finish(&mut self) {
        either!(self, finish());
    }

    pub fn is_delivered(&self) -> bool {
        either!(self, is_delivered())
    }

    pub fn failover(&mut self) -> Option<&mut Failover> {
        if let Self::Several(failover) = self { Some(failover) } else { None }
    }

    /// Whether it can send from registered GPU memory now.
    #[inline]
    pub fn reaches_gpu(&self) -> bool {
        match self {
            Self::Single(_, reaches_gpu) => *reaches_gpu,
            Self::Several(failover) => failover.reaches_gpu(),
        }
    }
}
