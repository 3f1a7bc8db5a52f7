//! The control plane: small collectives for agreeing and for sharing memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, iter};

use oxccl_os::unix_socket::no_descriptor;
use oxccl_os::{READ_WRITE, SharedMemory, create_file, lock};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control_block::layout::OUTBOX_BYTES;
use crate::door::{Answer, Door, keep_trying, knock};
use crate::id::Secret;
use crate::team::check_label;
use crate::{ControlBlock, Failure, FailureKind, Team, encode};

/// The longest encoded value: 2 KiB of data, and room for the lengths inside it.
pub(crate) const MAX_VALUE: usize = 2048 + 128;
const _: () = assert!(MAX_VALUE + 384 <= OUTBOX_BYTES, "a label and a description of the operation must fit too");

/// Every rank makes these calls in the same order, with the same `step` label of at most 256 bytes. They sleep while
/// they wait, and show a long wait on the control block. Any error fails the team, so that no rank is left waiting.
impl Team {
    /// Every rank's `value`, in rank order. A value takes up to 2 KiB in `postcard`'s encoding.
    pub fn all_gather<T: Serialize + DeserializeOwned>(&self, step: &str, value: &T) -> Result<Vec<T>, Failure> {
        self.collective(step, "all-gather", |step| step.gather(value))
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self, step: &str) -> Result<(), Failure> {
        self.collective(step, "barrier", |step| step.gather(&()).map(drop))
    }

    /// Calls `each` with the descriptor of every other rank that gives one, in rank order. It succeeds only if `each`
    /// did on all ranks. `each` must not call the team's collectives.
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
        let (control_block, mut round) = (self.control_block(), lock(&self.round));
        if let Some(failure) = control_block.failure() {
            return Err(failure);
        }
        let mut step = Step { control_block, title: title_of(label, operation), round: &mut round };
        let outcome = check_label("step label", label).and_then(|()| body(&mut step));
        outcome.map_err(|failure| control_block.fail_during(&step.title, failure))
    }
}

pub(crate) fn title_of(label: &str, operation: &str) -> String {
    format!("\"{label}\" ({operation})")
}

pub(crate) fn encode_value(value: &impl Serialize) -> Result<Vec<u8>, Failure> {
    let value = postcard::to_stdvec(value)
        .map_err(|error| Failure::invalid_argument(format!("cannot encode the value: {error}")))?;
    if value.len() > MAX_VALUE {
        return Err(Failure::invalid_argument(format!("the value has {} bytes; 2 KiB fit", value.len())));
    }
    Ok(value)
}

/// Reads what `rank`, whom `describe` puts into words, gave in the step `title`.
pub(crate) fn decode_value<T: DeserializeOwned>(
    value: &[u8],
    title: &str,
    rank: usize,
    describe: impl Fn() -> String,
) -> Result<T, Failure> {
    match postcard::take_from_bytes(value) {
        Ok((value, [])) => Ok(value),
        _ => Err(Failure::new(
            FailureKind::InvalidUsage,
            vec![rank],
            format!("{} gave another type in {title}", describe()),
        )),
    }
}

/// A collective in progress.
struct Step<'a> {
    control_block: &'a ControlBlock,
    title: String,
    round: &'a mut u64,
}

impl Step<'_> {
    fn gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>, Failure> {
        let value = encode_value(value)?;
        *self.round = self.round.wrapping_add(1);
        let posts = self.control_block.exchange(&self.title, *self.round, &[encode(&self.title), value].concat())?;
        let posts: Vec<(&str, &[u8])> =
            posts.iter().map(|post| postcard::take_from_bytes(post).unwrap_or_default()).collect();

        if let Some(rank) = posts.iter().position(|(title, _)| *title != posts[0].0) {
            let [first, other] =
                [0, rank].map(|rank| format!("{} is in {}", self.control_block.describe_rank(rank), posts[rank].0));
            let message = format!("ranks are in different steps: {first}, but {other}");
            return Err(Failure::new(FailureKind::InvalidUsage, vec![self.control_block.world_rank(rank)], message));
        }
        let decode = |(rank, (_, value)): (usize, &(&str, &[u8]))| {
            decode_value(value, &self.title, self.control_block.world_rank(rank), || {
                self.control_block.describe_rank(rank)
            })
        };
        posts.iter().enumerate().map(decode).collect()
    }

    /// Owners take turns, each at a door of its own that exists only for this call. So a rank has one connection and
    /// one descriptor on the way at a time.
    fn share(
        &mut self,
        mine: Option<BorrowedFd<'_>>,
        mut each: impl FnMut(usize, OwnedFd) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let secret = mine.map(|_| Secret::generate()).transpose()?;
        let open = |secret| Door::open(secret)?.ok_or_else(|| io::Error::from(io::ErrorKind::AddrInUse));
        let mut door = secret.map(open).transpose()?;
        for (owner, secret) in self.gather(&secret)?.into_iter().enumerate() {
            let Some(secret) = secret else { continue };
            match door.take_if(|_| owner == self.control_block.rank()) {
                Some(door) => self.hand_out(door, mine)?,
                None => each(owner, self.fetch(&secret)?)?,
            }
        }
        self.gather(&()).map(drop)
    }

    fn hand_out(&self, mut door: Door, descriptor: Option<BorrowedFd<'_>>) -> Result<(), Failure> {
        let mut unserved: Vec<_> =
            (0..self.control_block.layout().size()).filter(|&rank| rank != self.control_block.rank()).collect();
        while !unserved.is_empty() {
            self.go_on()?;
            for (visitor, rank) in door.visitors::<usize>(iter::empty())? {
                door.answer(visitor, &(), descriptor)?;
                unserved.retain(|&other| other != rank);
            }
        }
        Ok(())
    }

    fn fetch(&self, secret: &Secret) -> Result<OwnedFd, Failure> {
        let go_on = || self.go_on();
        let answer: Answer<()> = keep_trying(&go_on, || knock(secret, &self.control_block.rank(), &go_on))?;
        Ok(answer.descriptor.ok_or_else(no_descriptor)?)
    }

    /// No rank can have finished while this one is still sharing, so any that has left is missed.
    fn go_on(&self) -> Result<(), Failure> {
        self.control_block.obstacle(&self.title, |_| true).map_or(Ok(()), Err)
    }
}
