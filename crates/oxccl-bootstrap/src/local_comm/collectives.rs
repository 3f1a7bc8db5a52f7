//! A local communicator's small collectives for agreeing and for sharing memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, iter};

use oxccl_os::unix_socket::no_descriptor;
use oxccl_os::{READ_WRITE, SharedMemory, create_file, lock};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control_block::layout::OUTBOX_BYTES;
use crate::local_socket::{Answer, LocalServer, ask, keep_trying};
use crate::secret::Secret;
use crate::step::{MAX_VALUE, check_label, decode_value, encode_value, title_of};
use crate::{ControlBlock, Failure, FailureKind, LocalComm, encode};

const _: () = assert!(MAX_VALUE + 384 <= OUTBOX_BYTES, "a label and a description of the operation must fit too");

/// Every rank makes these calls in the same order, with the same `step` label of at most 256 bytes. They sleep while
/// they wait, and show a long wait on the control block. Any error fails the communicator, so that no rank is left
/// waiting.
impl LocalComm {
    /// Every rank's `value`, in rank order. A value takes up to 2 KiB in `postcard`'s encoding.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, step: &str, value: &T) -> Result<Vec<T>, Failure> {
        self.collective(step, "all-gather", |step| step.gather(value))
    }

    /// Rank 0's `value`, of any length. The other ranks give none.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, step: &str, value: Option<&T>) -> Result<T, Failure> {
        self.collective(step, "broadcast", |step| {
            let (whole, mut bytes) = (value.map(encode).unwrap_or_default(), Vec::new());
            loop {
                let rest = whole.get(bytes.len()..).unwrap_or_default();
                let own = (whole.len(), rest[..rest.len().min(MAX_VALUE - 16)].to_vec());
                let (len, part) = step.gather(&own)?.swap_remove(0);
                bytes.extend(part);
                if bytes.len() == len {
                    return decode_value(&bytes, &step.title, self.world_rank(0), || step.describe(0));
                }
            }
        })
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self, step: &str) -> Result<(), Failure> {
        self.collective(step, "barrier", |step| step.gather(&()).map(drop))
    }

    /// Calls `each` with the descriptor of every other rank that gives one, in rank order. It succeeds only if `each`
    /// did on all ranks. `each` must not call the local communicator's collectives.
    pub fn share_descriptors(
        &self,
        step: &str,
        mine: Option<BorrowedFd<'_>>,
        each: impl FnMut(usize, OwnedFd) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.collective(step, "sharing descriptors", |step| step.share(mine, each))
    }

    /// One zeroed region of `len` bytes, which each rank maps for itself. All ranks give the same `len`.
    pub fn share_memory(&self, step: &str, len: usize) -> Result<SharedMemory, Failure> {
        self.collective(step, &format!("sharing {len} bytes"), |step| {
            let file = (self.rank() == 0).then(|| create_file("oxccl-memory", len)).transpose()?;
            let file = file.as_ref().map(AsFd::as_fd);
            let mut memory = file.map(|file| SharedMemory::map(file, READ_WRITE)).transpose()?;
            step.share(file, |_, file| {
                memory = Some(SharedMemory::open(file)?);
                Ok(())
            })?;
            Ok(memory.ok_or_else(no_descriptor)?)
        })
    }

    fn collective<T>(
        &self,
        label: &str,
        operation: &str,
        body: impl FnOnce(&mut Step<'_>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (block, mut round) = (self.control_block(), lock(&self.round));
        if let Some(failure) = block.failure() {
            return Err(failure);
        }
        let mut step = Step { local: self, block, title: title_of(label, operation), round: &mut round };
        let outcome = check_label("step label", label).and_then(|()| body(&mut step));
        outcome.map_err(|failure| block.fail_during(&step.title, failure))
    }
}

/// A collective in progress.
struct Step<'a> {
    local: &'a LocalComm,
    block: &'a ControlBlock,
    title: String,
    round: &'a mut u64,
}

impl Step<'_> {
    fn describe(&self, rank: usize) -> String {
        self.local.members()[rank].describe(self.local.world_rank(rank))
    }

    fn gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>, Failure> {
        let value = encode_value(value)?;
        *self.round = self.round.wrapping_add(1);
        let mine = [encode(&self.title), value].concat();
        let posts = match self.local.control_plane() {
            Some(plane) => plane.exchange_among(&self.local.world_ranks, &self.title, *self.round, &mine)?,
            None => self.block.exchange(&self.title, *self.round, &mine)?,
        };
        let posts: Vec<(&str, &[u8])> =
            posts.iter().map(|post| postcard::take_from_bytes(post).unwrap_or_default()).collect();

        if let Some(rank) = posts.iter().position(|(title, _)| *title != posts[0].0) {
            let [first, other] = [0, rank].map(|rank| format!("{} is in {}", self.describe(rank), posts[rank].0));
            let message = format!("ranks are in different steps: {first}, but {other}");
            return Err(Failure::new(FailureKind::InvalidUsage, vec![self.local.world_rank(rank)], message));
        }
        let decode = |(rank, (_, value)): (usize, &(&str, &[u8]))| {
            decode_value(value, &self.title, self.local.world_rank(rank), || self.describe(rank))
        };
        posts.iter().enumerate().map(decode).collect()
    }

    /// Owners take turns, each at a local socket of its own that exists only for this call. So a rank has one
    /// connection and one descriptor on the way at a time.
    fn share(
        &mut self,
        mine: Option<BorrowedFd<'_>>,
        mut each: impl FnMut(usize, OwnedFd) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        assert!(!self.local.is_rack(), "no descriptor leaves its host");
        let secret = mine.map(|_| Secret::generate()).transpose()?;
        let open = |secret| LocalServer::open(secret)?.ok_or_else(|| io::Error::from(io::ErrorKind::AddrInUse));
        let mut server = secret.map(open).transpose()?;
        for (owner, secret) in self.gather(&secret)?.into_iter().enumerate() {
            let Some(secret) = secret else { continue };
            match server.take_if(|_| owner == self.block.rank()) {
                Some(server) => self.export(server, mine)?,
                None => each(owner, self.fetch(&secret)?)?,
            }
        }
        self.gather(&()).map(drop)
    }

    fn export(&self, mut server: LocalServer, descriptor: Option<BorrowedFd<'_>>) -> Result<(), Failure> {
        let mut unserved: Vec<_> = (0..self.block.layout().size()).filter(|&rank| rank != self.block.rank()).collect();
        while !unserved.is_empty() {
            self.go_on()?;
            for (client, rank) in server.requests::<usize>(iter::empty())? {
                server.answer(client, &(), descriptor)?;
                unserved.retain(|&other| other != rank);
            }
        }
        Ok(())
    }

    fn fetch(&self, secret: &Secret) -> Result<OwnedFd, Failure> {
        let go_on = || self.go_on();
        let answer: Answer<()> = keep_trying(&go_on, || ask(secret, &self.block.rank(), &go_on))?;
        Ok(answer.descriptor.ok_or_else(no_descriptor)?)
    }

    /// No rank can have finished while this one is still sharing, so any that has left is missed.
    fn go_on(&self) -> Result<(), Failure> {
        self.block.obstacle(&self.title, |_| true).map_or(Ok(()), Err)
    }
}
