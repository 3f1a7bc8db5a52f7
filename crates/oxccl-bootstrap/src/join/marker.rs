//! A Unix socket by which a root tells the ranks on its own machine that their job has other hosts.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use oxccl_os::unix_socket::{Connection, Listener, Received};
use oxccl_os::{Alarm, sleep_on};
use rustix::event::PollFlags;

use crate::secret::Secret;
use crate::{Failure, PATIENCE, encode};

pub(super) struct Marker(String);

/// A marker that ranks can see.
pub(super) struct Bound(Listener);

impl Marker {
    pub fn of(secret: &Secret) -> Self {
        Self(format!("oxccl-{}", secret.derive("marker", &[]).public_name()))
    }

    /// `None` if it is bound already.
    pub fn bind(&self) -> io::Result<Option<Bound>> {
        Ok(Listener::bind(&self.0)?.map(Bound))
    }

    fn look(&self) -> Option<Connection> {
        Connection::connect(&self.0).ok().flatten().filter(|marker| marker.is_same_user().unwrap_or(false))
    }

    pub fn is_bound(&self) -> bool {
        self.look().is_some()
    }

    /// The root's addresses, if it is bound.
    pub fn read(&self, go_on: &impl Fn() -> Result<(), Failure>) -> Result<Option<Vec<SocketAddr>>, Failure> {
        let Some(marker) = self.look() else { return Ok(None) };
        loop {
            sleep_on([(marker.as_fd(), PollFlags::IN)], Some(PATIENCE));
            match marker.receive()? {
                Received::Packet(packet, _) => return Ok(postcard::from_bytes(&packet).ok()),
                Received::Closed => return Ok(None),
                Received::NothingYet => go_on()?,
            }
        }
    }
}

impl Bound {
    pub fn alarm(&self) -> Alarm<'_> {
        (self.0.as_fd(), PollFlags::IN)
    }

    /// Answers those who are looking.
    pub fn show(&self, addresses: &[SocketAddr]) -> io::Result<()> {
        while let Some(onlooker) = self.0.accept()? {
            onlooker.send(&encode(&addresses), None)?;
        }
        Ok(())
    }
}
