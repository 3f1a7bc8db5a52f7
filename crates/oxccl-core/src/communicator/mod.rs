//! A rank's handle to a communicator: its making, its state and its end.

mod confirmation;
mod connect_gpu;
pub mod facts;
pub mod registered;
pub mod state;
pub mod suspension;
pub mod terms;
pub mod window;
pub mod withdrawal;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_bootstrap::{Alias, LocalComm, Parent};
use oxccl_gpu::Refusals;
use oxccl_gpu::driver::{self, Stream};
use oxccl_os::fork_count;
use oxccl_plan::{RankSet, Selector};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use crate::communicator::confirmation::confirm;
use crate::communicator::state::CommState;
use crate::config::device::Choice;
use crate::config::launcher;
use crate::config::log::logged;
use crate::config::settings::Settings;
use crate::exec::background::Background;
use crate::exec::check::Checker;
use crate::health::Health;
use crate::health::watchdog::Watchdog;
use crate::observe::Observer;
use crate::{Config, Device, Error, ErrorKind, Result, UniqueId};

/// How long an abort waits for kernels before it leaves them to a background thread.
const ABORT_PATIENCE: Duration = Duration::from_millis(400);

/// One rank. Clones are the same rank, and dropping the last one completes the calls issued so far, and leaves.
#[derive(Clone)]
pub struct Communicator(pub(crate) Arc<Shared>);

pub struct Shared {
    pub health: Arc<Health>,
    /// What its children's ids follow from. No other communicator has it, even one that was joined with the same id.
    pub id: UniqueId,
    /// What its children inherit.
    pub config: Config,
    pub cpu_selector: Arc<Selector>,
    pub gpu: Option<(Arc<dyn driver::Device>, Arc<Selector>)>,
    /// It replaces the GPU's selector if any collectives go over GIN.
    pub gin: std::sync::OnceLock<Arc<Selector>>,
    /// Whether some ranks' GPUs have FNUZ for fp8, and others OCP.
    mixes_fp8: bool,
    pub reach: crate::access::reach::Reach,
    /// Locked for the whole of a call, and empty once the rank has left.
    state: Mutex<Option<CommState>>,
    /// The process's id and count of forks.
    process: (u32, u32),
    pub background: Background,
    /// The label of each communicator that was made from this one.
    pub offspring: Mutex<Vec<String>>,
    /// The last id for newcomers that this rank gave out, if it is served here.
    pub invitation: Mutex<Option<UniqueId>>,
}

impl Communicator {
    /// Joins the ranks, and connects their engines.
    pub(crate) fn join(
        parent: Option<Parent<'_>>,
        id: &UniqueId,
        rank: usize,
        size: usize,
        mut config: Config,
    ) -> Result<Self> {
        let started = Instant::now();
        let name = config.name.take().unwrap_or_else(|| id.nickname());
        let cancel = std::mem::take(&mut config.cancel);
        let global = config.alias.global.or_else(launcher::global_rank);
        let alias = Alias { global, group: config.alias.group.take() };
        let (label, expected) = (config.label.take(), std::mem::take(&mut config.expected));
        let options = oxccl_bootstrap::JoinOptions {
            name: name.clone(),
            alias,
            label,
            expected,
            cancel,
            warning: Some((config.settings.warn_after, |text| logged(|| tracing::warn!("{text}")))),
            ..config.settings.join_options()
        };
        let (local, control_plane) = oxccl_bootstrap::join_from(parent, &id.0, rank, size, options)
            .map_err(|failure| config.blame(Error::of(failure)))?;
        let health = Arc::new(Health::new(name, &local, control_plane.map(Arc::new)));
        let setup_settings = Settings { timeout: Some(config.settings.setup_timeout), ..config.settings.clone() };
        Watchdog::start(&local, health.clone(), None, setup_settings);
        let mut state = CommState::connect(local, &health, &config)?;

        let engine = state.gpu.as_ref().map(|gpu| &gpu.engine);
        let place = engine.map_or(format!("the CPU ({})", oxccl_cpu::simd_level()), |engine| {
            health.control_block.show_gpu();
            health.device_status.get_or_init(|| engine.device_status().clone());
            let (info, blocks, mib) =
                (engine.device().info(), engine.domain().channels, engine.device_bytes().iter().sum::<usize>() >> 20);
            let staging = engine.describe_links(state.local.of_gpus());
            format!("GPU {} ({}, {}) with {blocks} blocks and {mib} MiB{staging}", info.ordinal, info.name, info.bus_id)
        });
        let (version, name, elapsed) = (env!("CARGO_PKG_VERSION"), &health.rank_table.name, started.elapsed());
        tracing::info!(
            "oxccl {version}: rank {rank} of {size} joined communicator {name:?} on {place} in {elapsed:.1?}"
        );

        Watchdog::start(&state.local, health.clone(), Some(&state.windows), config.settings.clone());
        let at_exit = Arc::downgrade(&health);
        health.control_block.at_exit.get_or_init(|| Box::new(move || Health::at_exit(at_exit.upgrade())));
        let gpu = state.gpu.as_ref().map(|gpu| (gpu.engine.device().clone(), gpu.selector.clone()));
        config.device = Choice::Exactly(gpu.as_ref().map_or(Device::Cpu, |(gpu, _)| Device::Gpu(gpu.info().ordinal)));
        let (id, hosts) =
            (id.derive(format_args!("salt {}", state.salt)), state.cpu.selector.cluster().layout().hosts());
        state.observer = Observer::new(&health, hash_of_id(&id), state.gpu.as_ref(), hosts, &config.settings);
        Ok(Self(Arc::new(Shared {
            health,
            id,
            config,
            gin: Default::default(),
            cpu_selector: state.cpu.selector.clone(),
            gpu,
            mixes_fp8: state.mixes_fp8,
            reach: state.access.reach,
            state: Mutex::new(Some(state)),
            process: (std::process::id(), fork_count()),
            background: Background::default(),
            offspring: Mutex::default(),
            invitation: Mutex::default(),
        })))
    }

