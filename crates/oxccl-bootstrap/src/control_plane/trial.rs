//! Tries RDMA between hosts, in such a way that its failure is an answer and does not fail the job.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use oxccl_os::{lock, sleep_on};

use super::ControlPlane;
use crate::net::socket::is_hang_up;
use crate::wire::verbs::Verbs;
use crate::wire::verbs::probe::{PROBE_PATIENCE, exchange};
use crate::wire::{Lasting, Tcp, Transport, Wire};
use crate::{Failure, PATIENCE};

/// Trials take a purpose for each rail, downward from here.
const LAST_PURPOSE: u32 = u32::MAX;

/// A transport that tries each connection with RDMA, notes what goes wrong, and gives a wire that is of no use.
struct Trial {
    verbs: Arc<Verbs>,
    errors: Mutex<Vec<io::Error>>,
}

impl Transport for Trial {
    fn describe(&self) -> String {
        self.verbs.describe()
    }

    fn open(&self, stream: TcpStream, rail: usize) -> io::Result<Box<dyn Wire>> {
        let note = |result: io::Result<()>| lock(&self.errors).extend(result.err());
        match self.verbs.open(stream.try_clone()?, rail) {
            Ok(wire) => exchange(wire, note),
            Err(error) => note(Err(error)),
        }
        // The peer may still be waiting in its own `open`, or may be gone.
        let _ = stream.shutdown(Shutdown::Write);
        Tcp.open(stream, rail)
    }

    fn adopt(&self, memory: Lasting<'_>) -> io::Result<Box<dyn Send + Sync>> {
        self.verbs.adopt(memory)
    }
}

impl ControlPlane {
    /// With all ranks, before any wire is asked for. Later wires use `verbs` if it works between the hosts, and if not
    /// they use TCP and all ranks get the same reason.
    pub fn adopt_rdma(&self, verbs: &Arc<Verbs>) -> Result<Result<(), String>, Failure> {
        let trial = Arc::new(Trial { verbs: verbs.clone(), errors: Mutex::default() });
        self.set_transport(trial.clone());
        let rails = self.all_gather("prepare to try RDMA", &verbs.rails())?.into_iter().max().unwrap_or_default();
        if !self.call_partners(verbs.rails())? {
            lock(&trial.errors).push(io::ErrorKind::TimedOut.into());
        }
        // Then the calls to this rank have ended too.
        self.barrier("try RDMA")?;
        let own = lock(&trial.errors).iter().map(|error| (is_hang_up(error), error.to_string())).min();
        let errors = self.all_gather("compare trials of RDMA", &own)?;
        // A hang-up only echoes an error at the other end.
        let first = errors.into_iter().enumerate().filter_map(|(rank, error)| Some((rank, error?)));
        let reason = first.min_by_key(|(_, (is_echo, _))| *is_echo).map(|(rank, (_, error))| {
            format!("a test of RDMA between hosts failed on {}: {error}", self.shared.roster.describe(rank))
        });
        self.set_transport(if reason.is_none() { verbs.clone() } else { Arc::new(Tcp) });
        self.barrier("choose a transport")?;
        (0..rails).for_each(|rail| drop(self.take_wires(LAST_PURPOSE - rail as u32)));
        Ok(reason.map_or(Ok(()), Err))
    }

    /// Tries each rail to two ranks on the next host: this rank's counterpart, and its neighbour, whose NIC may be on
    /// a network of its own. It is false if one does not answer.
    fn call_partners(&self, rails: usize) -> Result<bool, Failure> {
        let (hosts, news, started) = (self.hosts(), self.news()?, Instant::now());
        let on = |host: u32| (0..hosts.len()).filter(move |&rank| hosts[rank] == host);
        let own = hosts[self.rank()];
        let next: Vec<_> = on(hosts.iter().copied().filter(|&host| host > own).min().unwrap_or(hosts[0])).collect();
        let place = on(own).take_while(|&rank| rank != self.rank()).count();
        let partners = (place..).take(next.len().min(2)).map(|place| next[place % next.len()]);
        let mut calls: Vec<_> = partners.flat_map(|peer| (0..rails).map(move |rail| (peer, rail))).collect();
        while started.elapsed() < 2 * PROBE_PATIENCE {
            news.clear();
            // The next step names a rank that has left.
            calls.retain(|&(peer, rail)| {
                !self.has_left(peer) && self.wire(peer, LAST_PURPOSE - rail as u32, rail).is_none()
            });
            if calls.is_empty() {
                return Ok(true);
            }
            self.failure().map_or(Ok(()), Err)?;
            sleep_on([news.alarm()], Some(PATIENCE));
        }
        Ok(false)
    }
}
