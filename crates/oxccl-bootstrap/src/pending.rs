//! Shows [`crate::status`] a slow set-up that has no control block yet.

use std::cell::{OnceCell, RefCell};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::control_block::layout::{age_of, monotonic_nanos};
use crate::secret::Secret;
use crate::{Label, MAX_RANKS, Member, encode};

/// The name by which these files are found under /proc. Raise the version with any change to [`Pending`].
pub(crate) const FILE_NAME: &str = "oxccl-set-up-1";
/// Most set-ups are over by then, and so make no file.
const SHOWN_AFTER: Duration = Duration::from_millis(200);
/// Such a file must never take a descriptor that set-up needs.
const SPARE_DESCRIPTORS: u64 = 32;

/// What one party to a set-up waits for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Pending {
    /// The same for all parties.
    pub key: String,
    pub name: String,
    pub size: usize,
    /// None at the root.
    pub waiter: Option<(usize, Member)>,
    pub label: Option<Label>,
    /// The first of the ranks that are known not to have come, and who they will be.
    pub missing: Vec<(usize, Member)>,
    /// As [`monotonic_nanos`].
    pub since: u64,
}

impl Pending {
    pub fn of(secret: &Secret) -> Self {
        Self { key: secret.derive("notice", &[]).public_name(), since: monotonic_nanos(), ..Self::default() }
    }
}

/// It is shown until it is dropped. Set-up goes on without it if it cannot be made.
pub struct PendingFile {
    pending: RefCell<Pending>,
    file: OnceCell<Option<File>>,
}

impl PendingFile {
    /// Shows at once that `waiter` waits for `missing` in something that comes before a set-up, on behalf of the
    /// communicator `name` with `size` ranks.
    pub fn of_wait(name: String, size: usize, label: Label, [waiter, missing]: [(usize, Member); 2]) -> Self {
        let since = monotonic_nanos() - SHOWN_AFTER.as_nanos() as u64;
        let (key, waiter, missing) = (format!("{} {since}", waiter.1.process), Some(waiter), vec![missing]);
        let pending_file = Self::new(Pending { key, name, size, waiter, label: Some(label), missing, since });
        pending_file.keep_up();
        pending_file
    }

    pub(crate) fn new(pending: Pending) -> Self {
        Self { pending: pending.into(), file: OnceCell::new() }
    }

    /// To be called on each turn of the wait.
    pub(crate) fn keep_up(&self) {
        if self.file.get().is_none() {
            self.update(|_| {});
        }
    }

    /// As [`Self::keep_up`], with news.
    pub(crate) fn update(&self, change: impl FnOnce(&mut Pending)) {
        let mut pending = self.pending.borrow_mut();
        if age_of(pending.since) < SHOWN_AFTER {
            return;
        }
        let create = || {
            let file = File::from(memfd_create(FILE_NAME, MemfdFlags::CLOEXEC).ok()?);
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            (file.as_raw_fd() as u64 + SPARE_DESCRIPTORS < limit).then_some(file)
        };
        if let Some(file) = self.file.get_or_init(create) {
            change(&mut pending);
            pending.missing.truncate(MAX_RANKS);
            let _ = file.write_all_at(&encode(&*pending), 0);
        }
    }
}

impl Drop for PendingFile {
    /// A child that was forked meanwhile still has the file open.
    fn drop(&mut self) {
        self.file.get().into_iter().flatten().for_each(|file| drop(file.set_len(0)));
    }
}