    /// This rank's number.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.health.rank_table.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.health.rank_table.members.len()
    }

    /// Whether `other` is a clone of this.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// This rank's device.
    #[inline]
    pub fn device(&self) -> Device {
        self.0.gpu.as_ref().map_or(Device::Cpu, |(gpu, _)| Device::Gpu(gpu.info().ordinal))
    }

    /// The options that this rank was made with, without its name: a start for those of a child.
    pub fn config(&self) -> Config {
        Config { cancel: Arc::default(), ..self.0.config.clone() }
    }

    /// The error that has failed the communicator, if any.
    pub fn check(&self) -> Result<()> {
        self.0.check_process()?;
        self.0.health.check()
    }

    /// Waits for every call so far that is in a stream, in a graph's replay or in the background, and until all
    /// ranks are known to have made the same collectives.
    pub fn synchronize(&self) -> Result<()> {
        self.0.check_process()?;
        self.0.background.wait_until_idle();
        self.await_eager_calls()?;
        self.with_engine(|engine| engine.await_replays().map(|()| true))?;
        confirm(&*self.0.lock_even_if_failed()?, &self.0.health);
        self.check()
    }

    pub(crate) fn await_eager_calls(&self) -> Result<()> {
        // The lock is given up between rounds, so that another thread can abort.
        while !self.with_engine(|engine| engine.drain(Some(Instant::now() + Duration::from_millis(50))))? {}
        Ok(())
    }

    /// True without a GPU.
    fn with_engine(&self, wait: impl Fn(&oxccl_gpu::Engine) -> driver::Result<bool>) -> Result<bool> {
        self.0.lock_even_if_failed()?.gpu.as_ref().map_or(Ok(true), |gpu| wait(&gpu.engine)).map_err(Error::of)
    }

    /// Ends this rank's calls, from any thread, and leaves.
    pub fn abort(&self) {
        if self.0.is_inherited() {
            return;
        }
        let health = &self.0.health;
        // An abort does not wait for the cause of a lost call, but tells one that is known.
        health.publish_kernel_fault();
        if health.control_block.has_failed() {
            health.log_lost_call();
        }
        health.close();
        health.publish_deaths();
        health.device_status.get().inspect(|status| status.abort());
        let state = self.0.state.try_lock_for(Duration::from_millis(1)).or_else(|| {
            health.control_block.fail(health.rank_table.abortion());
            self.0.state.try_lock_for(ABORT_PATIENCE)
        });
        // A call that is stuck in the driver keeps the lock, and the last drop frees everything instead.
        if let Some(state) = state.and_then(|mut state| state.take()) {
            leave(state, health);
        }
    }

    /// Completes the calls issued so far, unless the communicator has failed, and leaves, whatever clones remain. The
    /// error is a misuse that the program has not heard of, since results that it has used may then be wrong.
    pub fn destroy(&self) -> Result<()> {
        if self.0.is_inherited() {
            return Ok(());
        }
        let is_news = !self.0.health.is_acknowledged();
        let misuse = self.synchronize().err().filter(|error| is_news && error.kind() == ErrorKind::InvalidUsage);
        let _ = self.0.lock_even_if_failed().map(|mut state| state.access.settle());
        self.abort();
        misuse.map_or(Ok(()), Err)
    }

    /// As [`Self::destroy`], for a caller that has no use for the error.
    pub fn close(&self) {
        let _ = self.destroy();
    }
}

impl Shared {
    /// Starts a call.
    #[inline(always)]
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, CommState>> {
        self.check_process()?;
        self.background.wait_until_idle();
        let state = self.lock_even_if_failed()?;
        self.health.check()?;
        if state.is_suspended { Err(Error::usage("the communicator is suspended: resume it first")) } else { Ok(state) }
    }

