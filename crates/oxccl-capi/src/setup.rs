//! The making of communicators.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use oxccl_core::raw::{self, MAX_WORLD, Settings};
use oxccl_core::{Communicator, Config, Device, UniqueId};

use crate::boundary::caught;
use crate::comm::{COMMS, Comm};
use crate::error::{Code, Error, Result};
use crate::group;
use crate::handle::Handle;
use crate::pointer::{In, Out};
use crate::task::Task;
use crate::versioned::{self, Body, CommConfig, UNDEFINED, Versioned};

const NO_COLOR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

struct Options {
    config: Config,
    is_blocking: bool,
}

impl Options {
    /// Without a config of its own, a child is like its parent.
    fn read(given: Versioned<CommConfig>, parent: Option<&Comm>) -> Result<Self> {
        let given = match (given.read("config")?, parent) {
            (None, Some(parent)) => {
                return Ok(Self { config: parent.core()?.config(), is_blocking: parent.is_blocking });
            }
            (given, _) => given.unwrap_or_else(CommConfig::blank),
        };
        if !matches!(given.blocking, UNDEFINED | 0 | 1) {
            return Err(Error::range("config.blocking", given.blocking, "0 or 1"));
        }
        let mut config = Config::new();
        if let Some(blocks) = versioned::max_blocks(given.min_blocks, given.max_blocks)? {
            config = config.max_blocks(blocks);
        }
        let settings = raw::settings_of(&mut config);
        settings.min_blocks = settings.min_blocks.or(given.min_blocks.try_into().ok());
        settings.network = settings.network.take().or(given.network.text().map(Into::into));
        let is_blocking = settings.is_blocking.unwrap_or(given.blocking != 0);
        if let Some(is_wanted) = versioned::wants_copy_engines(given.block_policy)? {
            config = config.copy_engines(is_wanted);
        }
        if let Some(name) = given.name.text() {
            config = config.name(name);
        }
        Ok(Self { config, is_blocking })
    }

    fn with(self, change: impl FnOnce(Config) -> Config) -> Self {
        Self { config: change(self.config), ..self }
    }
}

/// A communicator whose set-up is still to run. If that never happens, it fails rather than stay in progress.
struct PendingComm(Arc<Comm>);

impl Drop for PendingComm {
    fn drop(&mut self) {
        self.0.settle(|| Err(Error::usage("the communicator was never set up, since its group was discarded")));
    }
}

/// The communicators that one call makes.
struct NewComms<'a> {
    name: &'a str,
    out: &'a Out<Handle>,
    made: &'a mut Vec<(Handle, Arc<Comm>)>,
    tasks: &'a mut Vec<Task>,
}

impl NewComms<'_> {
    /// Gives C the next handle at once. Set-up is the parent's work, if there is one.
    fn add(
        &mut self,
        parent: Option<&Arc<Comm>>,
        options: Options,
        set_up: impl FnOnce(Config) -> oxccl_core::Result<Communicator> + Send + 'static,
    ) -> Result<()> {
        let (comm, cancel) = (Arc::new(Comm::new(options.is_blocking)), Arc::new(AtomicBool::new(false)));
        parent.into_iter().chain([&comm]).for_each(|comm| comm.cancels(&cancel));
        let (pending, config) = (PendingComm(comm.clone()), raw::with_cancel(options.config, cancel));
        self.tasks.push(Task::new(parent.unwrap_or(&comm), move || {
            let outcome = caught(|| Ok(set_up(config)?));
            pending.0.settle(|| outcome);
            pending.0.core().map(drop)
        }));
        let handle = COMMS.insert(comm.clone())?;
        self.made.push((handle, comm));
        self.out.set_nth(self.name, self.made.len() - 1, handle)
    }

    fn join(&mut self, id: Id, rank: c_int, size: c_int, options: Options) -> Result<()> {
        let (rank, size) = rank_and_size(rank, size)?;
        let id = UniqueId::from_bytes(&id.0)?;
        self.add(None, options, move |config| Communicator::new(&id, rank, size, config))
    }

    fn join_on_current_device(
        &mut self,
        id: Id,
        rank: c_int,
        size: c_int,
        config: Versioned<CommConfig>,
    ) -> Result<()> {
        let (number, ranks) = rank_and_size(rank, size)?;
        let options = Options::read(config, None).inspect_err(|error| {
            let cause = match error.clone().into_parts() {
                (Code::InvalidArgument, message) => oxccl_core::Error::argument(message),
                (_, message) => oxccl_core::Error::usage(message),
            };
            let _ = UniqueId::from_bytes(&id.0).map(|id| raw::withdraw(id, number, ranks, cause));
        })?;
        self.join(id, rank, size, options.with(raw::on_current_device))
    }
}

