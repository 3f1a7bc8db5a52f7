//! Calls that make progress together.

use std::cell::RefCell;

use cudarc::driver::CudaStream;
use oxccl_core::raw::Batch;

use crate::buffer::Loans;
use crate::modes::{Issue, Work, complete, stream_for};
use crate::{CallOptions, Collectives, Communicator, RawStream, Result};

/// Collects the calls that `fill` makes, on any communicators, and then runs them together. So sends and receives
/// cannot block one another, and one thread can drive several ranks. If `fill` fails, none of them runs.
///
/// ```
/// use oxccl::{Collectives, Communicator};
///
/// let comm = Communicator::from_env()?;
/// let (next, previous) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
/// let (mine, mut theirs) = ([comm.rank() as u32], [0]);
/// oxccl::group(|group| {
///     group.of(&comm).send(&mine, next)?;
///     group.of(&comm).recv(&mut theirs, previous)
/// })?;
/// assert_eq!(theirs, [previous as u32]);
/// # Ok::<(), oxccl::Error>(())
/// ```
pub fn group<'a>(fill: impl FnOnce(&Group<'a>) -> Result<()>) -> Result<()> {
    let group = Group(RefCell::default());
    // SAFETY: every buffer is borrowed for 'a, which outlasts this function, and its loan ends after the run.
    unsafe {
        Batch::with_spare(|batch| {
            std::mem::swap(batch, &mut group.0.borrow_mut().batch);
            fill(&group)?;
            std::mem::swap(batch, &mut group.0.borrow_mut().batch);
            Ok(())
        })
    }?;
    group.0.into_inner().to_complete.iter().try_for_each(|(comm, stream)| complete(comm, stream))
}

/// The cost model's time for the [`group`] that `fill` makes, which does not run.
pub fn simulate<'a>(fill: impl FnOnce(&Group<'a>) -> Result<()>) -> Result<std::time::Duration> {
    let group = Group(RefCell::default());
    fill(&group)?;
    Ok(std::time::Duration::from_secs_f32(group.0.into_inner().batch.predict()))
}

/// The calls of a [`group`] so far.
pub struct Group<'a>(RefCell<Calls<'a>>);

#[derive(Default)]
struct Calls<'a> {
    batch: Batch,
    loans: Vec<Loans<'a>>,
    to_complete: Vec<(Communicator, &'a CudaStream)>,
}

impl<'a> Group<'a> {
    /// Calls through this are complete when the group returns.
    pub fn of<'g>(&'g self, comm: &'g Communicator) -> InGroup<'g, 'a> {
        InGroup { group: self, comm, stream: None, foreign_stream: None }
    }

    /// Calls through this are enqueued in `stream` when the group returns.
    pub fn on<'g>(&'g self, comm: &'g Communicator, stream: &'a CudaStream) -> InGroup<'g, 'a> {
        InGroup { group: self, comm, stream: Some(stream), foreign_stream: None }
    }

    /// As [`Self::on`], for calls whose buffers are all [`RawDeviceSlice`](crate::RawDeviceSlice)s.
    pub fn on_raw<'g>(&'g self, comm: &'g Communicator, stream: &'a RawStream) -> InGroup<'g, 'a> {
        InGroup { foreign_stream: Some(stream), ..self.of(comm) }
    }
}

/// A communicator whose calls join a [`group`].
#[derive(Clone, Copy)]
pub struct InGroup<'g, 'a> {
    group: &'g Group<'a>,
    comm: &'g Communicator,
    stream: Option<&'a CudaStream>,
    foreign_stream: Option<&'a RawStream>,
}

impl<'a> Collectives<'a> for InGroup<'_, 'a> {}
impl<'a> Issue<'a> for InGroup<'_, 'a> {
    fn communicator(&self) -> &Communicator {
        self.comm
    }

    fn issue_with<'w>(
        &self,
        options: CallOptions,
        lend: impl FnOnce(&mut Loans<'a>) -> Result<Work<'w>>,
    ) -> Result<()> {
        let mut loans = Loans::new(self.stream);
        loans.foreign_stream = self.foreign_stream.map(|stream| stream.0);
        let work = lend(&mut loans)?;
        let calls = &mut *self.group.0.borrow_mut();
        work.add_to(&mut calls.batch, self.comm, stream_for(self.comm, &loans)?, options)?;
        if let Some(stream) = loans.stream {
            calls.to_complete.extend(self.stream.is_none().then(|| (self.comm.clone(), stream)));
            calls.loans.push(loans);
        }
        Ok(())
    }
}
