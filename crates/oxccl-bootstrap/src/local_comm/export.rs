//! One rank hands a descriptor to all its peers and hears their answers, while their programs make no call.
//!
//! The rank opens a local socket and counts up its word in shared memory. Each peer's background thread sees that and
//! connects. So no rank keeps a socket between exports.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use oxccl_os::unix_socket::{Connection, Received};
use oxccl_os::{SharedMemory, lock};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::local_socket::{Answer, LocalServer, ask};
use crate::secret::Secret;
use crate::{ControlBlock, Failure, LocalComm, encode, name_ranks};

/// A rank's means to make exports, and to take those of its peers. No error here fails the communicator.
pub struct DescriptorExports {
    block: Arc<ControlBlock>,
    key: Secret,
    /// How many exports each rank has opened.
    opened: SharedMemory,
    /// The last of each rank's that this one has dealt with.
    taken: Vec<AtomicU64>,
    /// Locked for the whole of an export.
    giving: Mutex<()>,
}

impl DescriptorExports {
    /// With all ranks.
    pub fn new(local: &LocalComm) -> Result<Self, Failure> {
        // Several local communicators can have one id, so the sockets' names must not follow from it.
        let key = local.all_gather("agree on a key for exports", &Secret::generate()?)?[0];
        let opened = local.share_memory("share the count of exports", 8 * local.size())?;
        let taken = (0..local.size()).map(|_| AtomicU64::new(0)).collect();
        Ok(Self { block: local.control_block().clone(), key, opened, taken, giving: Mutex::default() })
    }