/// Makes communicators for the argument `name`. If the call itself fails, there are none and the handles are null.
fn create(name: &str, out: &Out<Handle>, prepare: impl FnOnce(&mut NewComms<'_>) -> Result<()>) -> Result<()> {
    let mut made = Vec::new();
    let outcome = group::perform(|tasks| {
        out.set(name, Handle::NULL)?;
        prepare(&mut NewComms { name, out, made: &mut made, tasks })
    });
    if outcome.as_ref().is_err_and(|error| !error.is_in_progress()) {
        for (index, (handle, comm)) in made.into_iter().enumerate() {
            comm.end(handle);
            out.set_nth(name, index, Handle::NULL)?;
        }
    }
    outcome
}

fn comm_size(name: &str, size: c_int) -> Result<usize> {
    let checked = Some(size as usize).filter(|size| (1..=MAX_WORLD).contains(size));
    checked.ok_or_else(|| Error::range(name, size, format_args!("1 to {MAX_WORLD}")))
}

fn rank_and_size(rank: c_int, size: c_int) -> Result<(usize, usize)> {
    let size = comm_size("nranks", size)?;
    if rank as usize >= size {
        return Err(Error::range("rank", rank, format_args!("0 to {}", size - 1)));
    }
    Ok((rank as usize, size))
}

fn excluded_ranks(core: &Communicator, list: In<c_int>, count: c_int) -> Result<Vec<usize>> {
    let last = core.size() - 1;
    if count as usize > last {
        return Err(Error::range("excludeRanksCount", count, format_args!("0 to {last}")));
    }
    let checked = |(index, &rank): (usize, &c_int)| {
        Some(rank as usize).filter(|&rank| rank <= last && rank != core.rank()).ok_or_else(|| {
            Error::range(&format!("excludeRanksList[{index}]"), rank, format_args!("0 to {last}, and not the caller"))
        })
    };
    list.slice("excludeRanksList", count as usize)?.iter().enumerate().map(checked).collect()
}

fn init_all(new_comms: &mut NewComms<'_>, size: c_int, devices: In<c_int>) -> Result<()> {
    let ranks = comm_size("ndev", size)?;
    let has_gpus = raw::load_driver(Settings::get()?)?.is_some();
    let id = Id(UniqueId::local()?.to_bytes());
    (0..size).try_for_each(|rank| {
        let ordinal = if devices.is_null() { rank } else { devices.slice("devlist", ranks)?[rank as usize] };
        let device = match usize::try_from(ordinal) {
            _ if !has_gpus => Device::Cpu,
            Ok(ordinal) => Device::Gpu(ordinal),
            Err(_) => return Err(Error::range(&format!("devlist[{rank}]"), ordinal, "a GPU's number")),
        };
        new_comms.join(id, rank, size, Options::read(Versioned::NULL, None)?.with(|config| config.device(device)))
    })
}

fn split(
    new_comms: &mut NewComms<'_>,
    comm: Handle,
    color: c_int,
    key: c_int,
    config: Versioned<CommConfig>,
) -> Result<()> {
    let parent = Comm::find(comm)?;
    let (core, is_revoked) = (parent.idle_core()?.clone(), parent.is_revoked());
    let options = Options::read(config, Some(&parent))?;
    // NCCL takes any other number as a color, and only their equality counts.
    let color = (color != NO_COLOR).then_some(color as u32);
    let split = move |config: Config| {
        // Revoked ranks have left, so they first meet again.
        let core = if is_revoked { core.shrink(&[], config.clone())? } else { core };
        core.split(color, key.into(), config)
    };
    if color.is_none() {
        let cancel = Arc::default();
        parent.cancels(&cancel);
        let config = raw::with_cancel(options.config, cancel);
        new_comms.tasks.push(Task::new(&parent, move || Ok(split(config).map(drop)?)));
        return Ok(());
    }
    new_comms.add(Some(&parent), options, |config| Ok(split(config)?.expect("a rank with a color gets a communicator")))
}

export! {
    fn ncclGetUniqueId(id: Out<Id>) {
        id.set("uniqueId", Id(UniqueId::new()?.to_bytes()))
    }

    fn ncclCommInitRank(comm: Out<Handle>, size: c_int, id: Id, rank: c_int) {
        create("comm", &comm, |new_comms| new_comms.join_on_current_device(id, rank, size, Versioned::NULL))
    }

    fn ncclCommInitRankConfig(comm: Out<Handle>, size: c_int, id: Id, rank: c_int, config: Versioned<CommConfig>) {
        create("comm", &comm, |new_comms| new_comms.join_on_current_device(id, rank, size, config))
    }

    fn ncclCommInitRankScalable(
        comm: Out<Handle>, size: c_int, rank: c_int, id_count: c_int, ids: In<Id>, config: Versioned<CommConfig>,
    ) {
        create("newcomm", &comm, |new_comms| {
            if id_count < 1 {
                return Err(Error::range("nId", id_count, "at least 1"));
            }
            new_comms.join_on_current_device(ids.get("commIds")?, rank, size, config)
        })
    }

    fn ncclCommInitAll(comms: Out<Handle>, size: c_int, devices: In<c_int>) {
        if size == 0 {
            return Ok(());
        }
        create("comm", &comms, |new_comms| init_all(new_comms, size, devices))
    }

    fn ncclCommSplit(comm: Handle, color: c_int, key: c_int, child: Out<Handle>, config: Versioned<CommConfig>) {
        create("newcomm", &child, |new_comms| split(new_comms, comm, color, key, config))
    }

    fn ncclCommShrink(
        comm: Handle, excluded: In<c_int>, count: c_int,
        child: Out<Handle>, config: Versioned<CommConfig>, flags: c_int,
    ) {
        create("newcomm", &child, |new_comms| {
            let parent = Comm::find(comm)?;
            let core = match flags {
                0 => parent.idle_core()?.clone(),
                SHRINK_ABORT => parent.core()?.clone(),
                _ => return Err(Error::range("shrinkFlags", flags, "NCCL_SHRINK_DEFAULT or NCCL_SHRINK_ABORT")),
            };
            // A call that is refused must leave the parent as it was.
            let (excluded, options) = (excluded_ranks(&core, excluded, count)?, Options::read(config, Some(&parent))?);
            if flags == SHRINK_ABORT {
                parent.revoke();
            }
            new_comms.add(Some(&parent), options, move |config| core.shrink(&excluded, config))
        })
    }

    fn ncclCommGetUniqueId(comm: Handle, id: Out<Id>) {
        id.set("uniqueId", Id(Comm::find(comm)?.idle_core()?.growth_id().to_bytes()))
    }

    fn ncclCommGrow(
        comm: Handle, size: c_int, id: In<Id>, rank: c_int, child: Out<Handle>, config: Versioned<CommConfig>,
    ) {
        create("newcomm", &child, |new_comms| {
            if comm == Handle::NULL {
                return new_comms.join_on_current_device(id.get("uniqueId")?, rank, size, config);
            }
            let parent = Comm::find(comm)?;
            let (core, size) = (parent.idle_core()?.clone(), comm_size("nRanks", size)?);
            if rank != -1 {
                return Err(Error::range("rank", rank, "-1 on a rank that is already a member"));
            }
            if !id.is_null() && !raw::is_growth_id(&core, &UniqueId::from_bytes(&id.get("uniqueId")?.0)?) {
                return Err(Error::argument("uniqueId is used up, or is not from ncclCommGetUniqueId on comm"));
            }
            let options = Options::read(config, Some(&parent))?.with(|config| config.device(core.device()));
            new_comms.add(Some(&parent), options, move |config| core.grow(size, config))
        })
    }
}

export! {
    fn ncclSetEncryption(config: Versioned<versioned::Encryption>) {
        let config = config.read("config")?.ok_or_else(|| Error::null("config"))?;
        // An unknown mode is refused as an empty key is, so that it too never yields plain text.
        let key = (config.mode != 0).then(|| if config.mode == 1 { config.key.bytes() } else { &[] });
        let outcome = oxccl_core::set_encryption(key);
        if !matches!(config.mode, 0 | 1) {
            return Err(Error::range("config.mode", config.mode, "NCCL_ENCRYPTION_MODE_NONE or NCCL_ENCRYPTION_MODE_PSK"));
        }
        Ok(outcome?)
    }
}