    #[inline(always)]
    pub fn lock_even_if_failed(&self) -> Result<MappedMutexGuard<'_, CommState>> {
        self.check_process()?;
        MutexGuard::try_map(self.state.lock(), Option::as_mut).map_err(|_| self.health.error())
    }

    /// For giving something up. Nothing if the rank has left, which has given up all, or if this is not its process.
    pub fn lock_to_release(&self) -> Option<MappedMutexGuard<'_, CommState>> {
        (!self.is_inherited()).then(|| self.lock_even_if_failed().ok())?
    }

    pub fn is_locked(&self) -> bool {
        !self.is_inherited() && self.state.is_locked()
    }

    /// A forked child has a copy, which it may drop, but it does not speak for the rank.
    fn is_inherited(&self) -> bool {
        (std::process::id(), fork_count()) != self.process
    }

    /// Refuses a forked child, before it can touch what it shares with its parent or wait for a thread that it lacks.
    #[inline(always)]
    pub fn check_process(&self) -> Result<()> {
        match fork_count() == self.process.1 {
            true => Ok(()),
            false => Err(Error::usage("this process was forked from the communicator's: a child must make its own")),
        }
    }

    /// What chooses the paths of calls on its GPU, if it has one and they are `on_gpu`, or else on host memory.
    pub fn selector(&self, on_gpu: bool) -> &Selector {
        let of_gpu = self.gpu.as_ref().filter(|_| on_gpu).map(|(_, selector)| self.gin.get().unwrap_or(selector));
        of_gpu.unwrap_or(&self.cpu_selector)
    }

    /// For calls on the GPU if there is a stream, and on host memory if not.
    #[inline(always)]
    pub fn checker(&self, stream: Option<Stream>) -> Result<Checker<'_>> {
        self.check_process()?;
        let (rank, ranks) = (self.health.rank_table.rank, self.health.rank_table.members.len());
        match (stream, &self.gpu) {
            (None, _) => Ok(Checker { rank, ranks, selector: &self.cpu_selector, gpu: None, mixes_fp8: false }),
            (Some(_), Some((gpu, selector))) => {
                Ok(Checker { rank, ranks, selector, gpu: Some(&**gpu), mixes_fp8: self.mixes_fp8 })
            }
            (Some(_), None) => Err(Error::argument("the call is on a GPU, but the communicator is on the CPU")),
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.state.get_mut().take());
        } else if let Some(mut state) = self.state.get_mut().take() {
            // An error means that the GPU runs nothing more.
            let _ = state.gpu.as_ref().map(|gpu| gpu.engine.drain(None).and_then(|_| gpu.engine.await_replays()));
            self.health.publish_deaths();
            confirm(&state, &self.health);
            state.access.settle();
            self.health.log_unread_error();
            self.health.close();
            leave(state, &self.health);
        }
    }
}

/// A number that tells nothing of the id's secret.
fn hash_of_id(id: &UniqueId) -> u64 {
    let bytes = id.derive(format_args!("hash")).to_bytes();
    bytes.iter().fold(0, |hash: u64, &byte| hash.rotate_left(8) ^ u64::from(byte))
}

/// Gives this rank's kernels a moment to end, then leaves. What they use is freed once they, and all graphs, are gone.
fn leave(mut state: CommState, health: &Health) {
    health.send_last_call(ABORT_PATIENCE);
    state.access.leave(health);
    let CommState { local, gpu, windows, access, is_suspended, .. } = state;
    let leave = |local: LocalComm| {
        drop(local);
        windows.reclaim(&windows.registered, &health.control_block, false);
    };
    let Some(gpu) = gpu else { return leave(local) };
    gpu.engine.device_status().abort();
    let is_drained = gpu.engine.drain(Some(Instant::now() + ABORT_PATIENCE)).unwrap_or(true);
    // The watchdog, which would do so in time, ends with the communicator.
    gpu.engine.device_status().excuse(RankSet::all(local.of_gpus().size()));
    health.publish_kernel_fault();
    if !is_drained || health.has_lost_a_call() {
        health.control_block.fail(health.rank_table.abortion());
    }
    leave(local);
    if !is_suspended && windows.registered.iter().any(|window| window.on_gpu) {
        windows.writers.refuse_on_gpu(&Refusals::ALL, &gpu.engine, &health.control_block);
    }
    gpu.engine.keep_for_graphs(access.remains(windows, &gpu.engine, gpu.gin.is_some()));
    // Unpinning waits for other communicators' kernels, which leaving must not.
    if !is_drained || gpu.engine.is_through_host() {
        gpu.engine.drop_when_drained();
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "rank {} of {} in communicator {:?} on {:?}",
            self.rank(),
            self.size(),
            self.0.health.rank_table.name,
            self.device()
        )
    }
}