    /// Gives `note` and any `descriptor` to every peer, and returns each rank's answer, which is the default for this one.
    /// The error says who refused, has gone, or did not answer within `patience`.
    pub fn give<A: DeserializeOwned + Default>(
        &self,
        note: &impl Serialize,
        descriptor: Option<BorrowedFd<'_>>,
        patience: Duration,
    ) -> Result<Vec<A>, String> {
        let (_giving, own, started) = (lock(&self.giving), self.block.rank(), Instant::now());
        let number = self.opened.words()[own].load(Relaxed) + 1;
        let server = LocalServer::open(self.secret(own, number)).map_err(|error| error.to_string())?;
        let mut server = server.ok_or("the name of a socket is taken")?;
        self.opened.words()[own].store(number, Release);

        let mut answers: Vec<_> = (0..self.taken.len()).map(|rank| (rank == own).then(A::default)).collect();
        let mut served: Vec<(usize, Connection)> = Vec::new();
        while answers.iter().any(Option::is_none) {
            if let Some(failure) = self.block.obstacle("an export", |rank| answers[rank].is_none()) {
                return Err(failure.message);
            }
            if started.elapsed() > patience {
                let silent = (0..answers.len()).filter(|&rank| answers[rank].is_none());
                let silent: Vec<_> = silent.map(|rank| self.block.world_rank(rank)).collect();
                return Err(format!("{} gave no answer within {patience:?}", name_ranks(&silent)));
            }
            let requests = server.requests::<usize>(served.iter().map(|(_, connection)| connection));
            for (client, rank) in requests.map_err(|error| error.to_string())? {
                served.push((rank, server.answer(client, note, descriptor).map_err(|error| error.to_string())?));
            }
            for (rank, connection) in &served {
                let blame = |why| format!("on {}, {why}", self.block.describe_rank(*rank));
                answers[*rank] = hear(connection).map_err(blame)?;
            }
            served.retain(|&(rank, _)| answers[rank].is_none());
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// Whether [`Self::take`] has anything to do. It makes no system call.
    pub fn has_news(&self) -> bool {
        self.news().next().is_some()
    }

    /// Sends each peer that has an export open what `answer` makes of its rank, note and descriptor. It waits for
    /// none of them for longer than `patience`, since one that is stopped must not hold up the others for good.
    pub fn take<N: DeserializeOwned, A: Serialize>(
        &self,
        patience: Duration,
        mut answer: impl FnMut(usize, N, Option<OwnedFd>) -> Result<A, String>,
    ) {
        let own = self.block.rank();
        for (giver, number) in self.news() {
            self.taken[giver].store(number, Relaxed);
            let started = Instant::now();
            let go_on = || match self.block.obstacle("an export", |rank| rank == own || rank == giver) {
                Some(failure) => Err(failure),
                None if started.elapsed() > patience => Err(io::Error::from(io::ErrorKind::TimedOut).into()),
                None => Ok(()),
            };
            // A giver that hears nothing names this rank.
            if let Ok(Some(Answer { value, descriptor, connection })) = ask(&self.secret(giver, number), &own, &go_on) {
                let _ = connection.send(&encode(&answer(giver, value, descriptor)), None);
            }
        }
    }

    /// Each peer with an export that this rank has not dealt with, and its number.
    fn news(&self) -> impl Iterator<Item = (usize, u64)> {
        let opened = self.opened.words().iter().map(|number| number.load(Acquire)).take(self.taken.len()).enumerate();
        opened.filter(|&(rank, number)| rank != self.block.rank() && number != self.taken[rank].load(Relaxed))
    }

    fn secret(&self, giver: usize, number: u64) -> Secret {
        self.key.derive("export", &encode(&(giver, number)))
    }
}

/// A peer's answer, if it has come.
fn hear<A: DeserializeOwned>(connection: &Connection) -> Result<Option<A>, String> {
    match connection.receive().map_err(|error| error.to_string())? {
        Received::NothingYet => Ok(None),
        Received::Closed => Err("the connection was closed without an answer".into()),
        Received::Packet(packet, _) => {
            postcard::from_bytes::<Result<A, String>>(&packet).map_err(|error| error.to_string())?.map(Some)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::thread;

    use super::*;
    use crate::{JoinOptions, UniqueId};

    #[test]
    fn an_export_ends_with_an_answer_a_refusal_silence_or_a_departure() {
        let id = UniqueId::generate().unwrap();
        let join = move |rank| {
            let local = LocalComm::join(&id, rank, 2, JoinOptions::default()).unwrap();
            (DescriptorExports::new(&local).unwrap(), local)
        };
        let other = thread::spawn(move || join(1));
        let ((giver, local), (taker, other_local)) = (join(0), other.join().unwrap());
        let memory = SharedMemory::create(8).unwrap();
        memory.words()[0].store(40, Relaxed);
        let give = |note: u64, seconds| {
            giver.give::<u64>(&note, Some(memory.descriptor().unwrap().as_fd()), Duration::from_secs(seconds))
        };
        let give_and_take = |note| {
            thread::scope(|scope| {
                let giving = scope.spawn(|| give(note, 60));
                while !giving.is_finished() {
                    taker.take(Duration::from_secs(60), |_, note: u64, descriptor| match note {
                        0 => Err("zero will not do".into()),
                        _ => Ok(SharedMemory::open(descriptor.unwrap()).unwrap().words()[0].load(Relaxed) + note),
                    });
                    thread::yield_now();
                }
                giving.join().unwrap()
            })
        };
        assert_eq!(give(1, 0).unwrap_err(), "rank 1 gave no answer within 0ns");
        assert!(taker.has_news() && !giver.has_news());
        assert_eq!(give_and_take(2), Ok(vec![0, 42]));
        assert!(give_and_take(0).unwrap_err().ends_with("zero will not do") && !taker.has_news());

        let number = giver.opened.words()[0].fetch_add(1, Release) + 1;
        let _unattended = LocalServer::open(giver.secret(0, number)).unwrap().unwrap();
        taker.take(Duration::ZERO, |_, (), _| -> Result<(), _> { panic!("nothing was given") });
        assert!(!taker.has_news());

        drop(other_local);
        assert!(give(3, 60).unwrap_err().contains("left") && !local.control_block().has_failed());
    }
}
